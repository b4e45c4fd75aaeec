{{/* Names begin with their level: `rank:` is by namespace, run and rank, and `run:` by namespace and run.
A rule that reads its own name gets the last evaluation's value, which costs less than a long range. */}}
{{- define "mfu.recordingRules" }}
{{- $rules := .Values.rules }}
{{- $with := dict "only" $rules.selector "window" $rules.window "long" $rules.longWindow "short" $rules.shortWindow }}
{{- $with = merge $with (dict "alerts" .Values.alerts "run" "(namespace, run)" "rank" "(namespace, run, rank)") }}
{{- range list "states" "runs" "ranks" "drop" "panels" }}
{{- include (print "mfu.recording." .) $with }}
{{- end }}
{{- end }}
