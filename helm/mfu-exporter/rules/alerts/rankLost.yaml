# The run has failed. It has not come back in ${for}, or its other ranks hang.
- alert: TrainingRankLost
  expr: |-
    group without (${notInAlert}) (run:training_incident:timestamp{verdict="failed", ${unmuted}, ${scope}})
    and on (${run}) (
      time() - rank:training_lost:timestamp{${scope}} >= ${for in seconds}
      or run:training_hung:state{${scope}} and on (${run}) time() - rank:training_lost:timestamp{${scope}} >= ${alerts.stalled.after in seconds}
      or ALERTS{alertname="TrainingRankLost", alertstate="firing", ${scope}}
    )
  labels: ${labels}
  annotations:
    summary: >-
      ${title} has failed${onCulprit}
    description: >-
      ${title} {{ if eq $labels.cause "vanished" }}lost a process without a word{{ else }}failed ({{ $labels.cause }}){{ end -}}
      ${onCulprit}{{ with $labels.location }}, at {{ . }}{{ end }}, and has not come back.
      {{- if not (or $labels.rank $labels.node) }} The evidence singles out no rank.{{ end }}
    cause: >-
      {{ $labels.cause }}
    ${links}
