{{/* Names begin with their level: `rank:` is by namespace, run and rank, and `run:` by namespace and run. */}}
{{- define "mfu.recordingRules" }}
{{- $only := .Values.rules.selector }}
{{- $window := .Values.rules.window }}
{{- $long := .Values.rules.longWindow }}
{{- $short := .Values.rules.shortWindow }}
{{- $drop := .Values.alerts.mfuDrop }}
{{- $throttled := .Values.alerts.gpuThrottled }}
{{- $run := "(namespace, run)" }}
{{- $rank := "(namespace, run, rank)" }}
- record: rank:training_state:live
  expr: |-
    max by (namespace, run, rank, state) (training_state{state!~"finished|failed", {{ $only }}} == 1)
- record: run:training_state:ranks
  expr: |-
    count by (namespace, run, state) (training_state{ {{- $only -}} } == 1)
- record: run:training_ranks:live
  expr: |-
    count by {{ $run }} (rank:training_state:live)
- record: run:training_world_size:max
  expr: |-
    max by {{ $run }} (training_world_size{ {{- $only -}} } and on {{ $rank }} rank:training_state:live)
{{- /* A final state can last for one scrape, less than the rules' interval, so it is looked for in a range. */}}
- record: rank:training_fate:code
  expr: |-
    0 * max by {{ $rank }} (rank:training_state:live)
    or 2 * max by {{ $rank }} (max_over_time(training_state{state="failed", {{ $only }}}[{{ $short }}]) == 1)
    or max by {{ $rank }} (max_over_time(training_state{state="finished", {{ $only }}}[{{ $short }}]) == 1)
- record: run:training_fates:count
  expr: |-
    count by {{ $run }} (rank:training_fate:code)
{{- /* 0 if it vanished, 2 if it failed. These three read their own last value, which is cheaper than a long range. */}}
- record: rank:training_lost:code
  expr: |-
    (
      rank:training_fate:code == 2
      or ((rank:training_lost:code or last_over_time(rank:training_fate:code[{{ $window }}]) == 0) unless rank:training_fate:code)
    )
    unless on {{ $run }} run:training_ranks:live >= run:training_world_size:max
    and on {{ $run }} last_over_time(run:training_fates:count[{{ .Values.alerts.rankLost.forgetAfter }}])
- record: rank:training_lost:timestamp
  expr: |-
    (max by {{ $rank }} (last_over_time(training_alive_timestamp_seconds{ {{- $only -}} }[{{ $window }}])) or rank:training_lost:timestamp)
    and rank:training_lost:code
- record: rank:training_lost:cause
  expr: |-
    (
      topk by {{ $rank }} (1, max by (namespace, run, rank, cause) (last_over_time(training_failure{ {{- $only -}} }[{{ $short }}])))
      or on {{ $rank }} rank:training_lost:cause
    )
    and on {{ $rank }} rank:training_lost:code == 2
- record: rank:training_stalled:seconds
  expr: |-
    (
      0 * rank:training_state:live
      + on {{ $rank }} group_left ()
      (time() - max by {{ $rank }} (training_last_step_timestamp_seconds{ {{- $only -}} }))
      or 0 * rank:training_state:live
    )
    unless on {{ $rank }} changes(training_steps_total{ {{- $only -}} }[{{ $short }}]) > 0
    unless on {{ $rank }} changes(training_last_step_timestamp_seconds{ {{- $only -}} }[{{ $short }}]) > 0
{{- range list "model_flops" "promised_flops" "padding_flops" "recomputed_flops" "tokens" "steps" "gc_pause_seconds" "recompilations" }}
- record: run:training_{{ . }}:rate
  expr: |-
    sum by {{ $run }} (rate(training_{{ . }}_total{ {{- $only -}} }[{{ $window }}]))
{{- end }}
- record: run:training_phase_seconds:rate
  expr: |-
    sum by (namespace, run, phase) (rate(training_phase_seconds_total{ {{- $only -}} }[{{ $window }}]))
- record: rank:training_wall_seconds:rate
  expr: |-
    sum by {{ $rank }} (rate(training_step_duration_seconds_sum{ {{- $only -}} }[{{ $window }}])) > 0
- record: rank:training_pause_seconds:rate
  expr: |-
    sum by {{ $rank }} (rate(training_phase_seconds_total{phase=~"eval|checkpoint", {{ $only }}}[{{ $window }}]))
- record: run:training_phase:ratio
  expr: |-
    run:training_phase_seconds:rate / on {{ $run }} group_left () (sum by {{ $run }} (run:training_phase_seconds:rate) > 0)
- record: run:training_goodput:ratio
  expr: |-
    sum by {{ $run }} (run:training_phase:ratio{phase=~"forward|backward|optimizer"})
- record: run:training_mfu:ratio
  expr: |-
    run:training_model_flops:rate / (run:training_promised_flops:rate > 0)
- record: run:training_mfu_between_pauses:ratio
  expr: |-
    (
      run:training_mfu:ratio
      / (1 - sum by {{ $run }} (run:training_phase:ratio{phase=~"eval|checkpoint"}) > 0)
      or run:training_mfu:ratio
      or sum_over_time(run:training_model_flops:rate[{{ $long }}])
      / (sum_over_time(run:training_promised_flops:rate[{{ $long }}]) > 0)
      * sum by {{ $run }} (sum_over_time(run:training_phase_seconds:rate[{{ $long }}]))
      / (sum by {{ $run }} (sum_over_time(run:training_phase_seconds:rate{phase!~"eval|checkpoint"}[{{ $long }}])) > 0)
    )
    unless on {{ $run }} (run:training_state:ranks unless on {{ $run }} run:training_ranks:live)
{{- /* Readings taken during a drop stay out of the baseline, so it cannot sink to meet them. */}}
- record: run:training_mfu_healthy:ratio
  expr: |-
    run:training_mfu_between_pauses:ratio
    unless run:training_mfu_between_pauses:ratio < (1 - {{ $drop.threshold }}) * run:training_mfu_baseline:ratio
