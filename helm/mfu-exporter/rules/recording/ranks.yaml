# ---- What sets one rank apart from the others ----

# A rank's shares of its wall time: in three phases if it had any, and `waiting` for other ranks. `steps` is its steps a second.
# One rule holds them all, so that the next three are made of readings from the same moment. It uses delta(), since
# rate() reads a counter that was 0 a little low, and a first long checkpoint is nearly all of its window.
- record: rank:training_time:ratio
  expr: |-
    max without (${scraper}) (
      (
        delta(training_phase_seconds_total{phase=~"data|eval|checkpoint", ${selector}}[${rules.window}]) > 0
        or label_replace(delta(training_sync_wait_seconds_total{${selector}}[${rules.window}]), "phase", "waiting", "", "")
        or label_replace(delta(training_steps_total{${selector}}[${rules.window}]), "phase", "steps", "", "")
      )
      / ignoring (phase) group_left () (delta(training_step_duration_seconds_sum{${selector}}[${rules.window}]) > 0)
    )

# The seconds that a step takes without evaluation and checkpoints, on the rank where that is least. Where one rank
# saves alone, the others wait for it, and would count that time as training.
- record: run:training_step:seconds
  expr: |-
    min by (${run}) (
      (1 - sum without (phase) (rank:training_time:ratio{phase=~"eval|checkpoint", ${scope}}))
      / ignoring (phase) (rank:training_time:ratio{phase="steps", ${scope}} > 0) > 0
    )
    or 1 / max by (${run}) (rank:training_time:ratio{phase="steps", ${scope}} > 0)

# The share of its training time that a rank waits for batches. Where the window holds no such wait, as between two
# long steps, the agent's own gauge stands in, which holds the share of the last step.
- record: rank:training_data_wait:ratio
  expr: |-
    max without (phase, ${scraper}) (
      rank:training_time:ratio{phase="data", ${scope}}
        / ignoring (phase) (1 - sum without (phase) (rank:training_time:ratio{phase=~"eval|checkpoint", ${scope}}) > 0)
      or on (${rank}) rank:training_time:ratio{phase="data", ${scope}}
      or on (${rank}) (training_data_wait_ratio{${selector}} and on (${run}) run:training_work:rate{of="steps", ${scope}} > 0)
    )

# The share of its time that a rank waits for others. One that evaluates or saves for them is not slow, so that time
# counts as waiting. The agent's gauge stands in where steps are long, and where waits are timed in only some steps
# and have no counter. A run whose waits are unknown is left out. So are the stages of a pipeline, which wait unequally.
- record: rank:training_slack:ratio
  expr: |-
    sum without (phase, scope) (
      rank:training_time:ratio{phase="waiting", ${scope}}
      or on (${rank}) max without (part, ${scraper}) (training_wait_ratio{part="communication", ${selector}})
      or rank:training_time:ratio{phase=~"eval|checkpoint", ${scope}} and on (${run}) (
        rank:training_time:ratio{phase="waiting", rank="0", ${scope}} or training_wait_ratio{rank="0", ${selector}}
      )
    )
    and on (${run}) run:training_work:rate{of="steps", ${scope}} > 0
    unless on (${rank}) training_wait_ratio{part="bubble", ${selector}}

# How much more the others wait than this rank. It is held against the half of the ranks that wait most, so that a
# slow node of two stands out as one slow rank does.
- record: rank:training_lag:ratio
  expr: |-
    avg by (${run}) (
      rank:training_slack:ratio{${scope}} >= on (${run}) group_left () quantile by (${run}) (0.5, rank:training_slack:ratio{${scope}})
    )
    - on (${run}) group_right () rank:training_slack:ratio{${scope}}

# The slowest rank of each run.
- record: rank:training_lag:highest
  expr: |-
    max by (${rank}) (topk by (${run}) (1, rank:training_lag:ratio{${scope}}))

# The share of the time that a GPU is throttled, if it ever is.
- record: rank:training_gpu_throttled:ratio
  expr: |-
    max without (${scraper}) (
      avg_over_time(training_gpu_throttled{reason=~"${throttleReasons}", ${selector}}[${rules.window}]) > 0
    )
