# Injection for a cluster without MutatingAdmissionPolicy: kubectl apply -k THIS_FOLDER
# Put your own Job in place of job.yaml, and your own image of the payload. The Job's first container must be called
# `trainer` and have a `command`. For another kind of job, change `kind` and the paths to its pod template.
# The command starts through a shell, which may drop a variable with a name such as a.b.
resources:
  - job.yaml
patches:
  - target: {kind: Job}
    patch: |-
      apiVersion: batch/v1
      kind: Job
      metadata: {name: any}
      spec:
        template:
          metadata:
            labels: {mfu-exporter: enabled}
          spec:
            volumes:
              - {name: mfu-exporter, emptyDir: {}}
              - {name: mfu-exporter-start, emptyDir: {medium: Memory}}
            initContainers:
              - name: mfu-exporter
                image: mfu-exporter-payload:0.2.0
                command:
                  - sh
                  - -c
                  - |
                    rm -rf /mfu-exporter/*
                    cp -R /payload/. /mfu-exporter || rm -rf /mfu-exporter/*
                    cp /bin/busybox /mfu-exporter-start/sh
                volumeMounts:
                  - {name: mfu-exporter, mountPath: /mfu-exporter}
                  - {name: mfu-exporter-start, mountPath: /mfu-exporter-start}
                securityContext:
                  runAsNonRoot: true
                  runAsUser: 65534
                  allowPrivilegeEscalation: false
                  readOnlyRootFilesystem: true
                  capabilities: {drop: [ALL]}
                  seccompProfile: {type: RuntimeDefault}
            containers:
              - name: trainer
                ports:
                  - {name: mfu-metrics, containerPort: 21400}
                volumeMounts:
                  - {name: mfu-exporter, mountPath: /mfu-exporter, readOnly: true}
                  - {name: mfu-exporter-start, mountPath: /mfu-exporter-start, readOnly: true}
  - target: {kind: Job}
    patch: |-
      # The trainer's resources without its GPUs, so that the pod passes the same LimitRanges and quotas.
      # Where the kubelet reserves CPUs, give the init container a fraction of one instead, such as 900m.
      - {op: copy, from: /spec/template/spec/containers/0/resources, path: /spec/template/spec/initContainers/0/resources}
      - {op: remove, path: /spec/template/spec/initContainers/0/resources/limits/nvidia.com~1gpu}
      - {op: add, path: /spec/template/spec/containers/0/command/0, value: /mfu-exporter-start/sh}
      - {op: add, path: /spec/template/spec/containers/0/command/1, value: -c}
      - op: add
        path: /spec/template/spec/containers/0/command/2
        value: export PYTHONPATH="/mfu-exporter/exporter/cli/bootstrap${PYTHONPATH:+:$PYTHONPATH}"; exec "$0" "$@"
