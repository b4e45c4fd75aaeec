# The defaults of values.yaml that each version of the values added, for `helm upgrade --reuse-values`. A new value goes
# into both files. To change what an installed release does, add a value: it keeps its old defaults.
- valuesVersion: 2
  gpuResources: [nvidia.com/gpu, amd.com/gpu]
  inject:
    image: ""
    imagePullSecrets: []
    namespaceLabels:
      mfu-exporter/inject: enabled
    securityContext:
      runAsNonRoot: true
      runAsUser: 65534
      allowPrivilegeEscalation: false
      readOnlyRootFilesystem: true
      capabilities: {drop: [ALL]}
      seccompProfile: {type: RuntimeDefault}
  podMonitor:
    labelsFromPod: {team: team}
  rules:
    grafanaUrl: ""
  alerts:
    mfuLow: {ownFloors: true}
    stalled:
      limits: {reference: 30m}
    runVanished: {enabled: true, severity: warning, for: 8m}

- valuesVersion: 3
  podMonitor:
    sampleLimit: 10000
  networkPolicy:
    enabled: false
    namespaces: []
    closedNamespaces: []
    from:
      - namespaceSelector: {}
        podSelector:
          matchLabels:
            app.kubernetes.io/name: prometheus
  rules:
    criticalGpuHours: 8
  alerts:
    stalled:
      after: 3m
      limits: {working: 4h}
    restartLoop: {enabled: true, severity: critical, restarts: 3, recoveredAfter: 30m}
    lossNotFinite: {enabled: true, severity: critical, for: 3m}
