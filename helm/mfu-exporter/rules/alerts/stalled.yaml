# The run hangs, and has ended no step for ${after}. It stands when the ranks time out, so that they raise nothing more.
- alert: TrainingStalled
  expr: |-
    group without (${notInAlert}, cause) (run:training_incident:timestamp{verdict="stalled", ${unmuted}, ${scope}})
    and on (${run}) (
      run:training_hung:state{${scope}}
      or time() - rank:training_lost:timestamp{${scope}} >= ${together} unless on (${run}) run:training_whole:timestamp{${scope}}
      or ALERTS{alertname="TrainingStalled", alertstate="firing", ${scope}}
    )
    unless on (${run}) min by (${run}) (changes(training_last_step_timestamp_seconds{${selector}}[${after}])) > 0
  labels: ${labels}
  annotations:
    summary: >-
      ${title} hangs${onCulprit}
    description: >-
      {{ $run := ${thisRun} -}}
      ${title} hangs${onCulprit}{{ with $labels.location }}, at {{ . }}{{ end }}{{ with $labels.state }}, in state {{ . }}{{ end }}.
      {{- if not (or $labels.rank $labels.node) }} The evidence singles out no rank.{{ end }}
      {{- with printf `time() - max(training_last_step_timestamp_seconds{%s})` $run | query }}
      Its last step was {{ first . | value | humanizeDuration }} ago.{{ end }}
      {{- with printf `count(rank:training_lost:timestamp{%s, ${scope}})` $run | query }}
      {{ first . | value }} of its ranks have since ended.{{ end }}
    ${links}
