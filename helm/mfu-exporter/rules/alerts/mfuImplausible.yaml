# A rank reports more than its device can do. FP8 can exceed a bf16 peak, and the agent then says that it is plausible.
- alert: TrainingMFUImplausible
  expr: |-
    max without (${scraper}) (
      training_mfu_ratio{${unmuted}, ${selector}} > 1 unless training_mfu_implausible{${selector}} == 0
    )
  for: ${for}
  labels: ${labels}
  annotations:
    summary: >-
      Rank {{ $labels.rank }} of ${title} reports an impossible MFU
    description: >-
      Rank {{ $labels.rank }} of ${title} reports an MFU of {{ $value | humanizePercentage }}.
      Its peak, its FLOP count or its parallel layout is wrong.
    ${links}
