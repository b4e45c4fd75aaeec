# ---- What the agents' own diagnosis adds ----

# The share of time that each cause loses, and its worst rank. A rank exports only what it can tell by itself. The two
# causes that take a comparison of ranks are added here.
- record: run:training_finding:ratio
  expr: |-
    topk by (${run}, cause) (1, max by (${rank}, cause) (training_finding_ratio{${selector}}))
    or label_replace(max by (${rank}) (rank:training_lag:highest{${scope}}) > 0.1, "cause", "slow_rank", "", "")
    or label_replace(min by (${run}) (training_wait_ratio{part="communication", ${selector}}) > 0.05, "cause", "exposed_communication", "", "")
    or on (${run}) label_replace(0 * group by (${run}) (run:training_labels:info{${scope}}), "cause", "none", "", "")

# The kinds of device time in the last profile.
- record: run:training_device_time:ratio
  expr: |-
    avg by (${run}, part) (label_replace(training_device_time_ratio{${selector}}, "part", "$1", "kind", "(.+)"))

# The time of each kind that no named part of the peak accounts for.
- record: run:training_device_time:unnamed
  expr: |-
    clamp_min(
      run:training_device_time:ratio{part=~"matmul|attention", ${scope}} * on (${run}) group_left () (
        1 - sum by (${run}) (run:training_peak:ratio{part=~"useful|padding|recomputation", ${scope}})
        / (sum by (${run}) (run:training_device_time:ratio{part=~"matmul|attention", ${scope}}) > 0)
      )
      or run:training_device_time:ratio{part="other_compute", ${scope}}
        - on (${run}) group_left () run:training_peak:ratio{part="optimizer", ${scope}}
      or run:training_device_time:ratio{part="exposed_communication", ${scope}}
        - on (${run}) group_left () sum by (${run}) (run:training_peak:ratio{part=~"communication|bubble", ${scope}})
      or run:training_device_time:ratio{part="idle", ${scope}}
        - on (${run}) group_left () run:training_peak:ratio{part="data", ${scope}}
      or 1 * run:training_device_time:ratio{${scope}},
      0
    )

# Where the peak went, with `rest` shared out in those proportions if there is a profile.
- record: run:training_peak_split:ratio
  expr: |-
    run:training_peak:ratio{part!="rest", ${scope}}
    or run:training_device_time:unnamed{${scope}} * on (${run}) group_left () (
      run:training_peak:ratio{part="rest", ${scope}} / on (${run}) (sum by (${run}) (run:training_device_time:unnamed{${scope}}) > 0)
    )
    or run:training_peak:ratio{part="rest", ${scope}} unless on (${run}) run:training_device_time:unnamed{${scope}} > 0
