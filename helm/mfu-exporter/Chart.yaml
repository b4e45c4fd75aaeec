apiVersion: v2
name: mfu-exporter
description: Scraping, alerts and dashboards for training jobs that run mfu-exporter
type: application
version: 0.2.0
appVersion: 0.2.0
keywords: [mfu, pytorch, prometheus, grafana]
