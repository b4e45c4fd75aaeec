# A rank has been in state ${state} for too long.
- alert: TrainingStalled
  expr: |-
    rank:training_stalled:state{state="${state}", ${unmuted}, ${scope}}
  for: ${limit}
  labels: ${labels}
  annotations:
    summary: >-
      Rank {{ $labels.rank }} of ${title} has stalled in state ${state}
    description: >-
      {{ $run := ${thisRun} -}}
      Rank {{ $labels.rank }} of ${title} has been in state ${state} with no step for over ${limit}.
      {{- with printf `topk(1, training_hotspot_ratio{%s, rank=%q})` $run $labels.rank | query }}
      It is at {{ first . | label "location" }}.{{ end }}
    ${links}
