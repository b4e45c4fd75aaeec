# ---- Incidents: what is wrong with a run, whose fault it is, and how much it matters ----

# What is at stake: the run's GPUs, times the hours that this launch has trained, and one more for somebody to mend it.
- record: run:training_stake:gpu_hours
  expr: |-
    sum by (${run}) (pod:training_gpus:held{${scope}}) * on (${run}) (
      1 + max by (${run}) (training_step_duration_seconds_sum{rank="0", ${selector}}) / 3600
      or on (${run}) group by (${run}) (pod:training_gpus:held{${scope}})
    )

# How many ranks on each node are running, have just left or are lost.
- record: run:training_known:ranks
  expr: |-
    count by (${run}, node) (
      rank:training_state:live{${scope}}
      or on (${rank}) (rank:training_lost:timestamp{${scope}} or on (${rank}) topk by (${rank}) (1, rank:training_left:timestamp{${scope}}))
    )

# What is wrong with a run. The first paragraph that holds wins. A hang or a divergence stays what it is when the ranks die
# of it, until the run is back. A failure is a hang if the ranks' last words tell of one, however soon it timed out. It
# waits ${halfWindow} for those words, unless an agent has named a hang's culprit. Ranks that only vanish while the steps
# go on may just be out of reach, and it waits ${alerts.rankLost.for} for those.
- record: run:training_trouble:info
  expr: |-
    topk by (${run}) (1, group by (${run}, verdict, cause, state) (
      label_replace(run:training_launches:count{${scope}} > ${alerts.restartLoop.restarts}, "verdict", "restarting", "", "")
      and on (${run}) (
        last_over_time(run:training_labels:info{${wanted.restartLoop}, ${scope}}[${memory}])
        or rank:training_lost:timestamp{${wanted.restartLoop}, ${scope}}
      )

      or on (${run}) run:training_trouble:info{verdict="stalled", ${scope}}
      and on (${run}) (
        rank:training_lost:timestamp{${scope}}
        or run:training_broken:ranks{${scope}}
        or last_over_time(run:training_hung:state{${scope}}[${halfWindow}])
        or last_over_time(run:training_hung:state{${scope}}[${rules.window}]) and on (${run}) rank:training_left:timestamp{${scope}}
          unless on (${run}) run:training_finished:timestamp{${scope}}
      )
      unless on (${run}) (run:training_incident:timestamp{${scope}} unless run:training_incident:timestamp{${wanted.stalled}, ${scope}})

      or on (${run}) run:training_incident:timestamp{verdict="diverged", ${wanted.lossNotFinite}, ${scope}}
      and on (${run}) (rank:training_lost:timestamp{${scope}} or run:training_broken:ranks{${scope}} or run:training_hung:state{${scope}})

      or on (${run}) (
        label_replace(label_replace(
          rank:training_failure:suspect{cause="hang", ${wanted.stalled}, ${scope}}
          or last_over_time(rank:training_blamed:timestamp{kind="hang", rank="", ${scope}}[${rules.longWindow}])
            >= on (${run}) group_left () min by (${run}) (rank:training_lost:timestamp{${wanted.stalled}, ${scope}})
            unless on (${run}) rank:training_failure:suspect{${scope}},
          "verdict", "stalled", "", ""
        ), "cause", "hang", "", "")
        unless on (${run}) ALERTS{alertname="TrainingRankLost", alertstate="firing", ${scope}}
        or on (${run}) label_replace(
          rank:training_first_lost:timestamp{cause!="vanished", ${scope}}
          or on (${run}) rank:training_first_lost:timestamp{${scope}}
          or on (${run}) rank:training_lost:timestamp{${scope}},
          "verdict", "failed", "", ""
        )
      )
      and on (${run}) (
        run:training_broken:ranks{${scope}} and run:training_broken:ranks{${scope}} offset ${halfWindow}
        or rank:training_failure:suspect{cause="hang", ${scope}} and on (${run}) max_over_time(training_victim{${selector}}[${rules.shortWindow}])
      )
      unless on (${run}) (
        run:training_step_late:seconds{${scope}} < ${together}
        and on (${run}) time() - min by (${run}) (rank:training_lost:timestamp{${scope}}) < ${alerts.rankLost.for in seconds}
        unless on (${run}) rank:training_lost:timestamp{cause!="vanished", ${scope}}
        unless on (${run}) run:training_incident:timestamp{verdict="failed", ${scope}}
      )

      or on (${run}) label_replace(label_replace(
        run:training_hung:state{state="starting", ${scope}}
        or run:training_hung:state{${scope}} unless on (${run}) rank:training_lost:timestamp{${scope}},
        "verdict", "stalled", "", ""
      ), "cause", "hang", "", "")

      or on (${run}) label_replace(
        run:training_diverged:timestamp{${scope}}
        or last_over_time(run:training_diverged:timestamp{${scope}}[${rules.shortWindow}])
          unless on (${run}) run:training_finite_loss:ranks{${scope}},
        "verdict", "diverged", "", ""
      )

      or on (${run}) label_replace(
        max by (${run}) (rank:training_lost:timestamp{${scope}} and rank:training_lost:timestamp{${scope}} offset ${halfWindow}),
        "verdict", "vanished", "", ""
      )
      and on (${run}) max_over_time(run:training_window:rate{of="steps", ${scope}}[${memory}]) > 0
      unless on (${run}) (
        run:training_broken:ranks{${scope}}
        or last_over_time(run:training_state:ranks{state!~"starting|idle|finished|failed", ${scope}}[${halfWindow}])
      )
    ))

