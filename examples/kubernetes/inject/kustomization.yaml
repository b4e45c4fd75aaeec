# What the chart's injection does, for a cluster without MutatingAdmissionPolicy: kubectl apply -k THIS_FOLDER
# Put your own Job in place of job.yaml, and your own image of the payload. The Job's first container must be called
# `trainer` and have a `command`. For another kind of job, change `kind` and the paths to its pod template.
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
            initContainers:
              - name: mfu-exporter
                image: mfu-exporter-payload:0.2.0
                command: [cp, -R, /payload/., /opt/mfu-exporter]
                volumeMounts:
                  - {name: mfu-exporter, mountPath: /opt/mfu-exporter}
                resources:
                  requests: {cpu: 100m, memory: 64Mi}
                  limits: {cpu: 100m, memory: 64Mi}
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
                  - {name: mfu-exporter, mountPath: /opt/mfu-exporter, readOnly: true}
  - target: {kind: Job}
    patch: |-
      - {op: add, path: /spec/template/spec/containers/0/command/0, value: /opt/mfu-exporter/run}
      - {op: add, path: /spec/template/spec/containers/0/command/0, value: /opt/mfu-exporter/sh}
