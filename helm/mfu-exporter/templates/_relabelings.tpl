{{- define "mfu.podLabel" -}}
__meta_kubernetes_pod_label_{{ regexReplaceAll "[^a-zA-Z0-9_]" . "_" }}
{{- end }}

{{/* Both take the values of podMonitor. */}}
{{- define "mfu.relabelings" }}
- sourceLabels: [__meta_kubernetes_pod_node_name]
  targetLabel: node
{{- range $label, $from := .labelsFromPod }}
- sourceLabels: [{{ include "mfu.podLabel" $from }}]
  targetLabel: {{ quote $label }}
{{- end }}
{{- /* Metric relabeling cannot see pod labels, so the job's name travels in a label that is then dropped. */}}
{{- range reverse .runLabels }}
- sourceLabels: [{{ include "mfu.podLabel" . }}]
  regex: (.+)
  targetLabel: training_job
{{- end }}
{{- /* Each group of a LeaderWorkerSet is a job, with its own rank 0. */}}
- sourceLabels: [training_job, {{ include "mfu.podLabel" "leaderworkerset.sigs.k8s.io/group-index" }}]
  regex: (.+);(.+)
  replacement: $1-$2
  targetLabel: training_job
{{- with .relabelings }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{- define "mfu.metricRelabelings" }}
- sourceLabels: [run, training_job]
  regex: default;([^;]+)
  targetLabel: run
- action: labeldrop
  regex: training_job
{{- with .metricRelabelings }}
{{ toYaml . }}
{{- end }}
{{- end }}
