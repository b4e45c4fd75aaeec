# Values for kube-prometheus-stack. Made from alertmanager.yml by `make generate`.
alertmanager:
  config:
    receivers:
    - {name: 'null'}
    - {name: training-pager}
    - {name: training-chat}
    route:
      receiver: 'null'
      routes:
      - matchers: [alertname =~ "Training.+", run != ""]
        receiver: training-chat
        group_by: [cluster, namespace, run, slurm_job, scope]
        group_wait: 1m
        group_interval: 10m
        repeat_interval: 12h
        routes:
        - matchers: [severity = "critical"]
          receiver: training-pager
          group_wait: 10s
          group_interval: 1m
        - matchers: [alertname =~ "Training(RestartLoop|Stalled|LossNotFinite|RankLost|RunVanished)"]
          group_wait: 10s
          group_interval: 1m
      - matchers: [alertname =~ "Watchdog|InfoInhibitor"]
        receiver: 'null'
    inhibit_rules:
    - source_matchers: [alertname =~ "Training(RestartLoop|Stalled|LossNotFinite|RankLost|RunVanished)", run != "", severity
          = "critical"]
      target_matchers: [alertname =~ "Training.+", severity != "critical"]
      equal: [cluster, namespace, run, slurm_job, scope]
    - source_matchers: [alertname =~ "Training(RestartLoop|Stalled|LossNotFinite)", run != ""]
      target_matchers: [alertname =~ "Training(RankLost|RunVanished)"]
      equal: [cluster, namespace, run, slurm_job, scope, severity]
    - source_matchers: [alertname =~ "Training(RestartLoop|Stalled|LossNotFinite|RankLost|RunVanished)", run != ""]
      target_matchers: [alertname =~ "Training(MFU.+|Straggler|DataStarved|GPUThrottled)", severity != "critical"]
      equal: [cluster, namespace, run, slurm_job, scope]
    - source_matchers: [alertname = "TrainingMFUDrop", run != ""]
      target_matchers: [alertname =~ "Training(Straggler|DataStarved|GPUThrottled)"]
      equal: [cluster, namespace, run, slurm_job, scope, severity]
    - source_matchers: [alertname =~ "Training(DataStarved|GPUThrottled)", run != ""]
      target_matchers: [alertname = "TrainingStraggler"]
      equal: [cluster, namespace, run, slurm_job, scope, severity, rank]
    - source_matchers: [alertname =~ "Training(MFUDrop|Straggler|DataStarved|GPUThrottled)", run != ""]
      target_matchers: [alertname = "TrainingMFULow"]
      equal: [cluster, namespace, run, slurm_job, scope, severity]
    - source_matchers: [severity = "critical"]
      target_matchers: [severity =~ "warning|info", alertname !~ "Training.+"]
      equal: [namespace, alertname]
    - source_matchers: [severity = "warning"]
      target_matchers: [severity =~ "info", alertname !~ "Training.+"]
      equal: [namespace, alertname]
    - source_matchers: [alertname = "InfoInhibitor"]
      target_matchers: [severity =~ "info", alertname !~ "Training.+"]
      equal: [namespace]
