{{/* A duration such as 1m30s in seconds, since Prometheus 2 cannot use one as a number. */}}
{{- define "mfu.seconds" -}}
{{- $units := dict "ms" 1 "s" 1000 "m" 60000 "h" 3600000 "d" 86400000 }}
{{- $milliseconds := 0 }}
{{- range regexFindAll "[0-9]+[a-z]+" . -1 }}
{{- $milliseconds = add $milliseconds (mul (atoi (regexFind "[0-9]+" .)) (get $units (regexFind "[a-z]+" .))) }}
{{- end }}
{{- div $milliseconds 1000 }}{{ with mod $milliseconds 1000 }}{{ printf ".%03d" . }}{{ end }}
{{- end }}
