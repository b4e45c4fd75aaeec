{{/* Prometheus's own template actions are written << >> here, since Helm would run them otherwise. */}}
{{- define "mfu.alert" }}
{{- $rules := .root.Values.rules }}
{{- if .values.enabled }}
- alert: {{ .name }}
  expr: {{ .expr | quote }}
  for: {{ .for | default .values.for }}
  labels: {{- merge (dict "severity" .values.severity) (.labels | default dict) $rules.alertLabels | toYaml | nindent 4 }}
  annotations:
    {{- range $key, $text := pick . "summary" "description" "cause" }}
    {{ $key }}: {{ $text | replace "<<" "{{" | replace ">>" "}}" | quote }}
    {{- end }}
    runbook_url: {{ printf "%s#%s" $rules.runbookUrl (lower .name) | quote }}
{{- end }}
{{- end }}

{{- define "mfu.alerts" }}
{{- $alerts := .Values.alerts }}
{{- $only := .Values.rules.selector }}
{{- $run := `<< with $labels.namespace >><< . >>/<< end >><< $labels.run >>` }}
{{- $rank := printf `Rank << $labels.rank >> of %s` $run }}
{{- $share := `<< $value | humanizePercentage >>` }}
{{- /* %q keeps a run's name text inside the query. */}}
{{- $lookUp := `<< with printf "SERIES{namespace=%q,run=%q}" $labels.namespace $labels.run | query >><< with first . >>` }}
{{- $end := `<< end >><< else >>unknown<< end >>` }}
{{- $cause := print (replace "SERIES" "run:training_drop_cause:score" $lookUp) `<< .Labels.cause >><< with .Labels.rank >> on rank << . >><< else >> across its ranks<< end >>` $end }}
{{- $baseline := print (replace "SERIES" "run:training_mfu_baseline:ratio" $lookUp) `<< .Value | humanizePercentage >>` $end }}
{{- $hottest := `<< with printf "topk(1, training_hotspot_ratio{namespace=%q,run=%q})" $labels.namespace $labels.run | query >><< with first . >> On rank << .Labels.rank >>, << .Labels.location >> has gained << .Value | humanizePercentage >> of the time.<< end >><< end >>` }}
{{- $stuckAt := `<< with printf "topk(1, training_hotspot_ratio{namespace=%q,run=%q,rank=%q})" $labels.namespace $labels.run $labels.rank | query >> It is at << (first .).Labels.location >>.<< end >>` }}
{{- $someRank := print (replace "SERIES" "training_mfu_unavailable" $lookUp) `<< .Labels.rank >>` $end }}

{{- include "mfu.alert" (dict "root" . "values" $alerts.mfuDrop "name" "TrainingMFUDrop"
  "expr" "run:training_mfu_dropped:ratio"
  "summary" (print "MFU of " $run " fell to " $share)
  "description" (print "MFU of " $run " fell from " $baseline " to " $share ", evaluation and checkpoints apart. Likeliest cause: " $cause "." $hottest)
  "cause" $cause) }}

{{- include "mfu.alert" (dict "root" . "values" $alerts.mfuLow "name" "TrainingMFULow"
  "expr" (printf `run:training_mfu_between_pauses:ratio < %v` $alerts.mfuLow.threshold)
  "summary" (print "MFU of " $run " is only " $share)
  "description" (print "MFU over all ranks of " $run " is " $share ", evaluation and checkpoints apart. The floor is << " $alerts.mfuLow.threshold " | humanizePercentage >>.")) }}

