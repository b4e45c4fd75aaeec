# The name of your kube-prometheus-stack release. By default that stack reads only the PodMonitors and
# PrometheusRules whose `release` label is its own name. Empty leaves the label out.
prometheusRelease: kube-prometheus-stack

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
  # Keep it under the agent's linger_seconds (20), or a clean finish can be missed.
  interval: 15s
  # Pod labels that name a run which did not name itself. The first that a pod has wins.
  runLabels:
    - training.kubeflow.org/job-name
    - jobset.sigs.k8s.io/jobset-name
    - ray.io/cluster
    - batch.kubernetes.io/job-name
  # Added after the chart's own.
  relabelings: []
  metricRelabelings: []

rules:
  enabled: true
  labels: {}
  # PromQL matchers that limit the rules to some runs, such as namespace=~"team-.*".
  selector: ""
  interval: 30s
  # Rates are taken over `window`. Where steps are longer than that, a reading is kept for up to `longWindow`.
  window: 5m
  longWindow: 30m
  # At least two scrape intervals, and longer than `interval`.
  shortWindow: 2m
  # Labels for every alert.
  alertLabels: {}
  # Where you serve docs/runbook.md.
  runbookUrl: docs/runbook.md

# Keep each `for` longer than rules.window, so that one slow step cannot raise an alert.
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
    enabled: false
    severity: warning
    threshold: 0.2
    for: 15m
  stalled:
    enabled: true
    severity: critical
    # How long a rank may go without a step in each state, after rules.shortWindow.
    limits:
      starting: 45m
      training: 10m
      eval: 1h
      generate: 30m
      checkpoint: 45m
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
    # The alert resolves this long after the run was last seen.
    forgetAfter: 1h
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
