# One notification for each incident of a training run. Add your own integrations to the two receivers.
# To merge it into a configuration that you have, take the route under `routes`, the receivers and the inhibit_rules.
receivers:
  - name: "null"
  - name: training-pager # such as pagerduty_configs
  - name: training-chat # such as slack_configs

route:
  receiver: "null"
  routes:
    - matchers:
        - alertname =~ "Training.+"
        - run != ""
      receiver: training-chat
      # The labels that tell one run from another. Only `run` is always there.
      group_by: &run [cluster, namespace, run, slurm_job, scope]
      # Slow ranks cross a threshold one by one, so later ones are gathered for a while.
      group_wait: 1m
      group_interval: 10m
      repeat_interval: 12h
      routes:
        # The rules have done the waiting. These have groups of their own, so that none queues behind a slowdown.
        - matchers: [severity = "critical"]
          receiver: training-pager
          group_wait: 10s
          group_interval: 1m
        - matchers:
            - &incident alertname =~ "Training(RestartLoop|Stalled|LossNotFinite|RankLost|RunVanished)"
          group_wait: 10s
          group_interval: 1m

# To `equal`, two absent labels are the same. So each source must have a `run`, or it would match alerts of no run.
# A warning never holds back a page.
inhibit_rules:
  # A page covers the run's warnings.
  - source_matchers: [*incident, run != "", severity = "critical"]
    target_matchers: [alertname =~ "Training.+", severity != "critical"]
    equal: *run

  # An incident covers the ending that follows from it.
  - source_matchers: [alertname =~ "Training(RestartLoop|Stalled|LossNotFinite)", run != ""]
    target_matchers: [alertname =~ "Training(RankLost|RunVanished)"]
    equal: &run_and_severity [cluster, namespace, run, slurm_job, scope, severity]

  # The speed of a run that is broken is no news.
  - source_matchers: [*incident, run != ""]
    target_matchers:
      - alertname =~ "Training(MFU.+|Straggler|DataStarved|GPUThrottled)"
      - severity != "critical"
    equal: *run

  # A drop fires first, and its description names the cause and the rank.
  - source_matchers: [alertname = "TrainingMFUDrop", run != ""]
    target_matchers: [alertname =~ "Training(Straggler|DataStarved|GPUThrottled)"]
    equal: *run_and_severity

  # In a run that was never faster, the cause covers its effects.
  - source_matchers: [alertname =~ "Training(DataStarved|GPUThrottled)", run != ""]
    target_matchers: [alertname = "TrainingStraggler"]
    equal: [cluster, namespace, run, slurm_job, scope, severity, rank]
  - source_matchers: [alertname =~ "Training(MFUDrop|Straggler|DataStarved|GPUThrottled)", run != ""]
    target_matchers: [alertname = "TrainingMFULow"]
    equal: *run_and_severity
