# ---- Whether a run hangs, and on which rank ----
# An agent that exports training_quiet_seconds judges that itself. For an older one it is worked out here.

# The running ranks that have made no step lately.
- record: rank:training_stalled:state
  expr: |-
    time() * max without (${scraper}) (
      training_state{state!~"idle|finished|failed", ${selector}} == 1
      unless on (${rank}) training_state{state=~"finished|failed", ${selector}} == 1
      unless ignoring (state) changes(training_steps_total{${selector}}[${rules.shortWindow}]) > 0
      unless ignoring (state) changes(training_last_step_timestamp_seconds{${selector}}[${rules.shortWindow}]) > 0
    )

# How long ago a run's next step was due, if it may take twice as long as the mean, evaluation and checkpoints apart.
- record: run:training_step_late:seconds
  expr: |-
    time() - min by (${run}) (training_last_step_timestamp_seconds{${selector}})
    - 2 * sum by (${run}) (
      max by (${run}) (training_step_duration_seconds_sum{${selector}})
      or -max by (${run}, phase) (training_phase_seconds_total{phase=~"eval|checkpoint", ${selector}})
    ) / min by (${run}) (training_steps_total{${selector}} > 0)

# The ranks whose agent finds them stuck in their own work, if only in one scrape between two evaluations.
- record: rank:training_stuck:timestamp
  expr: |-
    time() * group by (${rank}) (
      training_finding_ratio{cause="hang", ${selector}}
      or last_over_time(training_finding_ratio{cause="hang", ${selector}}[${rules.interval}])
      or training_hotspot_ratio{${selector}} == 1
    )

# The ranks that only wait for others, or have just failed of that. On a GPU the host does not block in a collective. There a
# rank waits if it has entered more collectives than another, or if it has stalled, and is neither behind nor stuck.
- record: rank:training_waiting:timestamp
  expr: |-
    time() * group by (${rank}) (
      training_sync_waiting{${selector}} == 1 and on (${rank}) (
        training_collectives{${selector}}
        or min_over_time(training_sync_waiting{${selector}}[${halfWindow}]) == 1
          unless changes(training_steps_total{${selector}}[${halfWindow}]) > 0
      )
      or max_over_time(training_victim{${selector}}[${rules.shortWindow}])
      or training_collectives{${selector}}
        > on (${run}, group) group_left () min by (${run}, group) (training_collectives{${selector}})
      or training_collectives{${selector}} unless on (${rank}) (
        training_collectives{${selector}}
          < on (${run}, group) group_left () max by (${run}, group) (training_collectives{${selector}})
        or training_finding_ratio{cause="hang", ${selector}}
        or training_hotspot_ratio{${selector}} == 1
      )
    )

# The runs of which a rank makes no steps because it has other work. Of an older agent only the CPU time tells, and a
# whole core can be a wait that spins. What a rank does after its peers have finished is such work too.
- record: run:training_working:timestamp
  expr: |-
    time() * group by (${run}) (
      (
        training_quiet_seconds{${selector}} < ${together}
        or training_planned_steps_left{${selector}} == 0 unless on (${rank}) training_state{state!="training", ${selector}} == 1
        or rate(training_process_cpu_seconds_total{process="main", ${selector}}[${rules.shortWindow}]) > 0.1
          < on (${rank}) group_left () (
            0.9 * group by (${rank}) (training_finding_ratio{cause="hang", ${selector}})
            or Inf * group by (${rank}) (
              training_state{state=~"eval|generate|reference|checkpoint", ${selector}} unless on (${rank}) training_collectives{${selector}}
            )
          )
          unless on (${rank}) (training_quiet_seconds{${selector}} or training_sync_waiting{${selector}} == 1)
      )
      unless ignoring (process) changes(training_steps_total{${selector}}[${halfWindow}]) > 0
      or rank:training_stuck:timestamp{${scope}} and on (${run}) (
        max_over_time(run:training_finished:timestamp{${scope}}[${memory}])
          > on (${run}) max by (${run}) (training_last_step_timestamp_seconds{${selector}})
      )
    )

# The state whose limit applies to a run that makes no steps. Ranks in training must wait for those in any other.
- record: run:training_still:state
  expr: |-
    group by (${run}, state) (
      label_replace(run:training_working:timestamp{${scope}}, "state", "working", "", "") and on (${run}) rank:training_stalled:state{${scope}}
      or on (${run}) rank:training_stalled:state{state!="training", ${scope}}
      or on (${run}) label_replace(
        rank:training_stalled:state{state="training", ${scope}} and on (${rank}) training_steps_total{${selector}} == 0, "state", "starting", "", ""
      )
      or on (${run}) rank:training_stalled:state{${scope}}
    )

