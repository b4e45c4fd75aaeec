# ---- A run's MFU, and where its peak went ----

# All that a run did in the last ${rules.window}, summed over its ranks.
# One rule holds it all, so that every ratio below is made of readings from the same moment.
- record: run:training_window:rate
  expr: |-
    label_replace(sum by (${run}) (rate(training_model_flops_total{${selector}}[${rules.window}])), "of", "model_flops", "", "")
    or label_replace(sum by (${run}) (rate(training_promised_flops_total{${selector}}[${rules.window}])), "of", "promised_flops", "", "")
    or label_replace(sum by (${run}) (rate(training_padding_flops_total{${selector}}[${rules.window}])), "of", "padding", "", "")
    or label_replace(sum by (${run}) (rate(training_recomputed_flops_total{${selector}}[${rules.window}])), "of", "recomputation", "", "")
    or label_replace(sum by (${run}) (rate(training_tokens_total{${selector}}[${rules.window}])), "of", "tokens", "", "")
    or label_replace(sum by (${run}) (rate(training_steps_total{${selector}}[${rules.window}])), "of", "steps", "", "")
    or label_replace(sum by (${run}, phase) (rate(training_phase_seconds_total{${selector}}[${rules.window}])), "of", "seconds", "", "")
    or label_replace(avg by (${run}, part) (training_wait_ratio{${selector}}), "of", "wait", "", "")

# The mean step time of the runs whose steps are so long that a window may hold none, while they are training.
- record: run:training_long_step:seconds
  expr: |-
    avg_over_time(run:training_step:seconds{${scope}}[${rules.longWindow}]) > ${rules.window in seconds} / 2
    and on (${run}) run:training_state:ranks{state=~"training|generate|reference", ${scope}}
    unless on (${run}) run:training_state:ranks{state=~"starting|eval|checkpoint", ${scope}}

# The figures of those runs, while their window holds a step.
- record: run:training_long_window:rate
  expr: |-
    run:training_window:rate{${scope}}
    and on (${run}) (run:training_window:rate{of="steps", ${scope}} > 0 and on (${run}) run:training_long_step:seconds{${scope}})

# The window's figures. Where steps are long, they are kept until the next step.
- record: run:training_work:rate
  expr: |-
    last_over_time(run:training_long_window:rate{${scope}}[${rules.longWindow}]) and on (${run}) run:training_long_step:seconds{${scope}}
    or run:training_window:rate{${scope}}

# When a run last ended a step, by Prometheus's clock where rank 0 gives its own. While it evaluates or saves, no
# step is due, so that is now.
- record: run:training_progress:timestamp
  expr: |-
    time() * group by (${run}) (training_state{state=~"eval|checkpoint", ${selector}} == 1)
    or max by (${run}) (
      training_last_step_timestamp_seconds{rank="0", ${selector}}
      + (timestamp(training_alive_timestamp_seconds{rank="0", ${selector}}) - training_alive_timestamp_seconds{rank="0", ${selector}})
    )
    or max by (${run}) (training_last_step_timestamp_seconds{${selector}})

# The time since then. It goes on after a run has ended, as its rates do.
- record: run:training_no_progress:seconds
  expr: |-
    time() - max_over_time(run:training_progress:timestamp{${scope}}[${rules.longWindow}])

# How long that lasted, noted when a step ends it. A gap in which the run was away says nothing of its pace.
- record: run:training_gap:seconds
  expr: |-
    ${rules.interval in seconds} - (idelta(run:training_no_progress:seconds{${scope}}[${rules.shortWindow}]) < 0)
    and count_over_time(run:training_progress:timestamp{${scope}}[${rules.shortWindow}])
      >= count_over_time(run:training_no_progress:seconds{${scope}}[${rules.shortWindow}])

# The runs whose next step is overdue, by their own longest recent gap, or that are known to hang. The counters advance
# only when a step ends, so a ratio of their rates would stay at its healthy value until the window held no step.
# Under vmalert the recorded progress can be two evaluations old, so a step that the counter shows overrules it.
- record: run:training_not_stepping:info
  expr: |-
    group by (${run}) (
      time() - max_over_time(run:training_progress:timestamp{${scope}}[${rules.longWindow}]) > ${together} + (
        1.5 * max_over_time(run:training_gap:seconds{${scope}}[${rules.longWindow}]) or 0 * run:training_no_progress:seconds{${scope}}
      )
      unless on (${run}) changes(training_steps_total{rank="0", ${selector}}[${halfWindow}]) > 0
      or training_verdict{kind="hang", ${selector}}
      or run:training_incident:timestamp{verdict="stalled", ${scope}}
    )

# Summed model FLOPs over summed promised FLOPs.
- record: run:training_mfu:ratio
  expr: |-
    run:training_work:rate{of="model_flops", ${scope}} / on (${run}) (run:training_work:rate{of="promised_flops", ${scope}} > 0)
    unless on (${run}) run:training_not_stepping:info{${scope}}

# The MFU without evaluation and checkpoints. If the window holds one, it is scaled by how much longer that made a step.
- record: run:training_mfu_between_pauses:ratio
  expr: |-
    run:training_work:rate{of="model_flops", ${scope}} / on (${run}) (run:training_work:rate{of="promised_flops", ${scope}} > 0)
    * on (${run}) (
      sum by (${run}) (run:training_work:rate{of="seconds", ${scope}})
        / on (${run}) (run:training_work:rate{of="steps", ${scope}} > 0)
        / on (${run}) last_over_time(run:training_step:seconds{${scope}}[${rules.longWindow}])
        and on (${run}) run:training_work:rate{phase=~"eval|checkpoint", ${scope}} > 0
      or group by (${run}) (run:training_work:rate{of="promised_flops", ${scope}})
    )
    unless on (${run}) run:training_not_stepping:info{${scope}}

# The share of time in forward, backward and optimizer, and in CUDA graphs that hold them.
- record: run:training_goodput:ratio
  expr: |-
    sum by (${run}) (run:training_work:rate{phase=~"forward|backward|optimizer|graph", ${scope}})
    / (sum by (${run}) (run:training_work:rate{of="seconds", ${scope}}) > 0)
    unless on (${run}) run:training_not_stepping:info{${scope}}

# The parts of the peak that have a name: three shares of the promised FLOPs, and then shares of the time.
- record: run:training_peak_named:ratio
  expr: |-
    sum by (${run}, part) (
      (
        label_replace(run:training_work:rate{of="model_flops", ${scope}}, "part", "useful", "", "")
        or label_replace(run:training_work:rate{of=~"padding|recomputation", ${scope}}, "part", "$1", "of", "(.+)")
      ) / on (${run}) group_left () run:training_work:rate{of="promised_flops", ${scope}}
      or label_replace(run:training_work:rate{of="seconds", phase!~"forward|backward|graph|other", ${scope}}, "part", "$1", "phase", "(.+)")
        / on (${run}) group_left () (sum by (${run}) (run:training_work:rate{of="seconds", ${scope}}) > 0)
      or run:training_work:rate{of="wait", ${scope}}
    )
    and on (${run}) run:training_work:rate{of="promised_flops", ${scope}} > 0
    unless on (${run}) run:training_not_stepping:info{${scope}}

# Those and the rest, which sum to 1.
- record: run:training_peak:ratio
  expr: |-
    run:training_peak_named:ratio{${scope}}
    or label_replace(1 - sum by (${run}) (run:training_peak_named:ratio{${scope}}), "part", "rest", "", "")