{{- range $state, $limit := $alerts.stalled.limits }}
{{- $stalled := printf `rank:training_stalled:seconds{state="%s"}` $state }}
{{- /* Ranks wait while one of them saves or evaluates. In a hang, those that wait are not the ones at fault. */}}
{{- if eq $state "training" }}
{{- $stalled = print $stalled ` unless on (namespace, run) rank:training_state:live{state!="training"} unless (rank:training_stalled:waiting and on (namespace, run) (rank:training_stalled:state unless rank:training_stalled:waiting))` }}
{{- end }}
{{- /* In a crash loop, each start is too short to stall and each gap too short to be lost. So the gaps count here. */}}
{{- if eq $state "starting" }}
{{- $stalled = printf `%s or last_over_time(%s[%s]) and on (namespace, run, rank) rank:training_lost:code` $stalled $stalled $alerts.rankLost.for }}
{{- end }}
{{- include "mfu.alert" (dict "root" $ "values" $alerts.stalled "name" "TrainingStalled" "for" $limit "expr" $stalled
  "labels" (dict "state" $state)
  "summary" (print $rank " has stalled in state " $state)
  "description" (print $rank " has been in state " $state (eq $state "starting" | ternary ", or restarting," "") " with no step for over " $limit ".<< if $value >> Its last step was << $value | humanizeDuration >> ago.<< end >>" $stuckAt)) }}
{{- end }}

{{- include "mfu.alert" (dict "root" . "values" $alerts.straggler "name" "TrainingStraggler"
  "expr" (printf `rank:training_lag:ratio > %v` $alerts.straggler.threshold)
  "summary" (print $rank " is holding the others up")
  "description" (print $rank " is slow: the other ranks spend " $share " more of their time waiting than it does.")) }}

{{- include "mfu.alert" (dict "root" . "values" $alerts.dataStarved "name" "TrainingDataStarved"
  "expr" (printf `rank:training_data_wait:ratio > %v` $alerts.dataStarved.threshold)
  "summary" (print $rank " is waiting for data")
  "description" (print $rank " spends " $share " of its training time waiting for its data loader.")) }}

{{- include "mfu.alert" (dict "root" . "values" $alerts.gpuThrottled "name" "TrainingGPUThrottled"
  "expr" (printf `rank:training_gpu_throttled:ratio > %v` $alerts.gpuThrottled.threshold)
  "summary" (print $rank " has a throttled GPU")
  "description" (print $rank " runs on << $labels.gpu_uuid >>, which is throttled (<< $labels.reason >>) " $share " of the time.")) }}

{{- /* A rank that surely outlived another only followed it down. A failure is dated to a second, as clocks differ.
  A rank that vanished may have run until the scrape that missed it. The first to go is never excused. */}}
{{- $earliest := `rank:training_lost:timestamp - (rank:training_lost:code == bool 2)` }}
{{- $latest := printf `rank:training_lost:timestamp + %s * (rank:training_lost:code == bool 0)` (include "mfu.seconds" .Values.rules.shortWindow) }}
{{- $failure := `<< with printf "rank:training_lost:cause{namespace=%q,run=%q,rank=%q}" $labels.namespace $labels.run $labels.rank | query >><< (first .).Labels.cause >><< else >>unknown<< end >>` }}
{{- include "mfu.alert" (dict "root" . "values" $alerts.rankLost "name" "TrainingRankLost"
  "expr" (printf `rank:training_lost:code unless (%s > on (namespace, run) group_left () min by (namespace, run) (%s))` $earliest $latest)
  "summary" (print $rank " is lost")
  "description" (print $rank " << if $value >>failed (" $failure ")<< else >>vanished without finishing<< end >>, and has not come back in " $alerts.rankLost.for ".")
  "cause" (print "<< if $value >>" $failure "<< else >>vanished<< end >>")) }}

{{- include "mfu.alert" (dict "root" . "values" $alerts.mfuUnavailable "name" "TrainingMFUUnavailable"
  "expr" (printf `count by (namespace, run, reason) (training_mfu_unavailable{reason!~"warming_up|idle", %s} == 1)` $only)
  "summary" (print "MFU of " $run " cannot be worked out: << $labels.reason >>")
  "description" (print "MFU of " $run " is absent on << $value >> rank(s), such as rank " $someRank ", because of << $labels.reason >>. The job's log says what to set.")) }}

{{- include "mfu.alert" (dict "root" . "values" $alerts.mfuImplausible "name" "TrainingMFUImplausible"
  "expr" (printf `max by (namespace, run, rank) (training_mfu_ratio{%s} > 1 unless training_mfu_implausible{%s} == 0)` $only $only)
  "summary" (print $rank " reports an impossible MFU")
  "description" (print $rank " reports an MFU of " $share ". Its peak, its FLOP count or its parallel layout is wrong.")) }}
{{- end }}
