{{- include "mfu.completeValues" . }}
{{- with .Values.podMonitor }}
{{- if .enabled }}
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: {{ include "mfu.name" $ }}
  namespace: {{ $.Release.Namespace }}
  labels: {{- include "mfu.labels" (list $ .labels) | nindent 4 }}
spec:
  selector:
    matchLabels: {{- toYaml .podLabels | nindent 6 }}
  namespaceSelector: {{- empty .namespaces | ternary (dict "any" true) (dict "matchNames" .namespaces) | toYaml | nindent 4 }}
  {{- with .sampleLimit }}
  sampleLimit: {{ int . }}
  {{- end }}
  podMetricsEndpoints:
    - port: {{ .port | quote }}
      interval: {{ .interval }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_label_mfu_exporter_port]
          regex: from-uid
          action: drop
        {{- include "mfu.relabelings" . | trim | nindent 8 }}
      metricRelabelings: {{- include "mfu.metricRelabelings" . | trim | nindent 8 }}
    # Pods on the host's network declare no port, since the scheduler would then keep two of them off one node. Each
    # serves on 22000 plus the first three decimal digits of its UID, and its containers make one target. The request
    # names the pod, so that another with the same digits passes it on.
    - interval: {{ .interval }}
      relabelings:
        - sourceLabels: [__meta_kubernetes_pod_label_mfu_exporter_port]
          regex: from-uid
          action: keep
        - sourceLabels: [__meta_kubernetes_pod_ip, __meta_kubernetes_pod_uid]
          regex: '([^;]+);\D*(\d)\D*(\d)\D*(\d).*'
          replacement: $1:22$2$3$4
          targetLabel: __address__
        - sourceLabels: [__address__]
          regex: '(.*:.*):(\d+)'
          replacement: '[$1]:$2'
          targetLabel: __address__
        - sourceLabels: [__meta_kubernetes_pod_uid]
          targetLabel: __param_pod
        - action: labeldrop
          regex: container
        {{- include "mfu.relabelings" . | trim | nindent 8 }}
      metricRelabelings: {{- include "mfu.metricRelabelings" . | trim | nindent 8 }}
{{- end }}
{{- end }}
