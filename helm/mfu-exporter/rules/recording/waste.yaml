# ---- GPUs that are held, and GPUs' worth of useful work ----

# The GPUs that running ranks hold, whether they train, start or hang. A rank that has not found its device yet is
# taken to hold one. An idle run with no device is one that encloses another in the same process.
- record: pod:training_gpus:held
  expr: |-
    sum by (${run}, pod, team) (
      max by (${rank}, pod, team) (training_devices{${selector}})
      or on (${rank}) group by (${rank}, pod, team) (rank:training_state:live{state!="idle", ${scope}})
    )

# The peak FLOP/s of one of a run's devices.
- record: run:training_device_peak:flops
  expr: |-
    avg by (${run}) (training_peak_flops_per_second{${selector}}) / avg by (${run}) (training_devices{${selector}}) > 0

# The GPUs that would do the run's useful work if they ran at their peak. It goes on for ${rules.window} after a run
# ends, as it came in late at the start, so that its sum over time is whole.
- record: run:training_gpus:useful
  expr: |-
    sum by (${run}, team) (max by (${rank}, team) (increase(training_model_flops_total{${selector}}[${rules.window}])))
    / ${rules.window in seconds}
    / on (${run}) group_left () last_over_time(run:training_device_peak:flops{${scope}}[${rules.window}])

# The GPUs that Kubernetes has given to pods beyond those, such as to pods with no agent. It needs kube-state-metrics.
- record: pod:training_gpus:unwatched
  expr: |-
    (
      sum by (cluster, namespace, pod) (
        max by (cluster, namespace, pod, container, resource) (
          kube_pod_container_resource_requests{resource=~"${gpuResources}", node!="", ${selector}}
        )
        or -sum by (cluster, namespace, pod) (pod:training_gpus:held{${scope}})
      ) > 0
      and on (cluster, namespace, pod) kube_pod_status_phase{phase=~"Pending|Running", ${selector}} == 1
    )
    * on (cluster, namespace, pod) group_left (team) topk by (cluster, namespace, pod) (1,
      group by (cluster, namespace, pod, team) (
        pod:training_gpus:held{${scope}}
        or on (cluster, namespace, pod) label_replace(kube_pod_labels{${teamLabel}!="", ${selector}}, "team", "$1", "${teamLabel}", "(.+)")
        or on (cluster, namespace, pod) kube_pod_container_resource_requests{resource=~"${gpuResources}", ${selector}}
      )
    )
