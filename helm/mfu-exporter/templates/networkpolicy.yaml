{{- include "mfu.completeValues" . }}
{{- with .Values.networkPolicy }}
{{- if .enabled }}
{{- if not (or .namespaces .closedNamespaces) }}
{{- fail "networkPolicy.enabled needs networkPolicy.namespaces or networkPolicy.closedNamespaces" }}
{{- end }}
{{- $values := . }}
{{- range $namespace := concat .namespaces .closedNamespaces | uniq }}
{{- $isClosed := has $namespace $values.closedNamespaces }}
{{- /* Policies only add up. Where Helm can see the cluster, the wrong list is refused before it does harm. */}}
{{- if lookup "v1" "Namespace" "" $namespace }}
{{- $closesAll := false }}
{{- range (lookup "networking.k8s.io/v1" "NetworkPolicy" $namespace "").items }}
{{- if and (has "Ingress" .spec.policyTypes) (ne (dig "labels" "app.kubernetes.io/name" "" .metadata) $.Chart.Name) }}
{{- if not $isClosed }}
{{- fail (printf "the NetworkPolicy %s/%s closes ports that this chart's could open again. Take %s out of networkPolicy.namespaces. If it denies ingress by default, put it in networkPolicy.closedNamespaces" $namespace .metadata.name $namespace) }}
{{- end }}
{{- $closesAll = or $closesAll (empty .spec.podSelector) }}
{{- end }}
{{- end }}
{{- if and $isClosed (not $closesAll) }}
{{- fail (printf "%s is in networkPolicy.closedNamespaces, but has no NetworkPolicy for the ingress of all its pods. This chart's would cut a job's ranks off from each other" $namespace) }}
{{- end }}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: {{ include "mfu.name" $ }}
  namespace: {{ quote $namespace }}
  labels: {{- include "mfu.labels" (list $ dict) | nindent 4 }}
spec:
  podSelector:
    matchLabels: {{- toYaml $.Values.podMonitor.podLabels | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - from: {{- toYaml $values.from | nindent 8 }}
      ports:
        - {protocol: TCP, port: 21400}
        - {protocol: TCP, port: {{ quote $.Values.podMonitor.port }}}
    {{- if not $isClosed }}
    # A pod that a policy selects takes only what one allows, and NCCL and rendezvous use any port. The first
    # rule keeps ranks together even where the network plugin ignores `endPort`, or filters ping.
    - from:
        - podSelector:
            matchLabels: {{- toYaml $.Values.podMonitor.podLabels | nindent 14 }}
    - ports:
        - {protocol: TCP, port: 1, endPort: 21399}
        - {protocol: TCP, port: 21401, endPort: 65535}
        - {protocol: UDP}
        - {protocol: SCTP}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
