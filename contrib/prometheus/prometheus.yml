global:
  scrape_interval: 15s
rule_files:
  - rules.yaml
alerting:
  alertmanagers:
    - static_configs:
        - targets: ["127.0.0.1:9093"]
scrape_configs:
  - job_name: training
    static_configs:
      - targets: ["127.0.0.1:21400"]  # one for each node
