# A run that was training has gone as a whole, with no finish and no failure, as when it is cancelled or pre-empted.
- alert: TrainingRunVanished
  expr: |-
    group without (${notInAlert}) (run:training_incident:timestamp{verdict="vanished", ${unmuted}, ${scope}})
  for: ${for}
  labels: ${labels}
  annotations:
    summary: >-
      ${title} has vanished
    description: >-
      All ranks of ${title} went together without finishing, and the run has not come back in ${for}.
      It was cancelled, pre-empted or killed as a whole.
    ${links}
