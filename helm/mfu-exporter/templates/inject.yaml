{{- with .Values.inject }}
{{- if .image }}
{{- $name := printf "%s.%s" (include "mfu.name" $) $.Release.Namespace }}
{{- $version := $.Capabilities.APIVersions.Has "admissionregistration.k8s.io/v1/MutatingAdmissionPolicy" | ternary "v1" "v1beta1" }}
{{- $home := "/opt/mfu-exporter" }}
{{- $mount := dict "name" "mfu-exporter" "mountPath" $home }}
{{- $copier := dict "name" "mfu-exporter" "image" .image "command" (list "cp" "-R" "/payload/." $home) "volumeMounts" (list $mount) }}
{{- $copier = merge $copier (pick . "resources" "securityContext") }}
{{- $podUid := dict "name" "MFU_EXPORTER_POD_UID" "valueFrom" (dict "fieldRef" (dict "fieldPath" "metadata.uid")) }}
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicy
metadata:
  name: {{ $name }}
  labels: {{- include "mfu.labels" (list $ dict) | nindent 4 }}
spec:
  # A pod that this cannot change is admitted as it is.
  failurePolicy: Ignore
  reinvocationPolicy: Never
  matchConstraints:
    resourceRules:
      - {apiGroups: [""], apiVersions: [v1], operations: [CREATE], resources: [pods]}
  matchConditions:
    # `mfu-exporter: disabled` opts out, and `enabled` is a pod that was set up by hand.
    - name: not-labelled
      expression: "!has(object.metadata.labels) || !('mfu-exporter' in object.metadata.labels)"
    - name: not-injected
      expression: >-
        !object.spec.?volumes.orValue([]).exists(each, each.name == 'mfu-exporter')
        && !(object.spec.containers + object.spec.?initContainers.orValue([])).exists(each,
          each.name == 'mfu-exporter' || each.?volumeMounts.orValue([]).exists(m, m.mountPath.startsWith('{{ $home }}')))
    - name: has-a-gpu
      expression: >-
        object.spec.containers.exists(each, each.?resources.?limits.orValue({}).exists(name,
          name in {{ toJson $.Values.gpuResources }} && string(each.resources.limits[name]) != '0'))
  variables:
    # The first container with a GPU.
    - name: index
      expression: >-
        object.spec.containers.map(each, each.?resources.?limits.orValue({}).exists(name,
          name in {{ toJson $.Values.gpuResources }} && string(each.resources.limits[name]) != '0')).indexOf(true)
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
    # So one that the pod spells out is extended, or else the command is started through a script that extends
    # whichever there is. With neither, a file in root's site-packages does it, unless a volume is in the way.
    - name: method
      expression: >-
        variables.pythonPath >= 0 && !has(variables.env[variables.pythonPath].valueFrom) ? 'pythonpath'
        : has(variables.container.command) ? 'command'
        : variables.container.?volumeMounts.orValue([]).exists(m, m.mountPath.matches('^/root(/[.]local(/.*)?)?/?$')) ? 'none'
        : 'user-site'
  mutations:
    # In order: the annotation, the lists that are added to, the payload, the labels, the way to the agent, the port.
    # On the host's network a declared port would be a host port, so there the pod's UID picks one.
    - patchType: JSONPatch
      jsonPatch:
        expression: >-
          (has(object.metadata.labels) ? [] : [JSONPatch{op: 'add', path: '/metadata/labels', value: {}}])
          + (has(object.metadata.annotations) ? [] : [JSONPatch{op: 'add', path: '/metadata/annotations', value: {}}])
          + [JSONPatch{op: 'add', path: '/metadata/annotations/mfu-exporter~1injected-by', value: variables.method}]
          + (variables.method == 'none' ? [] :
            (has(object.spec.volumes) ? [] : [JSONPatch{op: 'add', path: '/spec/volumes', value: []}])
            + (has(object.spec.initContainers) ? [] : [JSONPatch{op: 'add', path: '/spec/initContainers', value: []}])
            {{- range list "env" "ports" "volumeMounts" }}
            + (has(variables.container.{{ . }}) ? [] : [JSONPatch{op: 'add', path: variables.path + '/{{ . }}', value: []}])
            {{- end }}
            + [
              JSONPatch{op: 'add', path: '/spec/volumes/-', value: {{ include "mfu.cel" (dict "name" "mfu-exporter" "emptyDir" dict) }}},
              JSONPatch{op: 'add', path: '/spec/initContainers/-', value: {{ include "mfu.cel" $copier }}},
              JSONPatch{op: 'add', path: variables.path + '/volumeMounts/-', value: {{ include "mfu.cel" (merge (dict "readOnly" true) $mount) }}}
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
                value: '{{ $home }}/exporter/cli/bootstrap'
                  + (has(variables.env[variables.pythonPath].value) ? ':' + variables.env[variables.pythonPath].value : '')}
            ] : variables.method == 'command' ? [
              JSONPatch{op: 'add', path: variables.path + '/command/0', value: '{{ $home }}/run'},
              JSONPatch{op: 'add', path: variables.path + '/command/0', value: '{{ $home }}/sh'}
            ] : ['3.10', '3.11', '3.12', '3.13', '3.14'].map(python,
              JSONPatch{op: 'add', path: variables.path + '/volumeMounts/-', value: {
                'name': dyn('mfu-exporter'), 'subPath': dyn('user-site.pth'), 'readOnly': dyn(true),
                'mountPath': dyn('/root/.local/lib/python' + python + '/site-packages/mfu-exporter.pth')}}
            ))
            + (variables.hostNetwork ? [
              JSONPatch{op: 'add', path: '/metadata/labels/mfu-exporter~1port', value: 'from-uid'},
              JSONPatch{op: 'add', path: variables.path + '/env/-', value: {{ include "mfu.cel" $podUid }}}
            ] : object.spec.containers.exists(each, each.?ports.orValue([]).exists(port,
              port.containerPort == 21400 || port.?name.orValue('') == '{{ $.Values.podMonitor.port }}')) ? [] : [
              JSONPatch{op: 'add', path: variables.path + '/ports/-', value: {{ include "mfu.cel" (dict "name" $.Values.podMonitor.port "containerPort" 21400) }}}
            ])
          )
---
apiVersion: admissionregistration.k8s.io/{{ $version }}
kind: MutatingAdmissionPolicyBinding
metadata:
  name: {{ $name }}
  labels: {{- include "mfu.labels" (list $ dict) | nindent 4 }}
spec:
  policyName: {{ $name }}
  matchResources:
    namespaceSelector:
      matchLabels: {{- toYaml .namespaceLabels | nindent 8 }}
{{- end }}
{{- end }}
