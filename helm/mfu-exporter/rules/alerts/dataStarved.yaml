# A rank waits for its data loader.
- alert: TrainingDataStarved
  expr: |-
    rank:training_data_wait:ratio{${unmuted}, ${scope}} > ${threshold}
    and on (${run}) run:training_labels:info{${scope}}
  for: ${for}
  labels: ${labels}
  annotations:
    summary: >-
      Rank {{ $labels.rank }} of ${title} is waiting for data
    description: >-
      Rank {{ $labels.rank }} of ${title} spends {{ $value | humanizePercentage }}
      of its training time waiting for its data loader.
    ${links}
