# ---- How runs and ranks end ----
# The first six rules note events, with their time as the value. The others read those notes.

# A run appears, after an absence of over ${alerts.rankLost.forgetAfter}. `array_task` is its place in a Slurm array.
- record: run:training_start:timestamp
  expr: |-
    time() * label_replace(group by (${owned}, slurm_job) (training_state{${selector}}), "array_task", "$1", "slurm_job", "${arrayTask}")
    unless on (${run}) last_over_time(run:training_state:ranks{${scope}}[${alerts.rankLost.forgetAfter}] offset ${rules.shortWindow})

# All the ranks of a run are running. After a restart on fewer ranks, that is all of those.
- record: run:training_whole:timestamp
  expr: |-
    max by (${run}) (rank:training_state:live{${scope}})
    and count by (${run}) (rank:training_state:live{${scope}}) >= max by (${run}) (training_world_size{${selector}})

# A rank finishes. That may be seen by a single scrape, between two evaluations, so it is looked for in a range. One that
# goes without a word after its last planned step has finished too, unless it was saving.
- record: rank:training_finished:timestamp
  expr: |-
    time() * group by (${rank}) (
      max_over_time(training_state{state="finished", ${selector}}[${rules.shortWindow}]) == 1
      or last_over_time(training_planned_steps_left{${selector}}[${rules.shortWindow}]) == 0
        unless on (${rank}) (
          training_state{${selector}} or max_over_time(training_state{state=~"failed|checkpoint", ${selector}}[${rules.shortWindow}])
        )
    )

# The same for the run, which is cheaper to look far back for.
- record: run:training_finished:timestamp
  expr: |-
    max by (${run}) (rank:training_finished:timestamp{${scope}})

# A rank fails, and `cause` says how.
- record: rank:training_failed:timestamp
  expr: |-
    time() * group by (${rank}, cause) (
      max_over_time(training_failure{${selector}}[${rules.shortWindow}])
      or on (${rank}) label_replace(
        max_over_time(training_state{state="failed", ${selector}}[${rules.shortWindow}]) == 1, "cause", "unknown", "", ""
      )
    )

# A rank stops running, and the value is when it last was. The agent's own time is the more exact. Where there is
# none, that of the rules is looked for in a shorter range, so that it never comes after the agent's has run out.
- record: rank:training_left:timestamp
  expr: |-
    max without (state, ${scraper}) (
      (
        last_over_time(training_alive_timestamp_seconds{${selector}}[${rules.window}])
        or on (${rank}) last_over_time(rank:training_state:live{${scope}}[${rules.shortWindow}])
      )
      unless on (${rank}) (
        training_state{state!~"finished|failed", ${selector}} == 1
        unless on (${rank}) training_state{state=~"finished|failed", ${selector}} == 1
      )
    )

# The ranks that have not come back since. After a failure, those that have are kept until it can have been judged.
- record: rank:training_gone:timestamp
  expr: |-
    topk by (${rank}) (1, last_over_time(rank:training_left:timestamp{${scope}}[${memory}]))
    unless on (${rank}) (
      training_state{state!~"finished|failed", ${selector}} == 1
      unless on (${rank}) (
        last_over_time(rank:training_left:timestamp{${scope}}[${rules.shortWindow}]) > time() - ${rules.shortWindow in seconds}
        and on (${run}) rank:training_failed:timestamp{cause!~"${stops}", ${scope}}
      )
    )

# The runs that have gone, and whose name a later Slurm job or step of the same owner has taken. The tasks of an array stay apart.
- record: run:training_replaced:timestamp
  expr: |-
    label_replace(max by (${owned}, slurm_job) (rank:training_gone:timestamp{slurm_job!="", ${scope}}), "array_task", "$1", "slurm_job", "${arrayTask}")
      < on (${owned}, array_task) group_left ()
      max by (${owned}, array_task) (min_over_time(run:training_start:timestamp{${scope}}[${memory}]))
    unless on (${run}) topk by (${owned}, array_task) (1, max_over_time(run:training_start:timestamp{${scope}}[${memory}]))
    unless on (${run}) run:training_labels:info{${scope}}

# The ranks that are missed. A rank is not if it finished and has not failed since, if its run has since been whole without
# it, or if its run was replaced. Its `cause` is that of its failure, or else `vanished`.
# It is forgotten ${alerts.rankLost.forgetAfter} after the run's last rank went. The 5 s allow for a kill, which the agent dates early.
- record: rank:training_lost:timestamp
  expr: |-
    (
      rank:training_gone:timestamp{${scope}}
      unless rank:training_gone:timestamp{${scope}} <= on (${rank}) group_left () (
        max_over_time(rank:training_finished:timestamp{${scope}}[${memory}])
        unless max_over_time(rank:training_finished:timestamp{${scope}}[${memory}])
          <= on (${rank}) group_left () max by (${rank}) (max_over_time(rank:training_failed:timestamp{${scope}}[${memory}]))
      )
      unless rank:training_gone:timestamp{${scope}} + ${rules.shortWindow in seconds} + 5
        < on (${run}) group_left () max_over_time(run:training_whole:timestamp{${scope}}[${memory}])
      unless on (${run}) run:training_replaced:timestamp{${scope}}
    )
    + on (${rank}) group_left (cause) 0 * (
      topk by (${rank}) (1, max_over_time(rank:training_failed:timestamp{${scope}}[${memory}]))
        >= on (${rank}) group_left () rank:training_gone:timestamp{${scope}}
      or on (${rank}) label_replace(rank:training_gone:timestamp{${scope}}, "cause", "vanished", "", "")
    )
    and on (${run}) (
      run:training_labels:info{${scope}} or rank:training_gone:timestamp{${scope}} > time() - ${alerts.rankLost.forgetAfter in seconds}
    )

# The number of lost ranks, in the runs where something broke. That is where a rank failed of itself, where others
# are still at work, or where others went on for a while. Any other run with lost ranks was stopped from outside.
# Ranks that are told to stop, or that save, have twice ${rules.shortWindow} to follow the first.
# Before the first step, ranks that leave one by one may only have been given another name by their script.
- record: run:training_broken:ranks
  expr: |-
    count by (${run}) (rank:training_lost:timestamp{${scope}}) and on (${run}) (
      rank:training_lost:timestamp{cause!~"vanished|${stops}", ${scope}}
      or (
        run:training_state:ranks{state!~"starting|idle|finished|failed", ${scope}}
        or max by (${run}) (rank:training_gone:timestamp{${scope}})
          - min by (${run}) (rank:training_lost:timestamp{${scope}}) > ${together}
          and on (${run}) max_over_time(run:training_window:rate{of="steps", ${scope}}[${memory}]) > 0
          unless on (${run}) run:training_trouble:info{verdict="vanished", ${scope}}
      )
      unless on (${run}) (
        max by (${run}) (
          rank:training_gone:timestamp{${scope}}
          or last_over_time(rank:training_state:live{state!="starting", ${scope}}[${rules.shortWindow}])
        ) - min by (${run}) (rank:training_lost:timestamp{${scope}}) < 2 * ${rules.shortWindow in seconds}
        and on (${run}) (rank:training_lost:timestamp{cause=~"${stops}", ${scope}} or run:training_state:ranks{state="checkpoint", ${scope}})
      )
    )