# The suspects for each kind of trouble.
- record: rank:training_trouble:suspect
  expr: |-
    label_replace(
      label_replace(rank:training_hang:suspect{${scope}}, "cause", "hang", "", "")
        or on (${run}) rank:training_failure:suspect{cause="hang", ${scope}},
      "verdict", "stalled", "", ""
    )
    or label_replace(rank:training_failure:suspect{${scope}}, "verdict", "failed", "", "")
    or label_replace(
      group without (state) (rank:training_state:live{${scope}} and on (${rank}) label_replace(
        group by (${run}, culprit) (training_verdict{kind="diverged", culprit!="", ${selector}}), "rank", "$1", "culprit", "(.+)"
      )),
      "verdict", "diverged", "", ""
    )

# The incident, with the time as its value. It keeps its labels, since an alert whose labels change is sent again. Only
# until its alert fires does it follow new evidence. It names a lone suspect, or up to four with evidence against them if that
# is not all ranks. Or else it names the one node of several that has all the suspects, or else nobody.
- record: run:training_incident:timestamp
  expr: |-
    time() * group without (scope) (
      run:training_incident:timestamp{${scope}} and on (${run}, verdict) run:training_trouble:info{${scope}}
      unless (
        run:training_incident:timestamp{${scope}} and on (${run}, verdict) rank:training_trouble:suspect{${scope}} == 1
        and on (${run}, verdict) (
          rank:training_trouble:suspect{${scope}} == 1 unless on (${rank}, verdict) run:training_incident:timestamp{${scope}}
          or run:training_incident:timestamp{${scope}} unless on (${rank}, verdict) rank:training_trouble:suspect{${scope}} == 1
          or run:training_incident:timestamp{location="", ${scope}} and on (${rank}, verdict) rank:training_trouble:suspect{location!="", ${scope}}
        )
        and on (${run}) run:training_known:ranks{${scope}}
        unless on (${run}) ALERTS{alertname=~"Training(Stalled|RankLost|LossNotFinite)", alertstate="firing", ${scope}}
      )

      or on (${run}) (
        rank:training_trouble:suspect{${scope}}
        and on (${run}, verdict) run:training_trouble:info{${scope}}
        and on (${run}, verdict) (
          count by (${run}, verdict) (rank:training_trouble:suspect{${scope}} == 1) <= 4
            < on (${run}) group_left () clamp_min(sum by (${run}) (run:training_known:ranks{${scope}}), 2)
          or count by (${run}, verdict) (rank:training_trouble:suspect{${scope}} == 0) == 1 unless on (${run}) (
            sum by (${run}) (run:training_known:ranks{${scope}}) == 1 and on (${run}) training_world_size{${selector}} > 1
          )
        )

        or on (${run}) topk by (${run}) (1,
          group without (rank, pod, state, cause, location, verdict) (
            rank:training_trouble:suspect{node!="", ${scope}} and on (${run}, verdict) (
              count by (${run}, verdict) (count by (${run}, verdict, node) (rank:training_trouble:suspect{${scope}})) == 1
              and on (${run}, verdict) run:training_trouble:info{${scope}}
              and on (${run}) count by (${run}) (run:training_known:ranks{${scope}}) > 1
            )
          )
          or on (${run}) run:training_labels:info{${scope}}
          or on (${run}) group without (rank, node, pod, cause) (rank:training_lost:timestamp{${scope}})
        )
        * on (${run}) group_left (verdict, cause, state) run:training_trouble:info{${scope}}
      )
      * on (${run}) group_left (severity) (
        label_replace(
          (
            (
              run:training_trouble:info{verdict="restarting", ${scope}}
                * on (${name}) group_left () max by (${name}) (max_over_time(run:training_stake:gpu_hours{${scope}}[${memory}]))
              or on (${run}) max_over_time(run:training_stake:gpu_hours{${scope}}[${rules.longWindow}])
            )
            unless on (${name}) (
              last_over_time(run:training_device:ranks{of="cpu", ${scope}}[${rules.longWindow}])
              unless on (${name}) last_over_time(run:training_device:ranks{of="gpu", ${scope}}[${rules.longWindow}])
            )
            or on (${run}) 0 * run:training_trouble:info{${scope}}
          ) >= ${rules.criticalGpuHours}
          unless on (${run}) run:training_trouble:info{verdict="vanished", ${scope}},
          "severity", "critical", "", ""
        )
        or on (${run}) label_replace(run:training_trouble:info{${scope}}, "severity", "warning", "", "")
      )
    )