- record: run:training_mfu_baseline:ratio
  expr: |-
    quantile_over_time(0.5, run:training_mfu_healthy:ratio[{{ $drop.baselineWindow }}])
    and count_over_time(run:training_mfu_healthy:ratio[{{ $drop.baselineWindow }}]) >= 5
- record: run:training_peak_named:ratio
  expr: |-
    label_replace(run:training_mfu:ratio, "part", "useful", "", "")
    or label_replace(run:training_padding_flops:rate / (run:training_promised_flops:rate > 0), "part", "padding", "", "")
    or label_replace(run:training_recomputed_flops:rate / (run:training_promised_flops:rate > 0), "part", "recomputation", "", "")
    or sum by (namespace, run, part) (
      label_replace(run:training_phase:ratio{phase=~"data|optimizer|eval|generate|checkpoint"}, "part", "$1", "phase", "(.+)")
    ) and on {{ $run }} run:training_mfu:ratio
- record: run:training_peak:ratio
  expr: |-
    run:training_peak_named:ratio
    or label_replace(1 - sum by {{ $run }} (run:training_peak_named:ratio), "part", "rest", "", "")
- record: run:training_peak_healthy:ratio
  expr: |-
    run:training_peak:ratio{part!~"useful|eval|checkpoint"} and on {{ $run }} run:training_mfu_healthy:ratio
- record: rank:training_data_wait:ratio
  expr: |-
    sum by {{ $rank }} (rate(training_phase_seconds_total{phase="data", {{ $only }}}[{{ $window }}]))
    / (rank:training_wall_seconds:rate - rank:training_pause_seconds:rate > 0)
{{- /* A rank that evaluates or saves for the others is not slow, so that time counts as if it had waited. */}}
- record: rank:training_slack:ratio
  expr: |-
    (
      sum by {{ $rank }} (rate(training_sync_wait_seconds_total{ {{- $only -}} }[{{ $window }}]))
      + rank:training_pause_seconds:rate
    ) / rank:training_wall_seconds:rate
- record: rank:training_lag:ratio
  expr: |-
    (sum by {{ $run }} (rank:training_slack:ratio) - on {{ $run }} group_right () rank:training_slack:ratio)
    / on {{ $run }} group_left () (count by {{ $run }} (rank:training_slack:ratio) - 1 > 0)
    - rank:training_slack:ratio
- record: rank:training_gpu_throttled:ratio
  expr: |-
    max by (namespace, run, rank, gpu_uuid, reason) (
      avg_over_time(training_gpu_throttled{reason=~"{{ join "|" $throttled.reasons }}", {{ $only }}}[{{ $window }}])
    ) > 0
{{- /* A throttled GPU also makes a straggler, and either also swells "rest": the deeper cause gets the higher score. */}}
- record: run:training_drop_cause:score
  expr: |-
    topk by {{ $run }} (1,
      label_replace(3 + max by {{ $rank }} (rank:training_gpu_throttled:ratio > {{ $throttled.threshold }}), "cause", "throttling", "", "")
      or label_replace(2 + (rank:training_lag:ratio > {{ .Values.alerts.straggler.threshold }} / 2), "cause", "straggler", "", "")
      or sum by (namespace, run, cause) (label_replace(
        run:training_peak:ratio - quantile_over_time(0.5, run:training_peak_healthy:ratio[{{ $drop.baselineWindow }}]),
        "cause", "$1", "part", "(.+)"
      ))
    )
- record: run:training_devices:sum
  expr: |-
    sum by {{ $run }} (training_devices{ {{- $only -}} } and on {{ $rank }} rank:training_state:live)
- record: run:training_devices:unused
  expr: |-
    run:training_devices:sum * (1 - clamp_max(run:training_mfu:ratio, 1))
    or run:training_devices:sum and run:training_promised_flops:rate == 0
{{- /* Two series a run, so that a panel reads the same at 8 ranks and at 8,000. */}}
{{- $spread := dict "lag" "rank:training_lag:ratio" "data_wait" "rank:training_data_wait:ratio" }}
{{- range list "mfu_ratio" "loss" "gpu_power_watts" "gpu_temperature_celsius" "gpu_clock_hertz" "gpu_memory_used_bytes" "gpu_tensor_active_ratio" }}
{{- $_ := set $spread . (printf "training_%s{%s}" . $only) }}
{{- end }}
{{- range $name, $series := $spread }}
- record: run:training_{{ $name }}:spread
  expr: |-
    label_replace(min by {{ $run }} ({{ $series }}), "of", "lowest", "", "")
    or label_replace(max by {{ $run }} ({{ $series }}), "of", "highest", "", "")
{{- end }}
- record: run:training_gpu_throttled:count
  expr: |-
    sum by (namespace, run, reason) (training_gpu_throttled{ {{- $only -}} })
- record: run:training_process_cpu_seconds:mean_rate
  expr: |-
    avg by (namespace, run, process) (rate(training_process_cpu_seconds_total{ {{- $only -}} }[{{ $window }}]))
- record: run:training_process_memory_bytes:max
  expr: |-
    max by (namespace, run, process) (training_process_memory_bytes{ {{- $only -}} })
{{- end }}
