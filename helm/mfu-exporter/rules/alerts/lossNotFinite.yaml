# The run's loss is NaN or infinite, and stays so. It stands when the run dies of that.
- alert: TrainingLossNotFinite
  expr: |-
    group without (${notInAlert}) (run:training_incident:timestamp{verdict="diverged", ${unmuted}, ${scope}})
  for: ${for}
  labels: ${labels}
  annotations:
    summary: >-
      The loss of ${title} is not finite
    description: >-
      The loss of ${title} has been NaN or infinite for over ${for}, so it learns nothing.
      {{- if $labels.rank }} It began${onCulprit}.{{ end }} The job's log says at which step.
    ${links}
