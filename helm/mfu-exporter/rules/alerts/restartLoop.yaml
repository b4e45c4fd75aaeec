# The run starts again and again, and gets nowhere. The alert names no Slurm job, since that can change with each start.
# It is held over the gap between two, with the labels that it was sent with.
- alert: TrainingRestartLoop
  expr: |-
    topk by (${owned}) (1,
      group without (alertname, alertstate, alertgroup, ${notInAlert}) (ALERTS{alertname="TrainingRestartLoop", alertstate="firing", ${scope}})
      or on (${owned}) group without (${notInAlert}, slurm_job) (run:training_incident:timestamp{verdict="restarting", ${scope}})
    )
    and on (${owned}) last_over_time(run:training_incident:timestamp{verdict="restarting", ${unmuted}, ${scope}}[${rules.shortWindow}])
  labels: ${labels}
  annotations:
    summary: >-
      ${title} keeps restarting
    description: >-
      {{ $name := printf "cluster=%q, namespace=%q, run=%q" $labels.cluster $labels.namespace $labels.run -}}
      ${title} has been restarted ${restarts} times or more, and no launch has trained for ${recoveredAfter}.
      {{- with printf `topk(1, max_over_time(run:training_incident:timestamp{%s, cause!="", ${scope}}[${memory}]))` $name | query }}
      An earlier launch ended by {{ first . | label "cause" }}{{ with first . | label "rank" }} on rank {{ . }}{{ end }}
      {{- with first . | label "node" }} (node {{ . }}){{ end }}{{ with first . | label "location" }}, at {{ . }}{{ end }}.{{ end }}
      {{- if printf `run:training_hung:state{%s, ${scope}}` $name | query }} This launch hangs.{{ end }}
      {{- if printf `run:training_diverged:timestamp{%s, ${scope}}` $name | query }} Its loss is now not finite.{{ end }}
    ${links}
