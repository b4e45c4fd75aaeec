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
{{- /* Metric relabeling cannot see pod labels, so these travel in labels that it then drops. Only `up` keeps them. */}}
- targetLabel: training_injected_by
  replacement: hand
- sourceLabels: [__meta_kubernetes_pod_annotation_mfu_exporter_injected_by]
  regex: (.+)
  targetLabel: training_injected_by
{{- /* `training_job` is the name of a job that spans this pod and others. */}}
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
{{- /* `training_task` is the name of a job that has only this pod. The first of a set keeps the set's name. */}}
- sourceLabels: [__meta_kubernetes_pod_name]
  targetLabel: training_task
- sourceLabels: [training_job]
  regex: (.+)
  targetLabel: training_task
- sourceLabels: [{{ include "mfu.podLabel" "batch.kubernetes.io/job-name" }}, {{ include "mfu.podLabel" "jobset.sigs.k8s.io/job-global-index" }}]
  regex: (.+);[1-9].*
  targetLabel: training_task
- sourceLabels: [training_task, {{ include "mfu.podLabel" "batch.kubernetes.io/job-completion-index" }}]
  regex: (.+);([1-9].*)
  replacement: ${1}_${2}
  targetLabel: training_task
{{- /* `training_rank0` is for an agent that does not say what its job spans. In a plain Indexed Job, a rank 0 outside
the first pod is taken for a job of its own. */}}
- sourceLabels: [training_task, {{ include "mfu.podLabel" "batch.kubernetes.io/job-completion-index" }}, {{ include "mfu.podLabel" "jobset.sigs.k8s.io/jobset-name" }}]
  regex: (.+);[1-9].*;
  targetLabel: training_rank0
- sourceLabels: [training_job, __meta_kubernetes_pod_controller_name]
  regex: ;(.+)
  targetLabel: training_job
{{- with .relabelings }}
{{ toYaml . }}
{{- end }}
{{- end }}

{{/* The first that fits names a run which did not name itself. The agent's label `spans` is `pod` if all the ranks are
in this one, and otherwise a name that they share. */}}
{{- define "mfu.metricRelabelings" }}
- sourceLabels: [run, spans, training_task]
  regex: default;pod;([^;]+)
  targetLabel: run
- sourceLabels: [run, spans, rank, training_rank0]
  regex: default;;0;([^;]+)
  targetLabel: run
{{- range list "training_job" "spans" "training_task" }}
- sourceLabels: [run, {{ . }}]
  regex: default;([^;]+)
  targetLabel: run
{{- end }}
- action: labeldrop
  regex: spans|training_(injected_by|job|task|rank0)
{{- with .metricRelabelings }}
{{ toYaml . }}
{{- end }}
{{- end }}
