# Leave this as it is. It tells an upgrade which defaults a release was installed with.
valuesVersion: 3

# The name of your kube-prometheus-stack release. By default that stack reads only the PodMonitors and
# PrometheusRules whose `release` label is its own name. Empty leaves the label out.
prometheusRelease: kube-prometheus-stack

# The resources that count as GPUs, for injection and for the GPUs that no agent watches. Injection also takes NVIDIA's
# MIG slices and shared GPUs, and claims of any device.
gpuResources: [nvidia.com/gpu, amd.com/gpu]

# Puts the agent into the GPU pods of some namespaces, with no change to their code or image. It needs the API
# MutatingAdmissionPolicy. A pod opts out with the label `mfu-exporter: disabled`.
inject:
  # The image that you built from contrib/payload/Dockerfile. Empty injects nothing.
  image: ""
  # The names of the secrets for pulling it, which each of those namespaces must have.
  imagePullSecrets: []
  # The labels that a namespace needs.
  namespaceLabels:
    mfu-exporter/inject: enabled
  # Of the init containers. Their resources are those of the pod's GPU container.
  securityContext:
    runAsNonRoot: true
    # Set it to null on OpenShift, which picks the user itself.
    runAsUser: 65534
    allowPrivilegeEscalation: false
    readOnlyRootFilesystem: true
    capabilities: {drop: [ALL]}
    seccompProfile: {type: RuntimeDefault}

podMonitor:
  enabled: true
  labels: {}
  # The labels that a training pod needs, and the name of its container port. Yours are added to this label,
  # unless you also set it to null.
  podLabels:
    mfu-exporter: enabled
  port: mfu-metrics
  # Empty is every namespace.
  namespaces: []
  # An ending job waits for its next scrape, so a restart is delayed by up to this long.
  interval: 15s
  # The most series that one scrape may bring. A rank has at most 100. A scrape with more fails whole. 0 is no limit.
  sampleLimit: 10000
  # Pod labels that name a run which did not name itself. The first that a pod has wins.
  runLabels:
    - training.kubeflow.org/job-name
    - jobset.sigs.k8s.io/jobset-name
    - ray.io/cluster
    - volcano.sh/job-name
    - leaderworkerset.sigs.k8s.io/name
    - batch.kubernetes.io/job-name
  # Labels for the series and the alerts, each with the pod label that it is copied from. The fleet sums by `team`.
  labelsFromPod:
    team: team
  # Added after the chart's own.
  relabelings: []
  metricRelabelings: []

# Keeps all but Prometheus and other training pods from the agents' port. Other ports stay as they are.
networkPolicy:
  enabled: false
  # Those with no NetworkPolicy for ingress. There it closes the port, and allows all the others, with `endPort`.
  namespaces: []
  # Those that deny ingress by default. There it only lets Prometheus in.
  closedNamespaces: []
  # Who may reach the port, as the `from` of a NetworkPolicy.
  from:
    - namespaceSelector: {}
      podSelector:
        matchLabels:
          app.kubernetes.io/name: prometheus

rules:
  enabled: true
  labels: {}
  # PromQL matchers that limit the rules to some runs, such as namespace=~"team-.*". With several releases on one
  # Prometheus, give each its own.
  selector: ""
  interval: 30s
  # Rates are taken over `window`. Where steps are longer than that, a reading is kept for up to `longWindow`.
  window: 5m
  longWindow: 30m
  # At least two scrape intervals, and longer than `interval`. Ranks that stop within half of it stopped together.
  shortWindow: 2m
  # A hang, a failure, a restart loop or a divergence whose severity is `critical` is only a warning with fewer GPU-hours
  # than this at stake. Those are the run's GPUs, times one more than the hours that it has trained. With 0 all are critical.
  criticalGpuHours: 8
  # Labels for every alert.
  alertLabels: {}
  # Grafana's address, such as https://grafana.example.org. Without it an alert's dashboard_url is only a path.
  grafanaUrl: ""
  # The full address at which you serve docs/runbook.md. Without it alerts have no runbook_url.
  runbookUrl: ""

# Keep the `for` of a slowdown longer than rules.window, so that one slow step cannot raise an alert.
alerts:
  mfuDrop:
    enabled: true
    severity: warning
    # The share of the baseline that must be lost.
    threshold: 0.15
    for: 7m
    # The baseline is the median of the healthy readings in this span. A lasting drop resolves when it has passed.
    baselineWindow: 2h
  mfuLow:
    # On, `threshold` is the floor of every run that has not set its own.
    enabled: false
    # Even when that is off, a run with the option mfu_floor is held to it.
    ownFloors: true
    severity: warning
    threshold: 0.2
    for: 15m
  stalled:
    enabled: true
    severity: critical
    # How long a run that is seen to hang may go without a step.
    after: 3m
    # How long any other run may, in each state, after rules.shortWindow.
    limits:
      starting: 45m
      training: 10m
      eval: 1h
      generate: 30m
      reference: 30m
      checkpoint: 45m
      # In any state, while a rank shows signs of life.
      working: 4h
  restartLoop:
    enabled: true
    severity: critical
    # So many restarts in a row are a loop, until a launch has trained for `recoveredAfter`.
    restarts: 3
    recoveredAfter: 30m
  lossNotFinite:
    enabled: true
    severity: critical
    for: 3m
  straggler:
    enabled: true
    severity: warning
    # How much more of their time the other ranks spend waiting.
    threshold: 0.15
    for: 10m
  dataStarved:
    enabled: true
    severity: warning
    # The share of a rank's time spent waiting for batches.
    threshold: 0.2
    for: 10m
  gpuThrottled:
    enabled: true
    severity: warning
    # The share of the time throttled. A busy, healthy GPU sits at its power cap, so that reason is left out.
    threshold: 0.5
    reasons: [thermal, hardware, power_brake]
    for: 7m
  rankLost:
    enabled: true
    severity: critical
    # The time that a restart may take.
    for: 8m
    # The alerts on a run that has gone resolve this long after the run was last seen.
    forgetAfter: 1h
  # A run that was cancelled or pre-empted.
  runVanished:
    enabled: true
    severity: warning
    for: 8m
  mfuUnavailable:
    enabled: true
    # kube-prometheus-stack holds back alerts of severity info.
    severity: warning
    for: 10m
  mfuImplausible:
    enabled: true
    severity: warning
    for: 7m

dashboards:
  enabled: true
  # Empty is the release's namespace.
  namespace: ""
  labels:
    grafana_dashboard: "1"
  annotations: {}
