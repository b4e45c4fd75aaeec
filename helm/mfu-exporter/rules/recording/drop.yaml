# ---- A run's own baseline, and why its MFU fell below that ----

# A 1 whose label `since` is the time at which a run of this name last finished, or 0. A restart keeps it, and with it
# the baseline. A new job that takes the name of a finished one gets a new `since`, and starts afresh.
- record: run:training_job:since
  expr: |-
    count_values by (${run}) ("since",
      max_over_time(run:training_finished:timestamp{${scope}}[1d]) or on (${run}) 0 * run:training_labels:info{${scope}}
    )
    and on (${run}) run:training_labels:info{${scope}}

# The readings that the baseline is made of. Those of the warm-up stay out. So do those of a drop, or the baseline
# would sink to meet them. This rule and the next are the only ones that feed each other.
- record: run:training_mfu_healthy:ratio
  expr: |-
    (
      run:training_mfu_between_pauses:ratio{${scope}}
      and on (${run}) run:training_mfu:ratio{${scope}} offset ${rules.window}
      unless on (${run}) last_over_time(run:training_finished:timestamp{${scope}}[${rules.window}])
      unless run:training_mfu_between_pauses:ratio{${scope}} < (1 - ${alerts.mfuDrop.threshold}) * run:training_mfu_baseline:ratio{${scope}}
      unless on (${run}) ALERTS{alertname="TrainingMFUDrop", alertstate="firing", ${scope}}
    ) * on (${run}) group_left (since) run:training_job:since{${scope}}

# Their median, once there are five.
- record: run:training_mfu_baseline:ratio
  expr: |-
    max by (${run}) (
      quantile_over_time(0.5, run:training_mfu_healthy:ratio{${scope}}[${alerts.mfuDrop.baselineWindow}])
      and count_over_time(run:training_mfu_healthy:ratio{${scope}}[${alerts.mfuDrop.baselineWindow}]) >= 5
      and on (${run}, since) run:training_job:since{${scope}}
    )

# How large each possible cause of a drop is now, evaluation and checkpoints apart.
- record: run:training_cause:ratio
  expr: |-
    sum by (${run}, cause) (label_replace(run:training_peak:ratio{part!~"useful|eval|checkpoint", ${scope}} != 0, "cause", "$1", "part", "(.+)"))
      / on (${run}) group_left () (sum by (${run}) (run:training_peak:ratio{part!~"eval|checkpoint", ${scope}}) > 0)
    or label_replace(max by (${run}) (rank:training_lag:highest{${scope}}), "cause", "straggler", "", "")
    or label_replace(
      max by (${run}) (rank:training_gpu_throttled:ratio{${scope}}) or on (${run}) 0 * run:training_mfu:ratio{${scope}},
      "cause", "throttling", "", ""
    )

# The same, only while the run is healthy.
- record: run:training_cause_healthy:ratio
  expr: |-
    run:training_cause:ratio{${scope}}
    * on (${run}) group_left (since) topk by (${run}) (1, group by (${run}, since) (run:training_mfu_healthy:ratio{${scope}}))

# For the runs whose MFU is down, how much each cause has grown. One that is new has grown by all of its size.
- record: run:training_cause:growth
  expr: |-
    (
      run:training_cause:ratio{${scope}} - on (${run}, cause) max by (${run}, cause) (
        quantile_over_time(0.5, run:training_cause_healthy:ratio{${scope}}[${alerts.mfuDrop.baselineWindow}])
        and on (${run}, since) run:training_job:since{${scope}}
      )
      or on (${run}, cause) run:training_cause:ratio{${scope}}
    )
    and on (${run}) run:training_mfu_between_pauses:ratio{${scope}} < (1 - ${alerts.mfuDrop.threshold} / 2) * run:training_mfu_baseline:ratio{${scope}}

# The likeliest cause, with the time as its value, so that the latest can be looked up during a pause.
# A throttled GPU also makes a straggler, and either swells `rest`, so the first of these three lines that holds wins.
# A tenth of the time costs a tenth of the MFU, but wasted FLOPs come wholly out of it, so those are scaled to match.
- record: run:training_drop_cause:timestamp
  expr: |-
    time() * group by (${rank}, cause) (
      topk by (${run}) (1, rank:training_gpu_throttled:ratio{${scope}})
        * on (${run}) group_left (cause) (run:training_cause:growth{cause="throttling", ${scope}} > ${alerts.gpuThrottled.threshold})
      or on (${run}) rank:training_lag:highest{${scope}}
        * on (${run}) group_left (cause) (run:training_cause:growth{cause="straggler", ${scope}} > ${alerts.straggler.threshold} / 2)
      or on (${run}) topk by (${run}) (1,
        run:training_cause:growth{cause=~"padding|recomputation", ${scope}}
          / on (${run}) group_left () (run:training_mfu_baseline:ratio{${scope}} > 0) > 0
        or run:training_cause:growth{cause!~"throttling|straggler", ${scope}} > 0
      )
    )
