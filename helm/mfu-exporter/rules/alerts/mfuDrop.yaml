# The run's MFU, evaluation and checkpoints apart, is well below its own baseline. Once this fires, it takes a lasting
# recovery by half to end it. Neither noise nor a pause with no reading does.
- alert: TrainingMFUDrop
  expr: |-
    (
      run:training_mfu_between_pauses:ratio{${scope}} < (1 - ${threshold}) * run:training_mfu_baseline:ratio{${scope}}
      or (
        last_over_time(run:training_mfu_between_pauses:ratio{${scope}}[${baselineWindow}])
        and on (${run}) ALERTS{alertname="TrainingMFUDrop", alertstate="firing", ${scope}}
        and run:training_mfu_baseline:ratio{${scope}}
        unless min_over_time(run:training_mfu_between_pauses:ratio{${scope}}[${rules.shortWindow}])
          >= (1 - ${threshold} / 2) * run:training_mfu_baseline:ratio{${scope}}
      )
    )
    * on (${run}) group_right () run:training_labels:info{${unmuted}, ${scope}}
  for: ${for}
  labels: ${labels}
  annotations:
    summary: >-
      MFU of ${title} fell to {{ $value | humanizePercentage }}
    description: >-
      {{ $run := ${thisRun} -}}
      MFU of ${title} fell from
      {{ with printf `run:training_mfu_baseline:ratio{%s, ${scope}}` $run | query -}}
      {{ first . | value | humanizePercentage }}{{ else }}unknown{{ end }}
      to {{ $value | humanizePercentage }}, evaluation and checkpoints apart. Likeliest cause:
      {{ with printf `topk(1, max_over_time(run:training_drop_cause:timestamp{%s, ${scope}}[${baselineWindow}]))` $run | query -}}
      {{ first . | label "cause" }} {{ with first . | label "rank" }}on rank {{ . }}{{ else }}across its ranks{{ end -}}
      {{ else }}unknown{{ end }}.
      {{- with printf `topk(1, training_hotspot_ratio{%s})` $run | query }}
      On rank {{ first . | label "rank" }}, {{ first . | label "location" }} has gained
      {{ first . | value | humanizePercentage }} of the time.{{ end }}
    cause: >-
      {{ $run := ${thisRun} -}}
      {{ with printf `topk(1, max_over_time(run:training_drop_cause:timestamp{%s, ${scope}}[${baselineWindow}]))` $run | query -}}
      {{ first . | label "cause" }} {{ with first . | label "rank" }}on rank {{ . }}{{ else }}across its ranks{{ end -}}
      {{ else }}unknown{{ end }}
    ${links}
