# A run that was training has gone as a whole, with no finish and no failure, as when it is cancelled or pre-empted.
- alert: TrainingRunVanished
  expr: |-
    topk by (${run}) (1, group without (rank, node, pod, cause) (rank:training_lost:timestamp{${unmuted}, ${scope}}))
    and on (${run}) max_over_time(run:training_window:rate{of="steps", ${scope}}[${memory}]) > 0
    unless on (${run}) run:training_broken:ranks{${scope}}
  for: ${for}
  labels: ${labels}
  annotations:
    summary: >-
      ${title} has vanished
    description: >-
      All ranks of ${title} went together without finishing, and the run has not come back in ${for}.
      It was cancelled, pre-empted or killed as a whole.
    ${links}
