# ---- Which rank made a run fail ----

# The culprits of the agents' verdicts on a run that has broken down. Where it names nobody there is no `rank`.
- record: rank:training_blamed:timestamp
  expr: |-
    time() * group without (culprit) (label_replace(
      group by (${run}, culprit, kind, location) (
        max_over_time(training_verdict{kind=~"failed|out_of_memory", ${selector}}[${rules.shortWindow}])
        or on (${run}) max_over_time(training_verdict{kind="hang", ${selector}}[${rules.shortWindow}])
        or on (${run}) max_over_time(training_verdict{kind="killed", ${selector}}[${rules.shortWindow}])
      ),
      "rank", "$1", "culprit", "(.*)"
    ))

# The ranks that went while they waited for another.
- record: rank:training_victim:timestamp
  expr: |-
    max by (${rank}) (
      rank:training_gone:timestamp{${scope}} - ${together}
        <= on (${rank}) group_left () max_over_time(rank:training_waiting:timestamp{${scope}}[${rules.longWindow}])
    )

# The lost ranks that may have gone first, victims apart. A rank that surely outlived another only followed it down.
# So the earliest that it can have gone is held against the latest that the first can have. A failure is dated to a
# second, as clocks differ. A rank that vanished may have run until the scrape that missed it.
- record: rank:training_first_lost:timestamp
  expr: |-
    rank:training_lost:timestamp{cause!="torchrun", ${scope}}
    unless on (${rank}) rank:training_victim:timestamp{${scope}}
    unless (
      rank:training_lost:timestamp{cause="vanished", ${scope}} or rank:training_lost:timestamp{${scope}} - 1
    ) > on (${run}) group_left () min by (${run}) (
      (rank:training_lost:timestamp{cause="vanished", ${scope}} + ${rules.shortWindow in seconds} or rank:training_lost:timestamp{${scope}})
      unless on (${rank}) rank:training_victim:timestamp{${scope}}
    )

# The ranks that may have made the run fail, valued as those of a hang are. In order: those that the agent blames; those that
# went first, with an error that no peer can cause; those that were stuck while the first went with one that a peer can;
# any that went first; and those that the lost ones waited for. An agent's blame counts from when a rank has left, which
# under vmalert is two evaluations before it is lost. Blame for a failure overrules any that came before it.
- record: rank:training_failure:suspect
  expr: |-
    max without (kind, state) (
      label_replace(
        (
          rank:training_lost:timestamp{${scope}}
          or on (${rank}) topk by (${rank}) (1, rank:training_left:timestamp{${scope}})
          or on (${rank}) rank:training_state:live{${scope}}
        ) ^ 0
        * on (${rank}) group_left (kind, location) topk by (${rank}) (1,
          last_over_time(rank:training_blamed:timestamp{rank!="", ${scope}}[${rules.longWindow}])
            >= on (${run}) group_left () max by (${run}) (
              min by (${run}) (rank:training_lost:timestamp{${scope}} or on (${run}) rank:training_left:timestamp{${scope}})
              or last_over_time(rank:training_blamed:timestamp{kind=~"failed|out_of_memory", ${scope}}[${rules.longWindow}])
            )
        ) ^ 0,
        "cause", "hang", "kind", "hang"
      )
      or on (${run}) (
        (
          rank:training_first_lost:timestamp{cause!~"vanished|${peerErrors}|${stops}", ${scope}} ^ 0
          or on (${run}) label_replace(
            (rank:training_lost:timestamp{${scope}} or on (${rank}) rank:training_state:live{${scope}}) ^ 0
            * on (${rank}) group_left (location) topk by (${rank}) (1,
              last_over_time(training_hotspot_ratio{${selector}}[${rules.window}]) == 1
              or on (${rank}) last_over_time(rank:training_stuck:timestamp{${scope}}[${rules.longWindow}]) ^ 0
            )
            and on (${rank}) max_over_time(rank:training_stuck:timestamp{${scope}}[${rules.longWindow}]) + ${together}
              >= on (${run}) group_left () min by (${run}) (rank:training_lost:timestamp{${scope}})
            unless on (${rank}) (rank:training_victim:timestamp{${scope}} or rank:training_waiting:timestamp{${scope}})
            unless on (${run}) (
              rank:training_first_lost:timestamp{cause!~"vanished|${peerErrors}", ${scope}}
              or rank:training_first_lost:timestamp{cause="vanished", ${scope}}
                unless on (${rank}) max_over_time(rank:training_stuck:timestamp{${scope}}[${rules.longWindow}]) + ${together}
                  >= on (${run}) group_left () min by (${run}) (rank:training_lost:timestamp{${scope}})
            ),
            "cause", "hang", "", ""
          )
          or on (${run}) 0 * rank:training_first_lost:timestamp{${scope}}
          or on (${run}) label_replace(rank:training_hang:suspect{${scope}}, "cause", "hang", "", "")
            and on (${run}) rank:training_victim:timestamp{${scope}}
        )
        unless on (${run}) last_over_time(rank:training_blamed:timestamp{kind="hang", ${scope}}[${rules.longWindow}])
          >= on (${run}) group_left () min by (${run}) (rank:training_lost:timestamp{${scope}})
      )
    )
