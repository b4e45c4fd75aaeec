# ---- GPUs that are held, and what their time is spent on ----

# The GPUs that Kubernetes has given to pods. It needs kube-state-metrics. A slice of a GPU counts as one, as it does
# for the agent. Of a DRA claim only the names are known, so one whose name says GPU counts as one, in one of its pods.
- record: pod:training_gpus:given
  expr: |-
    sum by (cluster, namespace, pod) (
      max by (cluster, namespace, pod, container, resource) (
        kube_pod_container_resource_requests{resource=~"${gpuResources}|nvidia_com_(mig|gpu)_.+", node!="", ${selector}}
      )
      or topk by (cluster, namespace, resourceclaim_name) (1, group by (cluster, namespace, pod, resourceclaim_name) (
        kube_pod_resourceclaim_info{resourceclaim_template_name=~"(?i).*gpu.*", ${selector}}
        or kube_pod_resourceclaim_info{claim_name=~"(?i).*gpu.*", ${selector}}
        or kube_pod_resourceclaim_info{resourceclaim_template_name="", resourceclaim_name=~"(?i).*gpu.*", ${selector}}
      ) and on (cluster, namespace, pod) kube_pod_status_phase{phase="Running", ${selector}} == 1)
    )
    and on (cluster, namespace, pod) kube_pod_status_phase{phase=~"Pending|Running", ${selector}} == 1

# How many of a run's ranks are known to compute on a CPU, and how many on an accelerator.
- record: run:training_device:ranks
  expr: |-
    label_replace(count by (${run}) (training_info{device=~"CPU.*", ${selector}}), "of", "cpu", "", "")
    or label_replace(count by (${run}) (training_info{device!~"CPU.*|", ${selector}}), "of", "gpu", "", "")

# The GPUs that running ranks hold, whether they train, start or hang. A rank whose device is a CPU holds none.
# One that has not found its device yet is taken to hold one, unless its pod was given none.
# An idle run with no device is one that encloses another in the same process.
- record: pod:training_gpus:held
  expr: |-
    sum by (${run}, node, pod, team) (
      0 * group by (${rank}, node, pod, team) (training_info{device=~"CPU.*", ${selector}} and on (${rank}) training_devices{${selector}})
      or on (${rank}) max by (${rank}, node, pod, team) (training_devices{${selector}})
      or on (${rank}) 0 * group by (${rank}, node, pod, team) (
        rank:training_state:live{state!="idle", ${scope}}
        and on (cluster, namespace, pod) kube_pod_status_phase{phase="Running", ${selector}}
        unless on (cluster, namespace, pod) (pod:training_gpus:given{${scope}} or kube_pod_resourceclaim_info{${selector}})
      )
      or on (${rank}) group by (${rank}, node, pod, team) (rank:training_state:live{state!="idle", ${scope}})
    )

# The peak FLOP/s of one of a run's devices. It is 0 while the agent says that the MFU is impossible.
- record: run:training_device_peak:flops
  expr: |-
    0 * group by (${run}) (training_mfu_implausible{${selector}} == 1)
    or avg by (${run}) (training_peak_flops_per_second{${selector}}) / avg by (${run}) (training_devices{${selector}}) > 0
    unless on (${run}) (run:training_device:ranks{of="cpu", ${scope}} unless on (${run}) run:training_device:ranks{of="gpu", ${scope}})

# The GPUs that would do the run's useful work if they ran at their peak. It goes on for ${rules.window} after a run
# ends, as it came in late at the start, so that its sum over time is whole.
- record: run:training_gpus:useful
  expr: |-
    sum by (${run}, team) (max by (${rank}, team) (increase(training_model_flops_total{${selector}}[${rules.window}])))
    / ${rules.window in seconds}
    / on (${run}) group_left () last_over_time(run:training_device_peak:flops{${scope}}[${rules.window}])
    and on (${run}) min_over_time(run:training_device_peak:flops{${scope}}[${rules.window}]) > 0

# The GPUs that a run holds, by what their time is spent on. The first line that holds wins. The ledger's rows of forward
# and backward are the one part `model`, which holds the useful work, and is left out where that work is unknown.
- record: run:training_gpus:spent
  expr: |-
    (
      label_replace(group by (${run}) (run:training_state:ranks{state="starting", ${scope}}), "part", "startup", "", "")
      or on (${run}) label_replace(
        group by (${run}) (run:training_state:ranks{state="idle", ${scope}})
        unless on (${run}) run:training_state:ranks{state!~"idle|finished|failed", ${scope}},
        "part", "between", "", ""
      )
      or on (${run}) label_replace(group by (${run}) (run:training_not_stepping:info{${scope}}), "part", "overdue", "", "")
      or on (${run}) sum by (${run}, part) (
        label_replace(
          sum by (${run}) (run:training_ledger:ratio{part=~"attainable|forward|backward|compute|graph|model_and_waits", ${scope}}),
          "part", "model", "", ""
        )
        and on (${run}) run:training_device_peak:flops{${scope}} > 0
        and on (${run}) run:training_window:rate{of="model_flops", ${scope}}
        or run:training_ledger:ratio{part!~"attainable|forward|backward|compute|graph|model_and_waits", ${scope}}
      )
      or on (${run}) topk by (${run}) (1, group by (${run}, part) (
        label_replace(run:training_state:ranks{state=~"eval|checkpoint", ${scope}}, "part", "$1", "state", "(.+)")
      ))
    )
    * on (${run}) group_left (team) topk by (${run}) (1, sum by (${run}, team) (pod:training_gpus:held{${scope}})) > 0

# The GPUs that pods were given beyond those that their ranks hold, such as all those of a pod with no agent.
- record: pod:training_gpus:unwatched
  expr: |-
    (
      sum by (cluster, namespace, pod) (
        pod:training_gpus:given{${scope}} or -sum by (${run}, pod) (pod:training_gpus:held{${scope}})
      ) > 0
    )
    * on (cluster, namespace, pod) group_left (team) topk by (cluster, namespace, pod) (1,
      group by (cluster, namespace, pod, team) (
        pod:training_gpus:held{${scope}}
        or on (cluster, namespace, pod) label_replace(kube_pod_labels{${teamLabel}!="", ${selector}}, "team", "$1", "${teamLabel}", "(.+)")
        or on (cluster, namespace, pod) pod:training_gpus:given{${scope}}
      )
    )
