# Prometheus on 127.0.0.1:9090, Alertmanager on 127.0.0.1:9093 and Grafana on 127.0.0.1:3000, for a job on this Linux host:
#   docker compose -f contrib/compose.yaml up
# They share the host's network, since outside Kubernetes the agent listens only on 127.0.0.1.
services:
  prometheus:
    image: prom/prometheus:v2.53.4
    network_mode: host
    command:
      - --config.file=/etc/prometheus/prometheus.yml
      - --storage.tsdb.path=/prometheus
      - --web.listen-address=127.0.0.1:9090
    volumes:
      - ./prometheus:/etc/prometheus:ro
  alertmanager:
    image: prom/alertmanager:v0.28.1
    network_mode: host
    command:
      - --config.file=/etc/alertmanager/alertmanager.yml
      - --storage.path=/alertmanager
      - --web.listen-address=127.0.0.1:9093
      - --cluster.listen-address= # or it would listen for peers on every interface
    volumes:
      - ./alertmanager:/etc/alertmanager:ro
  grafana:
    image: grafana/grafana:11.6.0
    network_mode: host
    environment:
      GF_SERVER_HTTP_ADDR: 127.0.0.1
      GF_AUTH_ANONYMOUS_ENABLED: "true"
    volumes:
      - ./grafana/provisioning:/etc/grafana/provisioning:ro
      - ./grafana/dashboards:/etc/grafana/dashboards:ro
