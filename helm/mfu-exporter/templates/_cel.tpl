{{/* A value as a CEL literal. The members of a CEL map or list must have one type, so each is made dynamic. */}}
{{- define "mfu.cel" }}
{{- $members := list }}
{{- if kindIs "map" . }}
{{- range $key, $value := . }}{{ $members = append $members (printf "%s: dyn(%s)" (toJson $key) (include "mfu.cel" $value)) }}{{ end }}
{{- printf "{%s}" (join ", " $members) }}
{{- else if kindIs "slice" . }}
{{- range . }}{{ $members = append $members (printf "dyn(%s)" (include "mfu.cel" .)) }}{{ end }}
{{- printf "[%s]" (join ", " $members) }}
{{- else }}
{{- toJson . }}
{{- end }}
{{- end }}

{{/* A CEL patch that gives the GPU container one more variable. */}}
{{- define "mfu.addVariable" -}}
JSONPatch{op: 'add', path: variables.path + '/env/-', value: {{ include "mfu.cel" . }}}
{{- end }}
