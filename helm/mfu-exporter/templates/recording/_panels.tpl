{{/* What only the dashboards read. It is a few series a run, so that a panel is the same at 8 ranks and at 8,000. */}}
{{- define "mfu.recording.panels" }}
- record: run:training_step:seconds
  expr: |-
    sum by {{ .run }} (rank:training_wall_seconds:rate) / (run:training_steps:rate > 0)
    {{ include "mfu.held" "run:training_step:seconds" }}
- record: run:training_tokens:per_second
  expr: |-
    run:training_tokens:rate * run:training_ranks:live / (sum by {{ .run }} (run:training_phase_seconds:rate) > 0)
    {{ include "mfu.held" "run:training_tokens:per_second" }}
- record: run:training_devices:sum
  expr: |-
    sum by {{ .run }} (training_devices{ {{- .only -}} } and on {{ .rank }} rank:training_state:live)
- record: run:training_devices:unused
  expr: |-
    run:training_devices:sum * (1 - clamp_max(run:training_mfu:ratio, 1))
    or run:training_devices:sum and run:training_promised_flops:rate == 0
{{- $spread := dict "lag" "rank:training_lag:ratio" "data_wait" "rank:training_data_wait:ratio" }}
{{- range list "mfu_ratio" "loss" "gpu_power_watts" "gpu_temperature_celsius" "gpu_clock_hertz" "gpu_memory_used_bytes" "gpu_tensor_active_ratio" }}
{{- $_ := set $spread . (printf "training_%s{%s}" . $.only) }}
{{- end }}
{{- range $name, $series := $spread }}
- record: run:training_{{ $name }}:spread
  expr: |-
    label_replace(min by {{ $.run }} ({{ $series }}), "of", "lowest", "", "")
    or label_replace(max by {{ $.run }} ({{ $series }}), "of", "highest", "", "")
{{- end }}
{{- range list "gc_pause_seconds" "recompilations" }}
- record: run:training_{{ . }}:rate
  expr: |-
    sum by {{ $.run }} (rate(training_{{ . }}_total{ {{- $.only -}} }[{{ $.window }}]))
{{- end }}
- record: run:training_gpu_throttled:count
  expr: |-
    sum by (namespace, run, reason) (training_gpu_throttled{ {{- .only -}} })
- record: run:training_process_cpu_seconds:mean_rate
  expr: |-
    avg by (namespace, run, process) (rate(training_process_cpu_seconds_total{ {{- .only -}} }[{{ .window }}]))
- record: run:training_process_memory_bytes:max
  expr: |-
    max by (namespace, run, process) (training_process_memory_bytes{ {{- .only -}} })
{{- end }}
