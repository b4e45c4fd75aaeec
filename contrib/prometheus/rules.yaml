# Made from helm/mfu-exporter by `make generate`.
groups:
  - name: mfu-exporter
    interval: 30s
    rules:
      - record: run:training_state:ranks
        expr: |-
          count by (namespace, run, state) ((training_state{state!~"finished|failed", } == 1 unless on (namespace, run, rank) training_state{state=~"finished|failed", } == 1) or training_state{state=~"finished|failed", } == 1)
      - record: run:training_ranks:live
        expr: |-
          sum by (namespace, run) (run:training_state:ranks{state!~"finished|failed"})
      - record: run:training_world_size:max
        expr: |-
          max by (namespace, run) (training_world_size{}) and run:training_ranks:live
      - record: rank:training_finished:recently
        expr: |-
          max by (namespace, run, rank) (max_over_time(training_state{state="finished", }[2m]) == 1)
      - record: rank:training_failed:recently
        expr: |-
          max by (namespace, run, rank) (max_over_time(training_state{state="failed", }[2m]) == 1)
      - record: run:training_ranks:seen
        expr: |-
          run:training_ranks:live or count by (namespace, run) (rank:training_finished:recently or rank:training_failed:recently)
      - record: run:training_finished:timestamp
        expr: |-
          time() + 0 * (count by (namespace, run) (rank:training_finished:recently) >= min_over_time(run:training_world_size:max[2m]))
          or run:training_finished:timestamp and last_over_time(run:training_ranks:seen[2h])
      - record: rank:training_lost:code
        expr: |-
          (
            2 * rank:training_failed:recently
            or (rank:training_lost:code or 0 * max by (namespace, run, rank) (rank:training_state:live))
            unless rank:training_finished:recently
          )
          unless on (namespace, run) run:training_ranks:live >= run:training_world_size:max
          unless on (namespace, run, rank) (training_state{state!~"finished|failed", } == 1 unless on (namespace, run, rank) training_state{state=~"finished|failed", } == 1)
          and on (namespace, run) last_over_time(run:training_ranks:seen[1h])
      - record: rank:training_state:live
        expr: |-
          max by (namespace, run, rank, state) (training_state{state!~"finished|failed", } == 1 unless on (namespace, run, rank) training_state{state=~"finished|failed", } == 1)
      - record: rank:training_lost:timestamp
        expr: |-
          (max by (namespace, run, rank) (last_over_time(training_alive_timestamp_seconds{}[2m])) or rank:training_lost:timestamp)
          and rank:training_lost:code
      - record: rank:training_lost:cause
        expr: |-
          (
            topk by (namespace, run, rank) (1, max by (namespace, run, rank, cause) (last_over_time(training_failure{}[2m])))
            or on (namespace, run, rank) rank:training_lost:cause
          )
          and on (namespace, run, rank) rank:training_lost:code == 2
      - record: rank:training_stalled:state
        expr: |-
          rank:training_state:live
          unless on (namespace, run, rank) changes(training_steps_total{}[2m]) > 0
          unless on (namespace, run, rank) changes(training_last_step_timestamp_seconds{}[2m]) > 0
      - record: rank:training_stalled:seconds
        expr: |-
          0 * rank:training_stalled:state
          + on (namespace, run, rank) group_left () (time() - max by (namespace, run, rank) (training_last_step_timestamp_seconds{}))
          or 0 * rank:training_stalled:state
      - record: rank:training_stalled:waiting
        expr: |-
          rank:training_stalled:state and on (namespace, run, rank) (
            training_sync_waiting{} == 1
            or on (namespace, run, rank) training_collectives{}
            > on (namespace, run, group) group_left () min by (namespace, run, group) (training_collectives{})
          )
      - record: run:training_model_flops:rate
        expr: |-
          sum by (namespace, run) (rate(training_model_flops_total{}[5m]))
      - record: run:training_promised_flops:rate
        expr: |-
          sum by (namespace, run) (rate(training_promised_flops_total{}[5m]))
      - record: run:training_padding_flops:rate
        expr: |-
          sum by (namespace, run) (rate(training_padding_flops_total{}[5m]))
      - record: run:training_recomputed_flops:rate
        expr: |-
          sum by (namespace, run) (rate(training_recomputed_flops_total{}[5m]))
      - record: run:training_tokens:rate
        expr: |-
          sum by (namespace, run) (rate(training_tokens_total{}[5m]))
      - record: run:training_steps:rate
        expr: |-
          sum by (namespace, run) (rate(training_steps_total{}[5m]))
      - record: run:training_phase_seconds:rate
        expr: |-
          sum by (namespace, run, phase) (rate(training_phase_seconds_total{}[5m]))
      - record: run:training_long_steps:rate
        expr: |-
          0 < avg_over_time(run:training_steps:rate[30m]) / run:training_ranks:live < 2 / 300
          unless on (namespace, run) run:training_state:ranks{state=~"starting|eval|checkpoint"}
      - record: run:training_phase:ratio
        expr: |-
          run:training_phase_seconds:rate / on (namespace, run) group_left () (sum by (namespace, run) (run:training_phase_seconds:rate) > 0)
          or run:training_phase:ratio and on (namespace, run) run:training_long_steps:rate
      - record: run:training_goodput:ratio
        expr: |-
          sum by (namespace, run) (run:training_phase:ratio{phase=~"forward|backward|optimizer"})
      - record: run:training_mfu:ratio
        expr: |-
          run:training_model_flops:rate / (run:training_promised_flops:rate > 0)
          or run:training_mfu:ratio and on (namespace, run) run:training_long_steps:rate
      - record: run:training_tokens:per_second
        expr: |-
          run:training_tokens:rate * run:training_ranks:live / (sum by (namespace, run) (run:training_phase_seconds:rate) > 0)
          or run:training_tokens:per_second and on (namespace, run) run:training_long_steps:rate
      - record: run:training_peak_named:ratio
        expr: |-
          label_replace(run:training_mfu:ratio, "part", "useful", "", "")
          or label_replace(run:training_padding_flops:rate / (run:training_promised_flops:rate > 0), "part", "padding", "", "")
          or label_replace(run:training_recomputed_flops:rate / (run:training_promised_flops:rate > 0), "part", "recomputation", "", "")
          or sum by (namespace, run, part) (
            label_replace(run:training_phase:ratio{phase=~"data|optimizer|eval|generate|reference|encode|checkpoint"}, "part", "$1", "phase", "(.+)")
          ) and on (namespace, run) run:training_mfu:ratio
          or avg by (namespace, run, part) (training_wait_ratio{}) and on (namespace, run) run:training_mfu:ratio
          or run:training_peak_named:ratio and on (namespace, run) run:training_long_steps:rate
      - record: run:training_peak:ratio
        expr: |-
          run:training_peak_named:ratio
          or label_replace(1 - sum by (namespace, run) (run:training_peak_named:ratio), "part", "rest", "", "")
      - record: rank:training_wall_seconds:rate
        expr: |-
          sum by (namespace, run, rank) (rate(training_step_duration_seconds_sum{}[5m])) > 0
      - record: run:training_step:seconds
        expr: |-
          sum by (namespace, run) (rank:training_wall_seconds:rate) / (run:training_steps:rate > 0)
          or run:training_step:seconds and on (namespace, run) run:training_long_steps:rate
      - record: rank:training_pause_seconds:rate
        expr: |-
          sum by (namespace, run, rank) (rate(training_phase_seconds_total{phase=~"eval|checkpoint", }[5m]))
      - record: rank:training_data_wait:ratio
        expr: |-
          sum by (namespace, run, rank) (rate(training_phase_seconds_total{phase="data", }[5m]))
          / (rank:training_wall_seconds:rate - rank:training_pause_seconds:rate > 0)
          or rank:training_data_wait:ratio and on (namespace, run) run:training_long_steps:rate unless on (namespace, run, rank) (rank:training_lost:code or rank:training_finished:recently)
      - record: rank:training_slack:ratio
        expr: |-
          (
            (
              rank:training_wall_seconds:rate * (
                sum by (namespace, run, rank) (
                  training_wait_ratio{part="communication", }
                  unless on (namespace, run, rank) training_sync_wait_seconds_total{}
                ) unless on (namespace, run, rank) training_wait_ratio{part="bubble", }
              )
              or sum by (namespace, run, rank) (rate(training_sync_wait_seconds_total{}[5m]))
            )
            + rank:training_pause_seconds:rate
          ) / rank:training_wall_seconds:rate
          or rank:training_slack:ratio and on (namespace, run) run:training_long_steps:rate unless on (namespace, run, rank) (rank:training_lost:code or rank:training_finished:recently)
      - record: rank:training_lag:ratio
        expr: |-
          avg by (namespace, run) (rank:training_slack:ratio >= on (namespace, run) group_left () quantile by (namespace, run) (0.5, rank:training_slack:ratio))
          - on (namespace, run) group_right () rank:training_slack:ratio
      - record: rank:training_lag:highest
        expr: |-
          topk by (namespace, run) (1, rank:training_lag:ratio)
      - record: rank:training_gpu_throttled:now
        expr: |-
          max by (namespace, run, rank, gpu_uuid, reason) (training_gpu_throttled{reason=~"thermal|hardware|power_brake", } == 1)
      - record: rank:training_gpu_throttled:ratio
        expr: |-
          count_over_time(rank:training_gpu_throttled:now[5m])
          / on (namespace, run) group_left () count_over_time(run:training_ranks:live[5m])
      - record: run:training_lone_pause:ratio
        expr: |-
          clamp_min(max by (namespace, run) (rank:training_pause_seconds:rate / rank:training_wall_seconds:rate) - sum by (namespace, run) (run:training_phase:ratio{phase=~"eval|checkpoint"}), 0)
          or run:training_lone_pause:ratio and on (namespace, run) run:training_long_steps:rate
      - record: run:training_pause:ratio
        expr: |-
          sum by (namespace, run) (run:training_phase:ratio{phase=~"eval|checkpoint"}) + min_over_time(run:training_lone_pause:ratio[2m])
          or sum by (namespace, run) (run:training_phase:ratio{phase=~"eval|checkpoint"})
          or 0 * run:training_mfu:ratio
      - record: run:training_mfu_between_pauses:ratio
        expr: |-
          run:training_mfu:ratio / (1 - run:training_pause:ratio > 0)
          unless on (namespace, run) (run:training_state:ranks unless on (namespace, run) run:training_ranks:live)
      - record: run:training_mfu_dropped:ratio
        expr: |-
          run:training_mfu_between_pauses:ratio < (1 - 0.15) * run:training_mfu_baseline:ratio
          or (
            run:training_mfu_between_pauses:ratio
            and min_over_time(run:training_mfu_between_pauses:ratio[2m]) < (1 - 0.15 / 2) * run:training_mfu_baseline:ratio
            or run:training_mfu_dropped:ratio and run:training_ranks:live unless run:training_mfu_between_pauses:ratio
          ) and on (namespace, run) ALERTS{alertname="TrainingMFUDrop", alertstate="firing"}
      - record: run:training_job:since
        expr: |-
          count_values by (namespace, run) ("since", run:training_finished:timestamp or 0 * run:training_promised_flops:rate)
          and on (namespace, run) run:training_promised_flops:rate
      - record: run:training_mfu_healthy:ratio
        expr: |-
          (
            run:training_mfu_between_pauses:ratio unless run:training_mfu_dropped:ratio
            and run:training_promised_flops:rate offset 5m
            unless run:training_finished:timestamp > time() - 300
          ) * on (namespace, run) group_left (since) run:training_job:since
      - record: run:training_mfu_baseline:ratio
        expr: |-
          max by (namespace, run) (
            quantile_over_time(0.5, run:training_mfu_healthy:ratio[2h])
            and count_over_time(run:training_mfu_healthy:ratio[2h]) >= 5
            and run:training_job:since
          )
      - record: run:training_cause:ratio
        expr: |-
          sum by (namespace, run, cause) (label_replace(run:training_peak:ratio{part!~"useful|eval|checkpoint"}, "cause", "$1", "part", "(.+)"))
          / on (namespace, run) group_left () (1 - sum by (namespace, run) (run:training_phase:ratio{phase=~"eval|checkpoint"}) > 0 or 1 + 0 * run:training_mfu:ratio)
          or label_replace(max by (namespace, run) (rank:training_lag:highest), "cause", "straggler", "", "")
          or label_replace(max by (namespace, run) (rank:training_gpu_throttled:ratio) or 0 * run:training_mfu:ratio, "cause", "throttling", "", "")
      - record: run:training_cause_healthy:ratio
        expr: |-
          run:training_cause:ratio * on (namespace, run) group_left (since) (1 + 0 * run:training_mfu_healthy:ratio)
      - record: run:training_cause:growth
        expr: |-
          run:training_cause:ratio - max by (namespace, run, cause) (
            quantile_over_time(0.5, run:training_cause_healthy:ratio[2h])
            and on (namespace, run, since) run:training_job:since
          )
          and on (namespace, run) run:training_mfu_between_pauses:ratio
      - record: run:training_drop_cause:score
        expr: |-
          topk by (namespace, run) (1,
            3 + max by (namespace, run, rank) (rank:training_gpu_throttled:ratio)
            + on (namespace, run) group_left (cause) 0 * (run:training_cause:growth{cause="throttling"} > 0.5)
            or 2 + rank:training_lag:highest
            + on (namespace, run) group_left (cause) 0 * (run:training_cause:growth{cause="straggler"} > 0.15 / 2)
            or run:training_cause:growth{cause=~"padding|recomputation"} / on (namespace, run) group_left () (run:training_mfu_baseline:ratio > 0) > 0
            or run:training_cause:growth{cause!~"throttling|straggler"} > 0
          )
          or on (namespace, run) (run:training_drop_cause:score and on (namespace, run) run:training_mfu_dropped:ratio)
      - alert: TrainingMFUDrop
        expr: "run:training_mfu_dropped:ratio"
        for: 7m
        labels:
          severity: warning
        annotations:
          cause: "{{ with printf \"run:training_drop_cause:score{namespace=%q,run=%q}\" $labels.namespace $labels.run | query }}{{ with first . }}{{ .Labels.cause }}{{ with .Labels.rank }} on rank {{ . }}{{ else }} across its ranks{{ end }}{{ end }}{{ else }}unknown{{ end }}"
          description: "MFU of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} fell from {{ with printf \"run:training_mfu_baseline:ratio{namespace=%q,run=%q}\" $labels.namespace $labels.run | query }}{{ with first . }}{{ .Value | humanizePercentage }}{{ end }}{{ else }}unknown{{ end }} to {{ $value | humanizePercentage }}, evaluation and checkpoints apart. Likeliest cause: {{ with printf \"run:training_drop_cause:score{namespace=%q,run=%q}\" $labels.namespace $labels.run | query }}{{ with first . }}{{ .Labels.cause }}{{ with .Labels.rank }} on rank {{ . }}{{ else }} across its ranks{{ end }}{{ end }}{{ else }}unknown{{ end }}.{{ with printf \"topk(1, training_hotspot_ratio{namespace=%q,run=%q})\" $labels.namespace $labels.run | query }}{{ with first . }} On rank {{ .Labels.rank }}, {{ .Labels.location }} has gained {{ .Value | humanizePercentage }} of the time.{{ end }}{{ end }}"
          summary: "MFU of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} fell to {{ $value | humanizePercentage }}"
          runbook_url: "docs/runbook.md#trainingmfudrop"
      - alert: TrainingStalled
        expr: "rank:training_stalled:seconds{state=\"checkpoint\"}"
        for: 45m
        labels:
          severity: critical
          state: checkpoint
        annotations:
          description: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has been in state checkpoint with no step for over 45m.{{ if $value }} Its last step was {{ $value | humanizeDuration }} ago.{{ end }}{{ with printf \"topk(1, training_hotspot_ratio{namespace=%q,run=%q,rank=%q})\" $labels.namespace $labels.run $labels.rank | query }} It is at {{ (first .).Labels.location }}.{{ end }}"
          summary: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has stalled in state checkpoint"
          runbook_url: "docs/runbook.md#trainingstalled"
      - alert: TrainingStalled
        expr: "rank:training_stalled:seconds{state=\"eval\"}"
        for: 1h
        labels:
          severity: critical
          state: eval
        annotations:
          description: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has been in state eval with no step for over 1h.{{ if $value }} Its last step was {{ $value | humanizeDuration }} ago.{{ end }}{{ with printf \"topk(1, training_hotspot_ratio{namespace=%q,run=%q,rank=%q})\" $labels.namespace $labels.run $labels.rank | query }} It is at {{ (first .).Labels.location }}.{{ end }}"
          summary: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has stalled in state eval"
          runbook_url: "docs/runbook.md#trainingstalled"
      - alert: TrainingStalled
        expr: "rank:training_stalled:seconds{state=\"generate\"}"
        for: 30m
        labels:
          severity: critical
          state: generate
        annotations:
          description: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has been in state generate with no step for over 30m.{{ if $value }} Its last step was {{ $value | humanizeDuration }} ago.{{ end }}{{ with printf \"topk(1, training_hotspot_ratio{namespace=%q,run=%q,rank=%q})\" $labels.namespace $labels.run $labels.rank | query }} It is at {{ (first .).Labels.location }}.{{ end }}"
          summary: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has stalled in state generate"
          runbook_url: "docs/runbook.md#trainingstalled"
      - alert: TrainingStalled
        expr: "rank:training_stalled:seconds{state=\"reference\"}"
        for: 30m
        labels:
          severity: critical
          state: reference
        annotations:
          description: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has been in state reference with no step for over 30m.{{ if $value }} Its last step was {{ $value | humanizeDuration }} ago.{{ end }}{{ with printf \"topk(1, training_hotspot_ratio{namespace=%q,run=%q,rank=%q})\" $labels.namespace $labels.run $labels.rank | query }} It is at {{ (first .).Labels.location }}.{{ end }}"
          summary: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has stalled in state reference"
          runbook_url: "docs/runbook.md#trainingstalled"
      - alert: TrainingStalled
        expr: "rank:training_stalled:seconds{state=\"starting\"} or last_over_time(rank:training_stalled:seconds{state=\"starting\"}[8m]) and on (namespace, run, rank) rank:training_lost:code"
        for: 45m
        labels:
          severity: critical
          state: starting
        annotations:
          description: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has been in state starting, or restarting, with no step for over 45m.{{ if $value }} Its last step was {{ $value | humanizeDuration }} ago.{{ end }}{{ with printf \"topk(1, training_hotspot_ratio{namespace=%q,run=%q,rank=%q})\" $labels.namespace $labels.run $labels.rank | query }} It is at {{ (first .).Labels.location }}.{{ end }}"
          summary: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has stalled in state starting"
          runbook_url: "docs/runbook.md#trainingstalled"
      - alert: TrainingStalled
        expr: "rank:training_stalled:seconds{state=\"training\"} unless on (namespace, run) rank:training_state:live{state!=\"training\"} unless (rank:training_stalled:waiting and on (namespace, run) (rank:training_stalled:state unless rank:training_stalled:waiting))"
        for: 10m
        labels:
          severity: critical
          state: training
        annotations:
          description: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has been in state training with no step for over 10m.{{ if $value }} Its last step was {{ $value | humanizeDuration }} ago.{{ end }}{{ with printf \"topk(1, training_hotspot_ratio{namespace=%q,run=%q,rank=%q})\" $labels.namespace $labels.run $labels.rank | query }} It is at {{ (first .).Labels.location }}.{{ end }}"
          summary: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has stalled in state training"
          runbook_url: "docs/runbook.md#trainingstalled"
      - alert: TrainingStraggler
        expr: "rank:training_lag:ratio > 0.15"
        for: 10m
        labels:
          severity: warning
        annotations:
          description: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} is slow: the other ranks spend {{ $value | humanizePercentage }} more of their time waiting than it does."
          summary: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} is holding the others up"
          runbook_url: "docs/runbook.md#trainingstraggler"
      - alert: TrainingDataStarved
        expr: "rank:training_data_wait:ratio > 0.2"
        for: 10m
        labels:
          severity: warning
        annotations:
          description: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} spends {{ $value | humanizePercentage }} of its training time waiting for its data loader."
          summary: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} is waiting for data"
          runbook_url: "docs/runbook.md#trainingdatastarved"
      - alert: TrainingGPUThrottled
        expr: "rank:training_gpu_throttled:ratio > 0.5"
        for: 7m
        labels:
          severity: warning
        annotations:
          description: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} runs on {{ $labels.gpu_uuid }}, which is throttled ({{ $labels.reason }}) {{ $value | humanizePercentage }} of the time."
          summary: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has a throttled GPU"
          runbook_url: "docs/runbook.md#traininggputhrottled"
      - alert: TrainingRankLost
        expr: "rank:training_lost:code unless (rank:training_lost:timestamp - (rank:training_lost:code == bool 2) > on (namespace, run) group_left () min by (namespace, run) (rank:training_lost:timestamp + 120 * (rank:training_lost:code == bool 0)))"
        for: 8m
        labels:
          severity: critical
        annotations:
          cause: "{{ if $value }}{{ with printf \"rank:training_lost:cause{namespace=%q,run=%q,rank=%q}\" $labels.namespace $labels.run $labels.rank | query }}{{ (first .).Labels.cause }}{{ else }}unknown{{ end }}{{ else }}vanished{{ end }}"
          description: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} {{ if $value }}failed ({{ with printf \"rank:training_lost:cause{namespace=%q,run=%q,rank=%q}\" $labels.namespace $labels.run $labels.rank | query }}{{ (first .).Labels.cause }}{{ else }}unknown{{ end }}){{ else }}vanished without finishing{{ end }}, and has not come back in 8m."
          summary: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} is lost"
          runbook_url: "docs/runbook.md#trainingranklost"
      - alert: TrainingMFUUnavailable
        expr: "count by (namespace, run, reason) (training_mfu_unavailable{reason!~\"warming_up|idle\", } == 1)"
        for: 10m
        labels:
          severity: warning
        annotations:
          description: "MFU of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} is absent on {{ $value }} rank(s), such as rank {{ with printf \"training_mfu_unavailable{namespace=%q,run=%q}\" $labels.namespace $labels.run | query }}{{ with first . }}{{ .Labels.rank }}{{ end }}{{ else }}unknown{{ end }}, because of {{ $labels.reason }}. The job's log says what to set."
          summary: "MFU of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} cannot be worked out: {{ $labels.reason }}"
          runbook_url: "docs/runbook.md#trainingmfuunavailable"
      - alert: TrainingMFUImplausible
        expr: "max by (namespace, run, rank) (training_mfu_ratio{} > 1 unless training_mfu_implausible{} == 0)"
        for: 7m
        labels:
          severity: warning
        annotations:
          description: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} reports an MFU of {{ $value | humanizePercentage }}. Its peak, its FLOP count or its parallel layout is wrong."
          summary: "Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} reports an impossible MFU"
          runbook_url: "docs/runbook.md#trainingmfuimplausible"
  - name: mfu-exporter-dashboards
    interval: 30s
    rules:
      - record: run:training_devices:sum
        expr: |-
          sum by (namespace, run) (training_devices{})
      - record: run:training_devices:unused
        expr: |-
          run:training_devices:sum * (1 - clamp_max(run:training_mfu:ratio, 1))
          or run:training_devices:sum and run:training_promised_flops:rate == 0
      - record: run:training_allocator_peak_bytes:spread
        expr: |-
          label_replace(max by (namespace, run) (training_allocator_peak_bytes{}), "of", "highest", "", "")
      - record: run:training_gpu_clock_hertz:spread
        expr: |-
          label_replace(min by (namespace, run) (training_gpu_clock_hertz{}), "of", "lowest", "", "")
          or label_replace(max by (namespace, run) (training_gpu_clock_hertz{}), "of", "highest", "", "")
      - record: run:training_gpu_memory_used_bytes:spread
        expr: |-
          label_replace(max by (namespace, run) (training_gpu_memory_used_bytes{}), "of", "highest", "", "")
      - record: run:training_gpu_power_watts:spread
        expr: |-
          label_replace(min by (namespace, run) (training_gpu_power_watts{}), "of", "lowest", "", "")
          or label_replace(max by (namespace, run) (training_gpu_power_watts{}), "of", "highest", "", "")
      - record: run:training_gpu_temperature_celsius:spread
        expr: |-
          label_replace(max by (namespace, run) (training_gpu_temperature_celsius{}), "of", "highest", "", "")
      - record: run:training_gpu_tensor_active_ratio:spread
        expr: |-
          label_replace(avg by (namespace, run) (training_gpu_tensor_active_ratio{}), "of", "mean", "", "")
      - record: run:training_loss:spread
        expr: |-
          label_replace(avg by (namespace, run) (training_loss{}), "of", "mean", "", "")
      - record: run:training_mfu_ratio:spread
        expr: |-
          label_replace(min by (namespace, run) (training_mfu_ratio{}), "of", "lowest", "", "")
          or label_replace(max by (namespace, run) (training_mfu_ratio{}), "of", "highest", "", "")
      - record: run:training_update_mfu_ratio:spread
        expr: |-
          label_replace(avg by (namespace, run) (training_update_mfu_ratio{}), "of", "mean", "", "")
      - record: run:training_data_wait:spread
        expr: |-
          label_replace(min by (namespace, run) (rank:training_data_wait:ratio), "of", "lowest", "", "")
          or label_replace(max by (namespace, run) (rank:training_data_wait:ratio), "of", "highest", "", "")
      - record: run:training_lag:spread
        expr: |-
          label_replace(max by (namespace, run) (rank:training_lag:highest), "of", "highest", "", "")
      - record: run:training_gc_pause_seconds:rate
        expr: |-
          sum by (namespace, run) (rate(training_gc_pause_seconds_total{}[5m]))
      - record: run:training_recompilations:rate
        expr: |-
          sum by (namespace, run) (rate(training_recompilations_total{}[5m]))
      - record: run:training_gpu_throttled:count
        expr: |-
          sum by (namespace, run, reason) (rank:training_gpu_throttled:now)
          or sum by (namespace, run, reason) (training_gpu_throttled{reason!~"thermal|hardware|power_brake", })
      - record: run:training_process_cpu_seconds:mean_rate
        expr: |-
          avg by (namespace, run, process) (rate(training_process_cpu_seconds_total{}[5m]))
      - record: run:training_process_memory_bytes:max
        expr: |-
          max by (namespace, run, process) (training_process_memory_bytes{})
      - record: run:training_finding:ratio
        expr: |-
          topk by (namespace, run, cause) (1, max by (namespace, run, rank, cause) (training_finding_ratio{}))
          or label_replace(rank:training_lag:highest > 0.1, "cause", "slow_rank", "", "")
          or label_replace(min by (namespace, run) (training_wait_ratio{part="communication", }) > 0.05, "cause", "exposed_communication", "", "")
          or on (namespace, run) label_replace(0 * run:training_ranks:live, "cause", "none", "", "")
      - record: run:training_device_time:ratio
        expr: |-
          avg by (namespace, run, part) (label_replace(training_device_time_ratio{}, "part", "$1", "kind", "(.+)"))
      - record: run:training_device_time:unnamed
        expr: |-
          clamp_min(
            run:training_device_time:ratio{part=~"matmul|attention"} * on (namespace, run) group_left () (
              1 - sum by (namespace, run) (run:training_peak_named:ratio{part=~"useful|padding|recomputation"})
              / (sum by (namespace, run) (run:training_device_time:ratio{part=~"matmul|attention"}) > 0)
            )
            or run:training_device_time:ratio{part="exposed_communication"} - on (namespace, run) group_left () sum by (namespace, run) (run:training_peak_named:ratio{part=~"communication|bubble"})
            or run:training_device_time:ratio{part="idle"} - on (namespace, run) group_left () sum by (namespace, run) (run:training_peak_named:ratio{part=~"data"})
            or run:training_device_time:ratio{part="other_compute"} - on (namespace, run) group_left () sum by (namespace, run) (run:training_peak_named:ratio{part=~"optimizer"})
            or 1 * run:training_device_time:ratio,
            0
          )
      - record: run:training_peak_split:ratio
        expr: |-
          run:training_peak_named:ratio
          or run:training_device_time:unnamed * on (namespace, run) group_left () (
            run:training_peak:ratio{part="rest"} / on (namespace, run) (sum by (namespace, run) (run:training_device_time:unnamed) > 0)
          )
          or run:training_peak:ratio{part="rest"} unless on (namespace, run) run:training_device_time:unnamed > 0
