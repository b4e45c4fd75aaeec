{{- include "mfu.completeValues" . }}
{{- with .Values.inject }}
{{- if .image }}
{{- $name := printf "%s.%s" (include "mfu.name" $) $.Release.Namespace }}
{{- $version := $.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" | ternary "v1" "v1beta1" }}
{{- /* The files of inject/ travel in the pod, so they work with the payload of any release, and without one. */}}
{{- $text := dict }}
{{- range $path, $_ := $.Files.Glob "inject/*" }}
{{- $_ := set $text (base $path) (regexReplaceAll "(?m)^(#.*)?\n" ($.Files.Get $path | replace "\r" "") "") }}
{{- end }}
{{- /* Both are at the root, where no volume of the job's can be in the way. */}}
{{- $payload := dict "name" "mfu-exporter" "mountPath" "/mfu-exporter" }}
{{- $start := dict "name" "mfu-exporter-start" "mountPath" "/mfu-exporter-start" }}
{{- $copy := list "sh" "-c" (get $text "copy.sh") "copy" (get $text "run.sh") (get $text "user-base.pth") }}
{{- $copier := dict "name" "mfu-exporter" "image" .image "command" $copy "volumeMounts" (list $payload $start) }}
{{- $note := list "/mfu-exporter-start/sh" "-c" (get $text "note-user-base.sh") }}
{{- $noter := dict "name" "mfu-exporter-user-base" "command" $note "volumeMounts" (list $start) }}
{{- $podUid := dict "name" "MFU_EXPORTER_POD_UID" "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.uid")) }}
{{- /* With the parts that NVIDIA's device plugin cuts a GPU into, such as nvidia.com/mig-3g.40gb and nvidia.com/gpu.shared. */}}
{{- $hasGpu := printf "each.?resources.?limits.orValue({}).exists(name, string(each.resources.limits[name]) != '0' && (name in %s || name.matches('^nvidia.com/(mig-|gpu[.])')))" (toJson $.Values.gpuResources) }}
{{- $hasClaim := "size(each.?resources.?claims.orValue([])) > 0" }}
{{- $injected := "object.spec.?volumes.orValue([]).exists(each, each.name == 'mfu-exporter-start') && 'mfu-exporter/injected-by' in object.metadata.?annotations.orValue({})" }}
{{- $linger := include "mfu.seconds" $.Values.podMonitor.interval | addf 5 | ceil | int }}
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "mfu.labels" (list $ dict) | nindent 4 }}
spec:
  # A pod that this cannot change is admitted as it is.
  failurePolicy: Ignore
  reinvocationPolicy: Never
  # It is applied once with no parameter, and once for each LimitRange of the namespace, in any order.
  paramKind: {apiVersion: v1, kind: LimitRange}
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    # The label `mfu-exporter: disabled` opts out, and `enabled` is a pod that was set up by hand.
    - name: injected-or-free
      expression: >-
        {{ $injected }}
        || !('mfu-exporter' in object.metadata.?labels.orValue({}))
        && !object.spec.?volumes.orValue([]).exists(each, each.name in ['{{ $payload.name }}', '{{ $start.name }}'])
        && !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(each,
          each.name in ['{{ $copier.name }}', '{{ $noter.name }}']
          || each.?volumeMounts.orValue([]).exists(m, m.mountPath.matches('^/*(mfu-exporter(-start)?(/.*)?)?$')))
    - name: linux
      expression: >-
        object.spec.?os.?name.orValue('') != 'windows'
        && object.spec.?nodeSelector.orValue({})[?'kubernetes.io/os'].orValue('') != 'windows'
    # What kind of device a claim is for cannot be seen here.
    - name: has-a-gpu
      expression: >-
        object.spec.containers.exists(each, {{ $hasGpu }} || {{ $hasClaim }})
  variables:
    - name: withGpu
      expression: >-
        object.spec.containers.map(each, {{ $hasGpu }}).indexOf(true)
    # The first container with a GPU, or else with a claim.
    - name: index
      expression: >-
        variables.withGpu >= 0 ? variables.withGpu : object.spec.containers.map(each, {{ $hasClaim }}).indexOf(true)
    - name: container
      expression: object.spec.containers[variables.index]
    - name: path
      expression: "'/spec/containers/' + string(variables.index)"
    - name: env
      expression: variables.container.?env.orValue([])
    - name: pythonPath
      expression: variables.env.map(each, each.name).lastIndexOf('PYTHONPATH')
    - name: hostNetwork
      expression: object.spec.?hostNetwork.orValue(false)
    # How Python gets to the agent. A PYTHONPATH set here would replace the image's own, which cannot be seen here.
    # So one that the pod spells out is extended, or else the command is started through run.sh, which extends
    # whichever there is. sshd needs that script in any case. With neither, PYTHONUSERBASE leads to user-base.pth.
    - name: method
      expression: >-
        (variables.container.?command.orValue([]) + variables.container.?args.orValue([]) + [''])[0].matches('^([^ ]*/)?sshd$') ? 'sshd'
        : variables.pythonPath >= 0 && !has(variables.env[variables.pythonPath].valueFrom) ? 'pythonpath'
        : has(variables.container.command) ? 'command'
        : 'user-base'
    - name: ranges
      expression: "params == null ? [] : params.spec.limits.filter(each, each.type == 'Container')"
    # The GPU container's CPUs, if a kubelet may reserve them for it, or else 0.
    - name: wholeCpus
      expression: >-
        [string(variables.container.?resources.?requests.?cpu.orValue('0'))].map(cpus, cpus.matches('^[0-9]+$')
          && cpus == string(variables.container.?resources.?limits.?cpu.orValue('0')) ? int(cpus) : 0)[0]
  mutations:
    # In order: the lists that are added to, the annotation, the payload, the labels, the way to the agent, the port.
    # On the host's network a declared port would be a host port, so there the pod's UID picks one.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          {{ $injected }} ? [] :
          (has(object.metadata.labels) ? [] : [JSONPatch{op: 'add', path: '/metadata/labels', value: {}}])
          + (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
          + (has(object.spec.volumes) ? [] : [JSONPatch{op: 'add', path: '/spec/volumes', value: []}])
          + (has(object.spec.initContainers) ? [] : [JSONPatch{op: 'add', path: '/spec/initContainers', value: []}])
          {{- range list "env" "envFrom" "ports" "volumeMounts" }}
          + (has(variables.container.{{ . }}) ? [] : [JSONPatch{op: 'add', path: variables.path + '/{{ . }}', value: []}])
          {{- end }}
          + [
            JSONPatch{op: 'add', path: '/metadata/annotations/mfu-exporter~1injected-by', value: variables.method},
            JSONPatch{op: 'add', path: '/spec/volumes/-', value: {{ include "mfu.cel" (dict "name" $payload.name "emptyDir" dict) }}},
            JSONPatch{op: 'add', path: '/spec/volumes/-', value: {{ include "mfu.cel" (dict "name" $start.name "emptyDir" (dict "medium" "Memory")) }}},
            {{- range list $payload $start }}
            JSONPatch{op: 'add', path: variables.path + '/volumeMounts/-', value: {{ include "mfu.cel" (merge (dict "readOnly" true) .) }}},
            {{- end }}
            JSONPatch{op: 'add', path: '/spec/initContainers/-', value: {{ include "mfu.cel" (merge $copier (pick . "securityContext")) }}}
          ]
          {{- with .imagePullSecrets }}
          + (has(object.spec.imagePullSecrets) ? [] : [JSONPatch{op: 'add', path: '/spec/imagePullSecrets', value: []}])
          + {{ toJson . }}.filter(name, !object.spec.?imagePullSecrets.orValue([]).exists(each, each.name == name)).map(name,
            JSONPatch{op: 'add', path: '/spec/imagePullSecrets/-', value: {'name': name}})
          {{- end }}
          + {{ keys $.Values.podMonitor.podLabels | sortAlpha | toJson }}.filter(key, !(key in object.metadata.?labels.orValue({}))).map(key,
            JSONPatch{op: 'add', path: '/metadata/labels/' + jsonpatch.escapeKey(key), value: {{ toJson $.Values.podMonitor.podLabels }}[key]})
          + (variables.method == 'pythonpath' ? [
            JSONPatch{op: 'add', path: variables.path + '/env/' + string(variables.pythonPath) + '/value',
              value: '/mfu-exporter/exporter/cli/bootstrap'
                + (has(variables.env[variables.pythonPath].value) ? ':' + variables.env[variables.pythonPath].value : '')}
          ] : variables.method == 'user-base' ?
            [JSONPatch{op: 'add', path: '/spec/initContainers/-', value: {{ include "mfu.cel" (merge $noter (pick . "securityContext")) }}}]
            + ['image', 'imagePullPolicy', 'env', 'envFrom'].map(field, JSONPatch{op: 'copy', from: variables.path + '/' + field,
              path: '/spec/initContainers/' + string(size(object.spec.?initContainers.orValue([])) + 1) + '/' + field})
            + [{{ include "mfu.addVariable" (dict "name" "PYTHONUSERBASE" "value" "/mfu-exporter-start/user-base") }}]
          : ['run', 'sh'].map(file, JSONPatch{op: 'add', value: '/mfu-exporter-start/' + file,
            path: variables.path + (has(variables.container.command) ? '/command/0' : '/args/0')}))
          {{- /* The scrape that sees an ending ends its wait. This is only the bound, which is 20 s in older agents. */}}
          {{- if gt $linger 20 }}
          + (variables.env.exists(each, each.name == 'MFU_EXPORTER_LINGER_SECONDS') ? [] : [
            {{ include "mfu.addVariable" (dict "name" "MFU_EXPORTER_LINGER_SECONDS" "value" (toString $linger)) }}
          ])
          {{- end }}
          + (variables.hostNetwork ? [
            JSONPatch{op: 'add', path: '/metadata/labels/mfu-exporter~1port', value: 'from-uid'},
            {{ include "mfu.addVariable" $podUid }}
          ] : object.spec.containers.exists(each, each.?ports.orValue([]).exists(port,
            port.containerPort == 21400 || port.?name.orValue('') == '{{ $.Values.podMonitor.port }}')) ? [] : [
            JSONPatch{op: 'add', path: variables.path + '/ports/-', value: {{ include "mfu.cel" (dict "name" $.Values.podMonitor.port "containerPort" 21400) }}}
          ])
    # The init containers ask for what the GPU container does. A pod needs the larger of the two, so it needs no more
    # than before, keeps its QoS class, and passes each LimitRange and quota that it passed. They ask for a device only
    # if a LimitRange would give them one. Whole CPUs would be reserved before the GPU is picked, and could tie the job
    # to the wrong NUMA node, so they ask for 1m less unless a LimitRange forbids that.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          object.spec.initContainers.transformList(at, each, each.name in ['{{ $copier.name }}', '{{ $noter.name }}'],
            JSONPatch{op: 'add', path: '/spec/initContainers/' + string(at) + '/resources', value: {
              {{- range list "requests" "limits" }}
              '{{ . }}': variables.container.?resources.?{{ . }}.orValue({}).transformMap(name, amount,
                !name.contains('/') || name in each.?resources.?requests.orValue({})
                  || variables.ranges.exists(range, name in range.?defaultRequest.orValue({})),
                name == 'cpu' && variables.wholeCpus > 0 && string(each.?resources.?requests.?cpu.orValue('')) != string(amount)
                  && variables.ranges.all(range, string(range.?min.?cpu.orValue('')) != string(amount))
                  ? string(variables.wholeCpus * 1000 - 1) + 'm' : string(amount)),
              {{- end }}
            }})
{{- range $suffix := list "" ".limit-ranges" }}
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}{{ $suffix }}
  labels: {{- include "mfu.labels" (list $ dict) | nindent 4 }}
spec:
  policyName: {{ $name }}
  {{- if $suffix }}
  paramRef: {selector: {}, parameterNotFoundAction: Allow}
  {{- end }}
  matchResources:
    namespaceSelector:
      matchLabels: {{- toYaml $.Values.inject.namespaceLabels | nindent 8 }}
{{- end }}
{{- end }}
{{- end }}
