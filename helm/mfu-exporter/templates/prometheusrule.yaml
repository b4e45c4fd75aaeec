{{- include "mfu.completeValues" . }}
{{- if .Values.rules.enabled }}
{{- $short := include "mfu.seconds" .Values.rules.shortWindow | float64 }}
{{- if and .Values.podMonitor.enabled (lt $short (include "mfu.seconds" .Values.podMonitor.interval | mulf 2)) }}
{{- fail "rules.shortWindow must be at least twice podMonitor.interval, or a healthy run reads as stalled" }}
{{- end }}
{{- if le $short (include "mfu.seconds" .Values.rules.interval | float64) }}
{{- fail "rules.shortWindow must be longer than rules.interval, or a clean finish can be missed" }}
{{- end }}
apiVersion: monitoring.coreos.com/v1
kind: PrometheusRule
metadata:
  name: {{ include "mfu.name" . }}
  namespace: {{ .Release.Namespace }}
  labels: {{- include "mfu.labels" (list . .Values.rules.labels) | nindent 4 }}
spec:
  groups:
    {{- include "mfu.groups" . | trim | nindent 4 }}
{{- end }}
