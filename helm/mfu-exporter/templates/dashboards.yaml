{{- include "mfu.completeValues" . }}
{{- if .Values.dashboards.enabled }}
{{- $runbook := contains "://" .Values.rules.runbookUrl | ternary .Values.rules.runbookUrl "docs/runbook.md" }}
{{- range $path, $_ := .Files.Glob "dashboards/*.json" }}
---
apiVersion: v1
kind: ConfigMap
metadata:
  name: {{ include "mfu.name" $ }}-{{ base $path | trimPrefix "mfu-" | trimSuffix ".json" }}
  namespace: {{ $.Values.dashboards.namespace | default $.Release.Namespace }}
  labels: {{- include "mfu.labels" (list $ $.Values.dashboards.labels) | nindent 4 }}
  {{- with $.Values.dashboards.annotations }}
  annotations: {{- toYaml . | nindent 4 }}
  {{- end }}
data:
  {{ base $path }}: | {{- $.Files.Get $path | replace (quote "docs/runbook.md") (toJson $runbook) | nindent 4 }}
{{- end }}
{{- end }}
