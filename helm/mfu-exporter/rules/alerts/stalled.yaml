# A rank is training, and has made no step. It is excused while another rank starts, evaluates or saves, since it must
# wait for that one. In a hang, the ranks that only wait are left out, unless all of them do.
- alert: TrainingStalled
  expr: |-
    rank:training_stalled:state{state="training", ${unmuted}, ${scope}}
    unless on (${run}) run:training_state:ranks{state!~"training|idle|finished|failed", ${scope}}
    unless (
      rank:training_stalled:waiting{${scope}}
      and on (${run}) (rank:training_stalled:state{${scope}} unless rank:training_stalled:waiting{${scope}})
    )
  for: ${limits.training}
  labels: ${labels and state=training}
  annotations:
    summary: >-
      Rank {{ $labels.rank }} of ${title} has stalled in state training
    description: >-
      {{ $run := ${thisRun} -}}
      Rank {{ $labels.rank }} of ${title} has been in state training with no step for over ${limits.training}.
      {{- with printf `time() - max(training_last_step_timestamp_seconds{%s, rank=%q})` $run $labels.rank | query }}
      Its last step was {{ first . | value | humanizeDuration }} ago.{{ end }}
      {{- with printf `topk(1, training_hotspot_ratio{%s, rank=%q})` $run $labels.rank | query }}
      It is at {{ first . | label "location" }}.{{ end }}
    ${links}

# A crash loop: the run starts again and again, and never makes a step. Each start is too short to stall, and each gap
# too short for a rank to be lost. So the gaps count here, once a failure or their length shows that it is no single
# start. It names no rank, node, pod or Slurm job, since those can change with each start. Jobs that idle,
# or that finish and never fail, have other work than training.
- alert: TrainingStalled
  expr: |-
    topk by (${name}) (1, group without (slurm_job, rank, node, pod) (
      last_over_time(rank:training_stalled:state{state="starting", ${unmuted}, ${scope}}[${alerts.rankLost.for}])
    ))
    and on (${name}) (
      last_over_time(rank:training_failed:timestamp{${scope}}[${startWithoutGap}s])
      or sum by (${name}) (count_over_time(run:training_state:ranks{state="starting", ${scope}}[${limits.starting}]))
        * ${rules.interval in seconds} < ${startWithoutGap}
    )
    unless on (${name}) (
      run:training_work:rate{of="steps", ${scope}} > 0
      or last_over_time(run:training_state:ranks{state="idle", ${scope}}[${alerts.rankLost.for}])
      or last_over_time(run:training_finished:timestamp{${scope}}[${alerts.rankLost.for}])
        unless on (${name}) last_over_time(rank:training_failed:timestamp{${scope}}[${startWithoutGap}s])
    )
  for: ${limits.starting}
  labels: ${labels and state=starting restarting=true}
  annotations:
    summary: >-
      ${title} keeps restarting
    description: >-
      ${title} has been starting and restarting with no step for over ${limits.starting}.
    ${links}
