{{/* The blanks of the files in rules/, beside the chart's values. The result is YAML. */}}
{{- define "mfu.words" }}
{{- $rules := .Values.rules }}
{{- $alerts := .Values.alerts }}
# Labels: those that name a run, those that tell it from a namesake, and those that only say how it was scraped.
name: cluster, namespace, run
run: cluster, namespace, run, slurm_job
rank: cluster, namespace, run, slurm_job, rank
scraper: job, instance, container, endpoint, prometheus_replica, scope
# Those that a resubmitted Slurm job shares with the one before it.
owned: cluster, namespace, run, team, owner
# Matchers. A release with a selector marks what it records, so that it reads no other release's series.
selector: {{ $rules.selector | trim | trimSuffix "," | toJson }}
{{- $hash := print .Release.Namespace "/" $rules.selector | sha256sum | trunc 6 }}
{{- $scope := empty (trim $rules.selector) | ternary "" (print .Release.Name "-" $hash) }}
scopeName: {{ quote $scope }}
scope: {{ printf "scope=%q" $scope | toJson }}
throttleReasons: {{ join "|" $alerts.gpuThrottled.reasons }}
gpuResources: {{ regexReplaceAll "[^a-zA-Z0-9|]" (join "|" .Values.gpuResources) "_" }}
teamLabel: label_{{ regexReplaceAll "[^a-zA-Z0-9]" (dig "labelsFromPod" "team" "team" .Values.podMonitor) "_" }}
# A rank is remembered for longer than its alert lasts, so that those which outlived it do not become the first.
memory: {{ include "mfu.seconds" $alerts.rankLost.forgetAfter | float64 | mulf 2 | ceil | int }}s
# Ranks that stop within this many seconds of each other stopped together. It is at least one scrape interval.
together: {{ divf (include "mfu.seconds" $rules.shortWindow) 2 | quote }}
halfWindow: {{ include "mfu.seconds" $rules.shortWindow | mulf 500 | int }}ms
# The causes of a failure that a late or lost peer can bring about, and those that are a request to stop.
peerErrors: RuntimeError|Dist.*Error|SIGABRT
stops: SIG(TERM|INT|HUP|QUIT|USR[12])|KeyboardInterrupt|exit code 1(30|43)
# The part of slurm_job that is an array's index.
arrayTask: '[^_.]*(_[0-9]+)?.*'
# Matchers for the runs that get an alert. An incident that nobody is told of must not stand in for one that follows.
wanted:
  {{- range $key, $name := dict "stalled" "Stalled" "lossNotFinite" "LossNotFinite" "restartLoop" "RestartLoop" }}
  {{ $key }}: {{ (index $alerts $key).enabled | ternary (printf `muted_alerts!~".*Training%s.*"` $name) `run=""` | toJson }}
  {{- end }}
floor: {{ $alerts.mfuLow.enabled | ternary $alerts.mfuLow.threshold 0 | quote }}
# For an alert's own text. %q keeps a run's name text inside a query.
title: {{ `{{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }}` | toJson }}
onCulprit: {{ `{{ with $labels.rank }} on rank {{ . }}{{ with $labels.node }} (node {{ . }}){{ end }}{{ else }}{{ with $labels.node }} on node {{ . }}{{ end }}{{ end }}` | toJson }}
thisRun: {{ `printf "cluster=%q, namespace=%q, run=%q, slurm_job=%q" $labels.cluster $labels.namespace $labels.run $labels.slurm_job` | toJson }}
{{- end }}

{{/* One file of rules/alerts, with the values of its alert. */}}
{{- define "mfu.alert" }}
{{- $rules := .root.Values.rules }}
{{- $text := .root.Files.Get (print "rules/alerts/" .file ".yaml") }}
{{- $name := regexFind "alert: \\w+" $text | trimPrefix "alert: " }}
{{- /* An incident that is set to be critical is so only if enough is at stake. Any other severity is used as it is. */}}
{{- $isGraded := and (eq .values.severity "critical") (contains "run:training_incident:" $text) }}
{{- $labels := dict "severity" ($isGraded | ternary "{{ $labels.severity }}" .values.severity) }}
{{- with .words.scopeName }}{{ $_ := set $labels "scope" . }}{{ end }}
{{- $dashboard := print ($rules.grafanaUrl | default "" | trimSuffix "/") `/d/mfu-run?var-run={{ urlquery $labels.run }}` }}
{{- range list "namespace" "cluster" "slurm_job" }}
{{- $dashboard = printf "%s\n      {{- with $labels.%s }}&var-%s={{ urlquery . }}{{ end }}" $dashboard . . }}
{{- end }}
{{- $links := print "dashboard_url: >-\n      " $dashboard }}
{{- if contains "://" $rules.runbookUrl }}
{{- $links = printf "%s\n    runbook_url: %s" $links (print $rules.runbookUrl "#" (lower $name) | toJson) }}
{{- end }}
{{- $own := dict "labels" (merge $labels $rules.alertLabels) "links" $links "unmuted" (printf `muted_alerts!~".*%s.*"` $name) }}
{{- $_ := set $own "notInAlert" ($isGraded | ternary "verdict" "verdict, severity") }}
{{ include "mfu.fill" (dict "root" .root "file" (print "alerts/" .file) "words" (merge $own (omit .values "enabled") .words)) }}
{{- end }}

{{- define "mfu.groups" }}
{{- $words := merge (include "mfu.words" . | fromYaml) (pick .Values "rules" "alerts" | deepCopy) }}
# A recorded name begins with what it has one series for: a rank, a pod or a run. A run is told from others by its
# cluster, namespace, name and Slurm job, of which only the name need be there. No rule depends on the order in which
# the rules are evaluated. `scope` is empty, except in what a release with a selector records.
- name: mfu-exporter
  interval: {{ .Values.rules.interval }}
  rules:
    {{- range list "states" "work" "endings" "hangs" "failures" "restarts" "loss" "incidents" "ranks" "drop" }}
    {{- include "mfu.fill" (dict "root" $ "file" (print "recording/" .) "words" $words) | nindent 4 }}
    {{- end }}
    # ---- Alerts ----
    {{- range $key, $values := $words.alerts }}
    {{- if or $values.enabled $values.ownFloors }}
    {{- include "mfu.alert" (dict "root" $ "file" $key "values" $values "words" $words) | nindent 4 }}
    {{- end }}
    {{- end }}
- name: mfu-exporter-dashboards
  interval: {{ .Values.rules.interval }}
  rules:
    {{- range list "waste" "unwatched" "ledger" "findings" "verdict" }}
    {{- include "mfu.fill" (dict "root" $ "file" (print "recording/" .) "words" $words) | nindent 4 }}
    {{- end }}
{{- end }}
