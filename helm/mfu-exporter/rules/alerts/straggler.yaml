# The other ranks wait for this one.
- alert: TrainingStraggler
  expr: |-
    rank:training_lag:ratio{${unmuted}, ${scope}} > ${threshold}
    and on (${run}) run:training_labels:info{${scope}}
  for: ${for}
  labels: ${labels}
  annotations:
    summary: >-
      Rank {{ $labels.rank }} of ${title} is holding the others up
    description: >-
      Rank {{ $labels.rank }} of ${title} is slow: the other ranks spend
      {{ $value | humanizePercentage }} more of their time waiting than it does.
    ${links}
