{{/* Fills in a file of rules/. Those are plain Prometheus YAML, which Helm does not run, with blanks such as
${rules.window}. A blank is a path into `words`. After it, " in seconds" turns a duration into a number. */}}
{{- define "mfu.fill" }}
{{- $text := .root.Files.Get (print "rules/" .file ".yaml") }}
{{- if not .words.selector }}
{{- $text = $text | replace ", ${selector}" "" | replace "{${selector}}" "" }}
{{- end }}
{{- with .words.scopeName }}
{{- $text = regexReplaceAll "(?m)^- record: .*$" $text (printf "${0}\n  labels: {scope: %q}" .) }}
{{- end }}
{{- $blank := `\$\{[^{}]+\}` }}
{{- $between := regexSplit $blank $text -1 }}
{{- first $between }}
{{- range $index, $found := regexFindAll $blank $text -1 }}
{{- $parts := $found | trimPrefix "${" | trimSuffix "}" | splitList " " }}
{{- $value := $.words }}
{{- range splitList "." (first $parts) }}
{{- $value = index $value . }}
{{- if kindIs "invalid" $value }}{{ fail (printf "rules/%s.yaml needs the value %s" $.file $found) }}{{ end }}
{{- end }}
{{- if hasSuffix " in seconds}" $found }}
{{- include "mfu.seconds" $value }}
{{- else if kindIs "map" $value }}
{{- toJson $value }}
{{- else }}
{{- $value }}
{{- end }}
{{- index $between (add1 $index) }}
{{- end }}
{{- end }}
