{{/* Completes .Values in place, and writes nothing. Each template calls it first. Under `helm upgrade --reuse-values` the
chart gets the old release's defaults and none of its own, so those that have been added since come from added.yaml. */}}
{{- define "mfu.completeValues" }}
{{- $unmarked := and (hasKey .Values.alerts.stalled.limits "reference") (hasKey .Values.alerts.mfuLow "ownFloors") | ternary 2 1 }}
{{- $given := .Values.valuesVersion | default $unmarked | int }}
{{- range .Files.Get "added.yaml" | fromYamlArray }}
{{- if gt (int .valuesVersion) $given }}
{{- include "mfu.addMissing" (list $.Values .) }}
{{- $_ := set $.Values "valuesVersion" .valuesVersion }}
{{- end }}
{{- end }}
{{- include "mfu.dropNulls" .Values }}
{{- end }}

{{- define "mfu.addMissing" }}
{{- $values := first . }}
{{- range $key, $default := last . }}
{{- if not (hasKey $values $key) }}
{{- $_ := set $values $key $default }}
{{- else if and (kindIs "map" $default) (kindIs "map" (index $values $key)) }}
{{- include "mfu.addMissing" (list (index $values $key) $default) }}
{{- end }}
{{- end }}
{{- end }}

{{/* A null removes a default. Helm leaves it in place if the defaults that it reuses lack that key. */}}
{{- define "mfu.dropNulls" }}
{{- range $key, $value := . }}
{{- if kindIs "invalid" $value }}
{{- $_ := unset $ $key }}
{{- else if kindIs "map" $value }}
{{- include "mfu.dropNulls" $value }}
{{- end }}
{{- end }}
{{- end }}
