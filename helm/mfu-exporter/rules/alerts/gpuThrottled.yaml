# A GPU's clock is held down for much of the time.
- alert: TrainingGPUThrottled
  expr: |-
    rank:training_gpu_throttled:ratio{${unmuted}, ${scope}} > ${threshold}
    and on (${run}) run:training_labels:info{${scope}}
  for: ${for}
  labels: ${labels}
  annotations:
    summary: >-
      Rank {{ $labels.rank }} of ${title} has a throttled GPU
    description: >-
      Rank {{ $labels.rank }} of ${title} runs on {{ $labels.gpu_uuid }},
      which is throttled ({{ $labels.reason }}) {{ $value | humanizePercentage }} of the time.
    ${links}
