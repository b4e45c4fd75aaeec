# ---- Where a run's time went ----

# For the runs whose agent exports no ledger, the share of the time in each phase, by the name of its part. A counter
# does not say which of forward and backward held a wait, so they are one part.
- record: run:training_phase:ratio
  expr: |-
    sum by (${run}, part) (
      label_replace(
        label_replace(
          run:training_work:rate{of="seconds", ${scope}} unless on (${run}) training_ledger_ratio{rank="0", ${selector}},
          "part", "$1", "phase", "(.+)"
        ),
        "part", "compute", "phase", "forward|backward"
      )
    )
    / on (${run}) group_left () (sum by (${run}) (run:training_work:rate{of="seconds", ${scope}}) > 0)

# What stands in for the ledger of an agent that exports none: its phases, less its waits, and those waits.
- record: run:training_phase_ledger:ratio
  expr: |-
    sum by (${run}, part) (
      run:training_phase:ratio{${scope}}
      or label_replace(-run:training_work:rate{of="wait", part="communication", ${scope}}, "part", "compute", "", "")
      or label_replace(-run:training_work:rate{of="wait", part="bubble", ${scope}}, "part", "other", "", "")
      or label_replace(run:training_work:rate{of="wait", ${scope}}, "part", "waiting", "part", "communication")
    ) > 0
    and on (${run}) run:training_phase:ratio{${scope}}

# The sum of the ranks' ledgers. The stand-in ends with the run, or its rates would outlast a real ledger and take its place.
- record: run:training_ledger:ranks
  expr: |-
    sum by (${run}, part, location) (training_ledger_ratio{${selector}})
    or on (${run}) run:training_phase_ledger:ratio{${scope}} and on (${run}) training_state{state!~"finished|failed", ${selector}} == 1

# Their mean. Each sums to 1, so the sum of all rows is the number of ranks. Unlike a count, it stays right where a rank
# is scraped twice, or a row that was pushed outlives its time.
- record: run:training_ledger:ratio
  expr: |-
    run:training_ledger:ranks{${scope}} / on (${run}) group_left () sum by (${run}) (run:training_ledger:ranks{${scope}}) > 0

# Of each part that has lines, the largest row that any rank has. It is the line of that part's finding.
- record: run:training_ledger:highest
  expr: |-
    topk by (${run}, part) (1, max by (${run}, part, location) (
      training_ledger_ratio{part=~"data|eval|checkpoint|other|gc|gil|compilation", ${selector}}
    ))