# Since when it has.
- record: run:training_still:since
  expr: |-
    run:training_still:since{${scope}} and on (${run}, state) run:training_still:state{${scope}}
    or on (${run}, state) time() * run:training_still:state{${scope}}

# The runs that hang, on any of three grounds: the agent's verdict, unless some ranks have yet to start; ranks that wait
# or are stuck when a step is overdue; or the limit of a state. Evidence must be ${halfWindow} old, so that every rank's is in.
# What was recorded can outlast a rank by an evaluation, and the evidence for a culprit does not. So the rank must still be scraped.
- record: run:training_hung:state
  expr: |-
    topk by (${run}) (1, group by (${run}, state) (
      (
        rank:training_state:live{state!~"idle|starting", ${scope}}
        or rank:training_state:live{state="starting", ${scope}} and on (${run}) run:training_whole:timestamp{${scope}}
      )
      and on (${rank}) training_verdict{kind="hang", ${selector}}
      and on (${run}) training_verdict{kind="hang", ${selector}} offset ${halfWindow}

      or on (${run}) rank:training_state:live{state="training", ${scope}}
      and on (${rank}) (
        rank:training_waiting:timestamp{${scope}} and rank:training_waiting:timestamp{${scope}} offset ${halfWindow}
        or rank:training_stuck:timestamp{${scope}} and rank:training_stuck:timestamp{${scope}} offset ${halfWindow}
          unless on (${rank}) rate(training_process_cpu_seconds_total{process="main", ${selector}}[${rules.shortWindow}]) >= 0.9
      )
      and on (${rank}) training_state{state="training", ${selector}}
      and on (${run}) run:training_step_late:seconds{${scope}} > ${together}
      unless on (${run}) (training_quiet_seconds{${selector}} unless on (${run}) rank:training_lost:timestamp{${scope}})
      unless on (${run}) (run:training_working:timestamp{${scope}} or training_state{state!~"training|idle|finished|failed", ${selector}})

      or on (${run}) (
        time() - run:training_still:since{state="training", ${scope}} >= ${alerts.stalled.limits.training in seconds}
          unless on (${run}) run:training_step_late:seconds{${scope}} < ${together}
        or time() - run:training_still:since{state="starting", ${scope}} >= ${alerts.stalled.limits.starting in seconds}
        or time() - run:training_still:since{state="eval", ${scope}} >= ${alerts.stalled.limits.eval in seconds}
        or time() - run:training_still:since{state="generate", ${scope}} >= ${alerts.stalled.limits.generate in seconds}
        or time() - run:training_still:since{state="reference", ${scope}} >= ${alerts.stalled.limits.reference in seconds}
        or time() - run:training_still:since{state="checkpoint", ${scope}} >= ${alerts.stalled.limits.checkpoint in seconds}
        or time() - run:training_still:since{state="working", ${scope}} >= ${alerts.stalled.limits.working in seconds}
      )
    ))

# The ranks that the others may be waiting for, with their lines. The first line that finds any wins. The value is 1 where
# there is evidence against a rank, and 0 where it is only not known to wait.
- record: rank:training_hang:suspect
  expr: |-
    (rank:training_stalled:state{${scope}} or on (${rank}) rank:training_state:live{state!="idle", ${scope}}) ^ 0
    * on (${rank}) group_left (location) topk by (${rank}) (1, max by (${rank}, location) (
      label_replace(group by (${run}, culprit, location) (training_verdict{kind="hang", culprit!="", ${selector}}), "rank", "$1", "culprit", "(.+)")
      or on (${run}) (
        (
          (
            training_collectives{${selector}}
              < on (${run}, group) group_left () max by (${run}, group) (training_collectives{${selector}})
            unless on (${rank}) rank:training_waiting:timestamp{${scope}}
          ) ^ 0
          or on (${run}) (rank:training_stuck:timestamp{${scope}} unless on (${rank}) rank:training_waiting:timestamp{${scope}}) ^ 0
          or on (${run}) 0 * (rank:training_stalled:state{state!="training", ${scope}} unless on (${rank}) rank:training_waiting:timestamp{${scope}})
          or on (${run}) 0 * (
            (
              rank:training_stalled:state{${scope}}
              or on (${run}) rank:training_state:live{state!="idle", ${scope}} and on (${run}) rank:training_waiting:timestamp{${scope}}
            )
            unless on (${rank}) rank:training_waiting:timestamp{${scope}}
          )
        )
        * on (${rank}) group_left (location) (
          topk by (${rank}) (1, training_hotspot_ratio{${selector}}) ^ 0 or on (${rank}) group by (${rank}) (rank:training_state:live{${scope}})
        )
        unless on (${run}) last_over_time(training_verdict{kind="hang", ${selector}}[${rules.shortWindow}])
      )
    ))
