# The run's MFU, evaluation and checkpoints apart, is under its floor. That is the run's own option `mfu_floor`, or
# else the floor for all runs, where 0 is none.
- alert: TrainingMFULow
  expr: |-
    (
      run:training_mfu_between_pauses:ratio{${scope}} < on (${run}) (
        max by (${run}) (training_mfu_floor_ratio{${selector}})
        or ${floor} * group by (${run}) (run:training_labels:info{${scope}})
      )
    )
    * on (${run}) group_right () run:training_labels:info{${unmuted}, ${scope}}
  for: ${for}
  labels: ${labels}
  annotations:
    summary: >-
      MFU of ${title} is only {{ $value | humanizePercentage }}
    description: >-
      {{ $run := ${thisRun} -}}
      MFU over all ranks of ${title} is {{ $value | humanizePercentage }},
      evaluation and checkpoints apart. The floor is
      {{ with printf `max(training_mfu_floor_ratio{%s}) or vector(${floor})` $run | query -}}
      {{ first . | value | humanizePercentage }}{{ end }}.
    ${links}
