{{/* Which ranks are live, stalled, finished or lost. */}}
{{- define "mfu.recording.states" }}
- record: rank:training_state:live
  expr: |-
    max by (namespace, run, rank, state) (training_state{state!~"finished|failed", {{ .only }}} == 1)
- record: run:training_state:ranks
  expr: |-
    count by (namespace, run, state) (training_state{ {{- .only -}} } == 1)
- record: run:training_ranks:live
  expr: |-
    count by {{ .run }} (rank:training_state:live)
- record: run:training_world_size:max
  expr: |-
    max by {{ .run }} (training_world_size{ {{- .only -}} } and on {{ .rank }} rank:training_state:live)
{{- /* A final state can last for one scrape, less than the rules' interval, so it is looked for in a range. */}}
- record: rank:training_finished:recently
  expr: |-
    max by {{ .rank }} (max_over_time(training_state{state="finished", {{ .only }}}[{{ .short }}]) == 1)
{{- /* 0 is live, 1 finished and 2 failed. */}}
- record: rank:training_fate:code
  expr: |-
    0 * max by {{ .rank }} (rank:training_state:live)
    or 2 * max by {{ .rank }} (max_over_time(training_state{state="failed", {{ .only }}}[{{ .short }}]) == 1)
    or rank:training_finished:recently
- record: run:training_fates:count
  expr: |-
    count by {{ .run }} (rank:training_fate:code)
- record: run:training_finished:timestamp
  expr: |-
    time() + 0 * (count by {{ .run }} (rank:training_finished:recently) >= min_over_time(run:training_world_size:max[{{ .short }}]))
    or run:training_finished:timestamp and last_over_time(run:training_fates:count[{{ .alerts.mfuDrop.baselineWindow }}])
{{- /* The last fate of a rank that did not finish. A restart on fewer ranks is whole once all of those are live. */}}
- record: rank:training_lost:code
  expr: |-
    (
      rank:training_fate:code == 2
      or (rank:training_lost:code or last_over_time(rank:training_fate:code[{{ .window }}]) == 0) unless rank:training_fate:code
    )
    unless on {{ .run }} run:training_ranks:live >= run:training_world_size:max
    and on {{ .run }} last_over_time(run:training_fates:count[{{ .alerts.rankLost.forgetAfter }}])
- record: rank:training_lost:timestamp
  expr: |-
    (max by {{ .rank }} (last_over_time(training_alive_timestamp_seconds{ {{- .only -}} }[{{ .short }}])) or rank:training_lost:timestamp)
    and rank:training_lost:code
- record: rank:training_lost:cause
  expr: |-
    (
      topk by {{ .rank }} (1, max by (namespace, run, rank, cause) (last_over_time(training_failure{ {{- .only -}} }[{{ .short }}])))
      or on {{ .rank }} rank:training_lost:cause
    )
    and on {{ .rank }} rank:training_lost:code == 2
- record: rank:training_stalled:state
  expr: |-
    rank:training_state:live
    unless on {{ .rank }} changes(training_steps_total{ {{- .only -}} }[{{ .short }}]) > 0
    unless on {{ .rank }} changes(training_last_step_timestamp_seconds{ {{- .only -}} }[{{ .short }}]) > 0
- record: rank:training_stalled:seconds
  expr: |-
    0 * rank:training_stalled:state
    + on {{ .rank }} group_left () (time() - max by {{ .rank }} (training_last_step_timestamp_seconds{ {{- .only -}} }))
    or 0 * rank:training_stalled:state
{{- end }}
