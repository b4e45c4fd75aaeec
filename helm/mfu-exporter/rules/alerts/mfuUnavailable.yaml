# The agent cannot work out the run's MFU, so the alerts on MFU cannot fire. The value is the number of such ranks.
- alert: TrainingMFUUnavailable
  expr: |-
    topk by (${run}, reason) (1, count without (rank, node, pod, ${scraper}) (
      training_mfu_unavailable{reason!~"warming_up|idle", ${unmuted}, ${selector}} == 1
    ))
  for: ${for}
  labels: ${labels}
  annotations:
    summary: >-
      MFU of ${title} cannot be worked out: {{ $labels.reason }}
    description: >-
      {{ $run := ${thisRun} -}}
      MFU of ${title} is absent on {{ $value }} rank(s)
      {{- with printf `training_mfu_unavailable{%s, reason=%q}` $run $labels.reason | query -}}
      , such as rank {{ first . | label "rank" }}{{ end }}, because of {{ $labels.reason }}. The job's log says what to set.
    ${links}
