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
