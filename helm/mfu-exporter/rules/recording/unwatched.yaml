# ---- GPU pods that have no agent ----

# A 1 for each, with the first of these reasons that holds. The PodMonitor gives a target's `up` the label
# `training_injected_by`. Pods that are no target are known only through kube-state-metrics.
- record: pod:training_unwatched:info
  expr: |-
    group by (cluster, namespace, pod, reason) (
      label_replace(
        kube_pod_init_container_status_waiting_reason{container="mfu-exporter", reason=~".*Image.*", ${selector}} == 1,
        "reason", "payload_not_pulled", "", ""
      )
      or on (cluster, namespace, pod) label_replace(
        up{training_injected_by!="", ${selector}} == 0 and scrape_samples_scraped{training_injected_by!="", ${selector}} > 0,
        "reason", "scrape_rejected", "", ""
      )
      or on (cluster, namespace, pod) label_replace(
        up{training_injected_by="user-base", ${selector}} == 0, "reason", "no_answer_without_command", "", ""
      )
      or on (cluster, namespace, pod) label_replace(
        up{training_injected_by!="", ${selector}} == 0, "reason", "no_answer", "", ""
      )
      or on (cluster, namespace, pod) (
        label_replace(kube_pod_labels{label_mfu_exporter="disabled", ${selector}}, "reason", "opted_out", "", "")
        or on (cluster, namespace, pod) label_replace(
          kube_pod_status_phase{phase="Running", ${selector}} == 1, "reason", "not_scraped", "", ""
        )
      )
      and on (cluster, namespace, pod) kube_pod_status_phase{phase="Running", ${selector}} == 1
      and on (cluster, namespace, pod) pod:training_gpus:given{${scope}} > 0
      unless on (cluster, namespace, pod) up{training_injected_by!="", ${selector}}
    )
    unless on (cluster, namespace, pod) training_state{${selector}}
