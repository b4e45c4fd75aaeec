# ---- What each rank is doing ----

# The ranks that are running, with the time as their value. Where series are pushed, a rank's last state stays
# visible for minutes beside its end, so the end wins.
- record: rank:training_state:live
  expr: |-
    time() * max without (${scraper}) (
      training_state{state!~"finished|failed", ${selector}} == 1
      unless on (${rank}) training_state{state=~"finished|failed", ${selector}} == 1
    )

# How many ranks are in each state.
- record: run:training_state:ranks
  expr: |-
    count by (${run}, state) (rank:training_state:live{${scope}})
    or count by (${run}, state) (max by (${rank}, state) (training_state{state=~"finished|failed", ${selector}} == 1))

# A 1 for each run that is running, with the labels that its alerts get: those of rank 0, or else of any rank.
# A run whose state is not collected at all is known by its work.
- record: run:training_labels:info
  expr: |-
    topk by (${run}) (1, group without (rank, state, node, pod, of) (
      rank:training_state:live{rank="0", ${scope}}
      or on (${run}) topk by (${run}) (1, rank:training_state:live{${scope}})
      or on (${run}) (
        run:training_work:rate{of="promised_flops", ${scope}}
        unless on (${run}) last_over_time(run:training_state:ranks{${scope}}[${memory}])
      )
    ))

# The running ranks that have made no step lately.
- record: rank:training_stalled:state
  expr: |-
    rank:training_state:live{state!="idle", ${scope}}
    unless on (${rank}) changes(training_steps_total{${selector}}[${rules.shortWindow}]) > 0
    unless on (${rank}) changes(training_last_step_timestamp_seconds{${selector}}[${rules.shortWindow}]) > 0

# Those of them that only wait for another rank. On a GPU the host does not block in a collective. There a waiting
# rank is one that has entered more collectives than some other.
- record: rank:training_stalled:waiting
  expr: |-
    rank:training_stalled:state{${scope}} and on (${rank}) (
      training_sync_waiting{${selector}} == 1
      or on (${rank}) training_collectives{${selector}}
        > on (${run}, group) group_left () min by (${run}, group) (training_collectives{${selector}})
    )
