# Made from helm/mfu-exporter by `make generate`.
groups:
  # A recorded name begins with what it has one series for: a rank, a pod or a run. A run is told from others by its
  # cluster, namespace, name and Slurm job, of which only the name need be there. No rule depends on the order in which
  # the rules are evaluated. `scope` is empty, except in what a release with a selector records.
  - name: mfu-exporter
    interval: 30s
    rules:
      # ---- What each rank is doing ----

      # The ranks that are running, with the time as their value. Where series are pushed, a rank's last state stays
      # visible for minutes beside its end, so the end wins.
      - record: rank:training_state:live
        expr: |-
          time() * max without (job, instance, container, endpoint, prometheus_replica, scope) (
            training_state{state!~"finished|failed"} == 1
            unless on (cluster, namespace, run, slurm_job, rank) training_state{state=~"finished|failed"} == 1
          )

      # How many ranks are in each state.
      - record: run:training_state:ranks
        expr: |-
          count by (cluster, namespace, run, slurm_job, state) (rank:training_state:live{scope=""})
          or count by (cluster, namespace, run, slurm_job, state) (max by (cluster, namespace, run, slurm_job, rank, state) (training_state{state=~"finished|failed"} == 1))

      # A 1 for each run that is running, with the labels that its alerts get: those of rank 0, or else of any rank.
      # A run whose state is not collected at all is known by its work.
      - record: run:training_labels:info
        expr: |-
          topk by (cluster, namespace, run, slurm_job) (1, group without (rank, state, node, pod, of) (
            rank:training_state:live{rank="0", scope=""}
            or on (cluster, namespace, run, slurm_job) topk by (cluster, namespace, run, slurm_job) (1, rank:training_state:live{scope=""})
            or on (cluster, namespace, run, slurm_job) (
              run:training_work:rate{of="promised_flops", scope=""}
              unless on (cluster, namespace, run, slurm_job) last_over_time(run:training_state:ranks{scope=""}[7200s])
            )
          ))

      # ---- A run's MFU, and where its peak went ----

      # All that a run did in the last 5m, summed over its ranks.
      # One rule holds it all, so that every ratio below is made of readings from the same moment.
      - record: run:training_window:rate
        expr: |-
          label_replace(sum by (cluster, namespace, run, slurm_job) (rate(training_model_flops_total[5m])), "of", "model_flops", "", "")
          or label_replace(sum by (cluster, namespace, run, slurm_job) (rate(training_promised_flops_total[5m])), "of", "promised_flops", "", "")
          or label_replace(sum by (cluster, namespace, run, slurm_job) (rate(training_padding_flops_total[5m])), "of", "padding", "", "")
          or label_replace(sum by (cluster, namespace, run, slurm_job) (rate(training_recomputed_flops_total[5m])), "of", "recomputation", "", "")
          or label_replace(sum by (cluster, namespace, run, slurm_job) (rate(training_tokens_total[5m])), "of", "tokens", "", "")
          or label_replace(sum by (cluster, namespace, run, slurm_job) (rate(training_steps_total[5m])), "of", "steps", "", "")
          or label_replace(sum by (cluster, namespace, run, slurm_job, phase) (rate(training_phase_seconds_total[5m])), "of", "seconds", "", "")
          or label_replace(avg by (cluster, namespace, run, slurm_job, part) (training_wait_ratio), "of", "wait", "", "")

      # The mean step time of the runs whose steps are so long that a window may hold none, while they are training.
      - record: run:training_long_step:seconds
        expr: |-
          avg_over_time(run:training_step:seconds{scope=""}[30m]) > 300 / 2
          and on (cluster, namespace, run, slurm_job) run:training_state:ranks{state=~"training|generate|reference", scope=""}
          unless on (cluster, namespace, run, slurm_job) run:training_state:ranks{state=~"starting|eval|checkpoint", scope=""}

      # The figures of those runs, while their window holds a step.
      - record: run:training_long_window:rate
        expr: |-
          run:training_window:rate{scope=""}
          and on (cluster, namespace, run, slurm_job) (run:training_window:rate{of="steps", scope=""} > 0 and on (cluster, namespace, run, slurm_job) run:training_long_step:seconds{scope=""})

      # The window's figures. Where steps are long, they are kept until the next step.
      - record: run:training_work:rate
        expr: |-
          last_over_time(run:training_long_window:rate{scope=""}[30m]) and on (cluster, namespace, run, slurm_job) run:training_long_step:seconds{scope=""}
          or run:training_window:rate{scope=""}

      # When a run last ended a step, by Prometheus's clock where rank 0 gives its own. While it evaluates or saves, no
      # step is due, so that is now.
      - record: run:training_progress:timestamp
        expr: |-
          time() * group by (cluster, namespace, run, slurm_job) (training_state{state=~"eval|checkpoint"} == 1)
          or max by (cluster, namespace, run, slurm_job) (
            training_last_step_timestamp_seconds{rank="0"}
            + (timestamp(training_alive_timestamp_seconds{rank="0"}) - training_alive_timestamp_seconds{rank="0"})
          )
          or max by (cluster, namespace, run, slurm_job) (training_last_step_timestamp_seconds)

      # The time since then. It goes on after a run has ended, as its rates do.
      - record: run:training_no_progress:seconds
        expr: |-
          time() - max_over_time(run:training_progress:timestamp{scope=""}[30m])

      # How long that lasted, noted when a step ends it. A gap in which the run was away says nothing of its pace.
      - record: run:training_gap:seconds
        expr: |-
          30 - (idelta(run:training_no_progress:seconds{scope=""}[2m]) < 0)
          and count_over_time(run:training_progress:timestamp{scope=""}[2m])
            >= count_over_time(run:training_no_progress:seconds{scope=""}[2m])

      # The runs whose next step is overdue, by their own longest recent gap, or that are known to hang. The counters advance
      # only when a step ends, so a ratio of their rates would stay at its healthy value until the window held no step.
      # Under vmalert the recorded progress can be two evaluations old, so a step that the counter shows overrules it.
      - record: run:training_not_stepping:info
        expr: |-
          group by (cluster, namespace, run, slurm_job) (
            time() - max_over_time(run:training_progress:timestamp{scope=""}[30m]) > 60 + (
              1.5 * max_over_time(run:training_gap:seconds{scope=""}[30m]) or 0 * run:training_no_progress:seconds{scope=""}
            )
            unless on (cluster, namespace, run, slurm_job) changes(training_steps_total{rank="0"}[60000ms]) > 0
            or training_verdict{kind="hang"}
            or run:training_incident:timestamp{verdict="stalled", scope=""}
          )

      # Summed model FLOPs over summed promised FLOPs.
      - record: run:training_mfu:ratio
        expr: |-
          run:training_work:rate{of="model_flops", scope=""} / on (cluster, namespace, run, slurm_job) (run:training_work:rate{of="promised_flops", scope=""} > 0)
          unless on (cluster, namespace, run, slurm_job) run:training_not_stepping:info{scope=""}

      # The MFU without evaluation and checkpoints. If the window holds one, it is scaled by how much longer that made a step.
      - record: run:training_mfu_between_pauses:ratio
        expr: |-
          run:training_work:rate{of="model_flops", scope=""} / on (cluster, namespace, run, slurm_job) (run:training_work:rate{of="promised_flops", scope=""} > 0)
          * on (cluster, namespace, run, slurm_job) (
            sum by (cluster, namespace, run, slurm_job) (run:training_work:rate{of="seconds", scope=""})
              / on (cluster, namespace, run, slurm_job) (run:training_work:rate{of="steps", scope=""} > 0)
              / on (cluster, namespace, run, slurm_job) last_over_time(run:training_step:seconds{scope=""}[30m])
              and on (cluster, namespace, run, slurm_job) run:training_work:rate{phase=~"eval|checkpoint", scope=""} > 0
            or group by (cluster, namespace, run, slurm_job) (run:training_work:rate{of="promised_flops", scope=""})
          )
          unless on (cluster, namespace, run, slurm_job) run:training_not_stepping:info{scope=""}

      # The share of time in forward, backward and optimizer, and in CUDA graphs that hold them.
      - record: run:training_goodput:ratio
        expr: |-
          sum by (cluster, namespace, run, slurm_job) (run:training_work:rate{phase=~"forward|backward|optimizer|graph", scope=""})
          / (sum by (cluster, namespace, run, slurm_job) (run:training_work:rate{of="seconds", scope=""}) > 0)
          unless on (cluster, namespace, run, slurm_job) run:training_not_stepping:info{scope=""}

      # The parts of the peak that have a name: three shares of the promised FLOPs, and then shares of the time.
      - record: run:training_peak_named:ratio
        expr: |-
          sum by (cluster, namespace, run, slurm_job, part) (
            (
              label_replace(run:training_work:rate{of="model_flops", scope=""}, "part", "useful", "", "")
              or label_replace(run:training_work:rate{of=~"padding|recomputation", scope=""}, "part", "$1", "of", "(.+)")
            ) / on (cluster, namespace, run, slurm_job) group_left () run:training_work:rate{of="promised_flops", scope=""}
            or label_replace(run:training_work:rate{of="seconds", phase!~"forward|backward|graph|other", scope=""}, "part", "$1", "phase", "(.+)")
              / on (cluster, namespace, run, slurm_job) group_left () (sum by (cluster, namespace, run, slurm_job) (run:training_work:rate{of="seconds", scope=""}) > 0)
            or run:training_work:rate{of="wait", scope=""}
          )
          and on (cluster, namespace, run, slurm_job) run:training_work:rate{of="promised_flops", scope=""} > 0
          unless on (cluster, namespace, run, slurm_job) run:training_not_stepping:info{scope=""}

      # Those and the rest, which sum to 1.
      - record: run:training_peak:ratio
        expr: |-
          run:training_peak_named:ratio{scope=""}
          or label_replace(1 - sum by (cluster, namespace, run, slurm_job) (run:training_peak_named:ratio{scope=""}), "part", "rest", "", "")

      # ---- How runs and ranks end ----
      # The first six rules note events, with their time as the value. The others read those notes.

      # A run appears, after an absence of over 1h. `array_task` is its place in a Slurm array.
      - record: run:training_start:timestamp
        expr: |-
          time() * label_replace(group by (cluster, namespace, run, team, owner, slurm_job) (training_state), "array_task", "$1", "slurm_job", "[^_.]*(_[0-9]+)?.*")
          unless on (cluster, namespace, run, slurm_job) last_over_time(run:training_state:ranks{scope=""}[1h] offset 2m)

      # All the ranks of a run are running. After a restart on fewer ranks, that is all of those.
      - record: run:training_whole:timestamp
        expr: |-
          max by (cluster, namespace, run, slurm_job) (rank:training_state:live{scope=""})
          and count by (cluster, namespace, run, slurm_job) (rank:training_state:live{scope=""}) >= max by (cluster, namespace, run, slurm_job) (training_world_size)

      # A rank finishes. That may be seen by a single scrape, between two evaluations, so it is looked for in a range. One that
      # goes without a word after its last planned step has finished too, unless it was saving.
      - record: rank:training_finished:timestamp
        expr: |-
          time() * group by (cluster, namespace, run, slurm_job, rank) (
            max_over_time(training_state{state="finished"}[2m]) == 1
            or last_over_time(training_planned_steps_left[2m]) == 0
              unless on (cluster, namespace, run, slurm_job, rank) (
                training_state or max_over_time(training_state{state=~"failed|checkpoint"}[2m])
              )
          )

      # The same for the run, which is cheaper to look far back for.
      - record: run:training_finished:timestamp
        expr: |-
          max by (cluster, namespace, run, slurm_job) (rank:training_finished:timestamp{scope=""})

      # A rank fails, and `cause` says how.
      - record: rank:training_failed:timestamp
        expr: |-
          time() * group by (cluster, namespace, run, slurm_job, rank, cause) (
            max_over_time(training_failure[2m])
            or on (cluster, namespace, run, slurm_job, rank) label_replace(
              max_over_time(training_state{state="failed"}[2m]) == 1, "cause", "unknown", "", ""
            )
          )

      # A rank stops running, and the value is when it last was. The agent's own time is the more exact. Where there is
      # none, that of the rules is looked for in a shorter range, so that it never comes after the agent's has run out.
      - record: rank:training_left:timestamp
        expr: |-
          max without (state, job, instance, container, endpoint, prometheus_replica, scope) (
            (
              last_over_time(training_alive_timestamp_seconds[5m])
              or on (cluster, namespace, run, slurm_job, rank) last_over_time(rank:training_state:live{scope=""}[2m])
            )
            unless on (cluster, namespace, run, slurm_job, rank) (
              training_state{state!~"finished|failed"} == 1
              unless on (cluster, namespace, run, slurm_job, rank) training_state{state=~"finished|failed"} == 1
            )
          )

      # The ranks that have not come back since. After a failure, those that have are kept until it can have been judged.
      - record: rank:training_gone:timestamp
        expr: |-
          topk by (cluster, namespace, run, slurm_job, rank) (1, last_over_time(rank:training_left:timestamp{scope=""}[7200s]))
          unless on (cluster, namespace, run, slurm_job, rank) (
            training_state{state!~"finished|failed"} == 1
            unless on (cluster, namespace, run, slurm_job, rank) (
              last_over_time(rank:training_left:timestamp{scope=""}[2m]) > time() - 120
              and on (cluster, namespace, run, slurm_job) rank:training_failed:timestamp{cause!~"SIG(TERM|INT|HUP|QUIT|USR[12])|KeyboardInterrupt|exit code 1(30|43)", scope=""}
            )
          )

      # The runs that have gone, and whose name a later Slurm job or step of the same owner has taken. The tasks of an array stay apart.
      - record: run:training_replaced:timestamp
        expr: |-
          label_replace(max by (cluster, namespace, run, team, owner, slurm_job) (rank:training_gone:timestamp{slurm_job!="", scope=""}), "array_task", "$1", "slurm_job", "[^_.]*(_[0-9]+)?.*")
            < on (cluster, namespace, run, team, owner, array_task) group_left ()
            max by (cluster, namespace, run, team, owner, array_task) (min_over_time(run:training_start:timestamp{scope=""}[7200s]))
          unless on (cluster, namespace, run, slurm_job) topk by (cluster, namespace, run, team, owner, array_task) (1, max_over_time(run:training_start:timestamp{scope=""}[7200s]))
          unless on (cluster, namespace, run, slurm_job) run:training_labels:info{scope=""}

      # The ranks that are missed. A rank is not if it finished and has not failed since, if its run has since been whole without
      # it, or if its run was replaced. Its `cause` is that of its failure, or else `vanished`.
      # It is forgotten 1h after the run's last rank went. The 5 s allow for a kill, which the agent dates early.
      - record: rank:training_lost:timestamp
        expr: |-
          (
            rank:training_gone:timestamp{scope=""}
            unless rank:training_gone:timestamp{scope=""} <= on (cluster, namespace, run, slurm_job, rank) group_left () (
              max_over_time(rank:training_finished:timestamp{scope=""}[7200s])
              unless max_over_time(rank:training_finished:timestamp{scope=""}[7200s])
                <= on (cluster, namespace, run, slurm_job, rank) group_left () max by (cluster, namespace, run, slurm_job, rank) (max_over_time(rank:training_failed:timestamp{scope=""}[7200s]))
            )
            unless rank:training_gone:timestamp{scope=""} + 120 + 5
              < on (cluster, namespace, run, slurm_job) group_left () max_over_time(run:training_whole:timestamp{scope=""}[7200s])
            unless on (cluster, namespace, run, slurm_job) run:training_replaced:timestamp{scope=""}
          )
          + on (cluster, namespace, run, slurm_job, rank) group_left (cause) 0 * (
            topk by (cluster, namespace, run, slurm_job, rank) (1, max_over_time(rank:training_failed:timestamp{scope=""}[7200s]))
              >= on (cluster, namespace, run, slurm_job, rank) group_left () rank:training_gone:timestamp{scope=""}
            or on (cluster, namespace, run, slurm_job, rank) label_replace(rank:training_gone:timestamp{scope=""}, "cause", "vanished", "", "")
          )
          and on (cluster, namespace, run, slurm_job) (
            run:training_labels:info{scope=""} or rank:training_gone:timestamp{scope=""} > time() - 3600
          )

      # The number of lost ranks, in the runs where something broke. That is where a rank failed of itself, where others
      # are still at work, or where others went on for a while. Any other run with lost ranks was stopped from outside.
      # Ranks that are told to stop, or that save, have twice 2m to follow the first.
      # Before the first step, ranks that leave one by one may only have been given another name by their script.
      - record: run:training_broken:ranks
        expr: |-
          count by (cluster, namespace, run, slurm_job) (rank:training_lost:timestamp{scope=""}) and on (cluster, namespace, run, slurm_job) (
            rank:training_lost:timestamp{cause!~"vanished|SIG(TERM|INT|HUP|QUIT|USR[12])|KeyboardInterrupt|exit code 1(30|43)", scope=""}
            or (
              run:training_state:ranks{state!~"starting|idle|finished|failed", scope=""}
              or max by (cluster, namespace, run, slurm_job) (rank:training_gone:timestamp{scope=""})
                - min by (cluster, namespace, run, slurm_job) (rank:training_lost:timestamp{scope=""}) > 60
                and on (cluster, namespace, run, slurm_job) max_over_time(run:training_window:rate{of="steps", scope=""}[7200s]) > 0
                unless on (cluster, namespace, run, slurm_job) run:training_trouble:info{verdict="vanished", scope=""}
            )
            unless on (cluster, namespace, run, slurm_job) (
              max by (cluster, namespace, run, slurm_job) (
                rank:training_gone:timestamp{scope=""}
                or last_over_time(rank:training_state:live{state!="starting", scope=""}[2m])
              ) - min by (cluster, namespace, run, slurm_job) (rank:training_lost:timestamp{scope=""}) < 2 * 120
              and on (cluster, namespace, run, slurm_job) (rank:training_lost:timestamp{cause=~"SIG(TERM|INT|HUP|QUIT|USR[12])|KeyboardInterrupt|exit code 1(30|43)", scope=""} or run:training_state:ranks{state="checkpoint", scope=""})
            )
          )

      # ---- Whether a run hangs, and on which rank ----
      # An agent that exports training_quiet_seconds judges that itself. For an older one it is worked out here.

      # The running ranks that have made no step lately.
      - record: rank:training_stalled:state
        expr: |-
          time() * max without (job, instance, container, endpoint, prometheus_replica, scope) (
            training_state{state!~"idle|finished|failed"} == 1
            unless on (cluster, namespace, run, slurm_job, rank) training_state{state=~"finished|failed"} == 1
            unless ignoring (state) changes(training_steps_total[2m]) > 0
            unless ignoring (state) changes(training_last_step_timestamp_seconds[2m]) > 0
          )

      # How long ago a run's next step was due, if it may take twice as long as the mean, evaluation and checkpoints apart.
      - record: run:training_step_late:seconds
        expr: |-
          time() - min by (cluster, namespace, run, slurm_job) (training_last_step_timestamp_seconds)
          - 2 * sum by (cluster, namespace, run, slurm_job) (
            max by (cluster, namespace, run, slurm_job) (training_step_duration_seconds_sum)
            or -max by (cluster, namespace, run, slurm_job, phase) (training_phase_seconds_total{phase=~"eval|checkpoint"})
          ) / min by (cluster, namespace, run, slurm_job) (training_steps_total > 0)

      # The ranks whose agent finds them stuck in their own work, if only in one scrape between two evaluations.
      - record: rank:training_stuck:timestamp
        expr: |-
          time() * group by (cluster, namespace, run, slurm_job, rank) (
            training_finding_ratio{cause="hang"}
            or last_over_time(training_finding_ratio{cause="hang"}[30s])
            or training_hotspot_ratio == 1
          )

      # The ranks that only wait for others, or have just failed of that. On a GPU the host does not block in a collective. There a
      # rank waits if it has entered more collectives than another, or if it has stalled, and is neither behind nor stuck.
      - record: rank:training_waiting:timestamp
        expr: |-
          time() * group by (cluster, namespace, run, slurm_job, rank) (
            training_sync_waiting == 1 and on (cluster, namespace, run, slurm_job, rank) (
              training_collectives
              or min_over_time(training_sync_waiting[60000ms]) == 1
                unless changes(training_steps_total[60000ms]) > 0
            )
            or max_over_time(training_victim[2m])
            or training_collectives
              > on (cluster, namespace, run, slurm_job, group) group_left () min by (cluster, namespace, run, slurm_job, group) (training_collectives)
            or training_collectives unless on (cluster, namespace, run, slurm_job, rank) (
              training_collectives
                < on (cluster, namespace, run, slurm_job, group) group_left () max by (cluster, namespace, run, slurm_job, group) (training_collectives)
              or training_finding_ratio{cause="hang"}
              or training_hotspot_ratio == 1
            )
          )

      # The runs of which a rank makes no steps because it has other work. Of an older agent only the CPU time tells, and a
      # whole core can be a wait that spins. What a rank does after its peers have finished is such work too.
      - record: run:training_working:timestamp
        expr: |-
          time() * group by (cluster, namespace, run, slurm_job) (
            (
              training_quiet_seconds < 60
              or training_planned_steps_left == 0 unless on (cluster, namespace, run, slurm_job, rank) training_state{state!="training"} == 1
              or rate(training_process_cpu_seconds_total{process="main"}[2m]) > 0.1
                < on (cluster, namespace, run, slurm_job, rank) group_left () (
                  0.9 * group by (cluster, namespace, run, slurm_job, rank) (training_finding_ratio{cause="hang"})
                  or Inf * group by (cluster, namespace, run, slurm_job, rank) (
                    training_state{state=~"eval|generate|reference|checkpoint"} unless on (cluster, namespace, run, slurm_job, rank) training_collectives
                  )
                )
                unless on (cluster, namespace, run, slurm_job, rank) (training_quiet_seconds or training_sync_waiting == 1)
            )
            unless ignoring (process) changes(training_steps_total[60000ms]) > 0
            or rank:training_stuck:timestamp{scope=""} and on (cluster, namespace, run, slurm_job) (
              max_over_time(run:training_finished:timestamp{scope=""}[7200s])
                > on (cluster, namespace, run, slurm_job) max by (cluster, namespace, run, slurm_job) (training_last_step_timestamp_seconds)
            )
          )

      # The state whose limit applies to a run that makes no steps. Ranks in training must wait for those in any other.
      - record: run:training_still:state
        expr: |-
          group by (cluster, namespace, run, slurm_job, state) (
            label_replace(run:training_working:timestamp{scope=""}, "state", "working", "", "") and on (cluster, namespace, run, slurm_job) rank:training_stalled:state{scope=""}
            or on (cluster, namespace, run, slurm_job) rank:training_stalled:state{state!="training", scope=""}
            or on (cluster, namespace, run, slurm_job) label_replace(
              rank:training_stalled:state{state="training", scope=""} and on (cluster, namespace, run, slurm_job, rank) training_steps_total == 0, "state", "starting", "", ""
            )
            or on (cluster, namespace, run, slurm_job) rank:training_stalled:state{scope=""}
          )

      # Since when it has.
      - record: run:training_still:since
        expr: |-
          run:training_still:since{scope=""} and on (cluster, namespace, run, slurm_job, state) run:training_still:state{scope=""}
          or on (cluster, namespace, run, slurm_job, state) time() * run:training_still:state{scope=""}

      # The runs that hang, on any of three grounds: the agent's verdict, unless some ranks have yet to start; ranks that wait
      # or are stuck when a step is overdue; or the limit of a state. Evidence must be 60000ms old, so that every rank's is in.
      # What was recorded can outlast a rank by an evaluation, and the evidence for a culprit does not. So the rank must still be scraped.
      - record: run:training_hung:state
        expr: |-
          topk by (cluster, namespace, run, slurm_job) (1, group by (cluster, namespace, run, slurm_job, state) (
            (
              rank:training_state:live{state!~"idle|starting", scope=""}
              or rank:training_state:live{state="starting", scope=""} and on (cluster, namespace, run, slurm_job) run:training_whole:timestamp{scope=""}
            )
            and on (cluster, namespace, run, slurm_job, rank) training_verdict{kind="hang"}
            and on (cluster, namespace, run, slurm_job) training_verdict{kind="hang"} offset 60000ms

            or on (cluster, namespace, run, slurm_job) rank:training_state:live{state="training", scope=""}
            and on (cluster, namespace, run, slurm_job, rank) (
              rank:training_waiting:timestamp{scope=""} and rank:training_waiting:timestamp{scope=""} offset 60000ms
              or rank:training_stuck:timestamp{scope=""} and rank:training_stuck:timestamp{scope=""} offset 60000ms
                unless on (cluster, namespace, run, slurm_job, rank) rate(training_process_cpu_seconds_total{process="main"}[2m]) >= 0.9
            )
            and on (cluster, namespace, run, slurm_job, rank) training_state{state="training"}
            and on (cluster, namespace, run, slurm_job) run:training_step_late:seconds{scope=""} > 60
            unless on (cluster, namespace, run, slurm_job) (training_quiet_seconds unless on (cluster, namespace, run, slurm_job) rank:training_lost:timestamp{scope=""})
            unless on (cluster, namespace, run, slurm_job) (run:training_working:timestamp{scope=""} or training_state{state!~"training|idle|finished|failed"})

            or on (cluster, namespace, run, slurm_job) (
              time() - run:training_still:since{state="training", scope=""} >= 600
                unless on (cluster, namespace, run, slurm_job) run:training_step_late:seconds{scope=""} < 60
              or time() - run:training_still:since{state="starting", scope=""} >= 2700
              or time() - run:training_still:since{state="eval", scope=""} >= 3600
              or time() - run:training_still:since{state="generate", scope=""} >= 1800
              or time() - run:training_still:since{state="reference", scope=""} >= 1800
              or time() - run:training_still:since{state="checkpoint", scope=""} >= 2700
              or time() - run:training_still:since{state="working", scope=""} >= 14400
            )
          ))

      # The ranks that the others may be waiting for, with their lines. The first line that finds any wins. The value is 1 where
      # there is evidence against a rank, and 0 where it is only not known to wait.
      - record: rank:training_hang:suspect
        expr: |-
          (rank:training_stalled:state{scope=""} or on (cluster, namespace, run, slurm_job, rank) rank:training_state:live{state!="idle", scope=""}) ^ 0
          * on (cluster, namespace, run, slurm_job, rank) group_left (location) topk by (cluster, namespace, run, slurm_job, rank) (1, max by (cluster, namespace, run, slurm_job, rank, location) (
            label_replace(group by (cluster, namespace, run, slurm_job, culprit, location) (training_verdict{kind="hang", culprit!=""}), "rank", "$1", "culprit", "(.+)")
            or on (cluster, namespace, run, slurm_job) (
              (
                (
                  training_collectives
                    < on (cluster, namespace, run, slurm_job, group) group_left () max by (cluster, namespace, run, slurm_job, group) (training_collectives)
                  unless on (cluster, namespace, run, slurm_job, rank) rank:training_waiting:timestamp{scope=""}
                ) ^ 0
                or on (cluster, namespace, run, slurm_job) (rank:training_stuck:timestamp{scope=""} unless on (cluster, namespace, run, slurm_job, rank) rank:training_waiting:timestamp{scope=""}) ^ 0
                or on (cluster, namespace, run, slurm_job) 0 * (rank:training_stalled:state{state!="training", scope=""} unless on (cluster, namespace, run, slurm_job, rank) rank:training_waiting:timestamp{scope=""})
                or on (cluster, namespace, run, slurm_job) 0 * (
                  (
                    rank:training_stalled:state{scope=""}
                    or on (cluster, namespace, run, slurm_job) rank:training_state:live{state!="idle", scope=""} and on (cluster, namespace, run, slurm_job) rank:training_waiting:timestamp{scope=""}
                  )
                  unless on (cluster, namespace, run, slurm_job, rank) rank:training_waiting:timestamp{scope=""}
                )
              )
              * on (cluster, namespace, run, slurm_job, rank) group_left (location) (
                topk by (cluster, namespace, run, slurm_job, rank) (1, training_hotspot_ratio) ^ 0 or on (cluster, namespace, run, slurm_job, rank) group by (cluster, namespace, run, slurm_job, rank) (rank:training_state:live{scope=""})
              )
              unless on (cluster, namespace, run, slurm_job) last_over_time(training_verdict{kind="hang"}[2m])
            )
          ))

      # ---- Which rank made a run fail ----

      # The culprits of the agents' verdicts on a run that has broken down. Where it names nobody there is no `rank`.
      - record: rank:training_blamed:timestamp
        expr: |-
          time() * group without (culprit) (label_replace(
            group by (cluster, namespace, run, slurm_job, culprit, kind, location) (
              max_over_time(training_verdict{kind=~"failed|out_of_memory"}[2m])
              or on (cluster, namespace, run, slurm_job) max_over_time(training_verdict{kind="hang"}[2m])
              or on (cluster, namespace, run, slurm_job) max_over_time(training_verdict{kind="killed"}[2m])
            ),
            "rank", "$1", "culprit", "(.*)"
          ))

      # The ranks that went while they waited for another.
      - record: rank:training_victim:timestamp
        expr: |-
          max by (cluster, namespace, run, slurm_job, rank) (
            rank:training_gone:timestamp{scope=""} - 60
              <= on (cluster, namespace, run, slurm_job, rank) group_left () max_over_time(rank:training_waiting:timestamp{scope=""}[30m])
          )

      # The lost ranks that may have gone first, victims apart. A rank that surely outlived another only followed it down.
      # So the earliest that it can have gone is held against the latest that the first can have. A failure is dated to a
      # second, as clocks differ. A rank that vanished may have run until the scrape that missed it.
      - record: rank:training_first_lost:timestamp
        expr: |-
          rank:training_lost:timestamp{cause!="torchrun", scope=""}
          unless on (cluster, namespace, run, slurm_job, rank) rank:training_victim:timestamp{scope=""}
          unless (
            rank:training_lost:timestamp{cause="vanished", scope=""} or rank:training_lost:timestamp{scope=""} - 1
          ) > on (cluster, namespace, run, slurm_job) group_left () min by (cluster, namespace, run, slurm_job) (
            (rank:training_lost:timestamp{cause="vanished", scope=""} + 120 or rank:training_lost:timestamp{scope=""})
            unless on (cluster, namespace, run, slurm_job, rank) rank:training_victim:timestamp{scope=""}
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
                rank:training_lost:timestamp{scope=""}
                or on (cluster, namespace, run, slurm_job, rank) topk by (cluster, namespace, run, slurm_job, rank) (1, rank:training_left:timestamp{scope=""})
                or on (cluster, namespace, run, slurm_job, rank) rank:training_state:live{scope=""}
              ) ^ 0
              * on (cluster, namespace, run, slurm_job, rank) group_left (kind, location) topk by (cluster, namespace, run, slurm_job, rank) (1,
                last_over_time(rank:training_blamed:timestamp{rank!="", scope=""}[30m])
                  >= on (cluster, namespace, run, slurm_job) group_left () max by (cluster, namespace, run, slurm_job) (
                    min by (cluster, namespace, run, slurm_job) (rank:training_lost:timestamp{scope=""} or on (cluster, namespace, run, slurm_job) rank:training_left:timestamp{scope=""})
                    or last_over_time(rank:training_blamed:timestamp{kind=~"failed|out_of_memory", scope=""}[30m])
                  )
              ) ^ 0,
              "cause", "hang", "kind", "hang"
            )
            or on (cluster, namespace, run, slurm_job) (
              (
                rank:training_first_lost:timestamp{cause!~"vanished|RuntimeError|Dist.*Error|SIGABRT|SIG(TERM|INT|HUP|QUIT|USR[12])|KeyboardInterrupt|exit code 1(30|43)", scope=""} ^ 0
                or on (cluster, namespace, run, slurm_job) label_replace(
                  (rank:training_lost:timestamp{scope=""} or on (cluster, namespace, run, slurm_job, rank) rank:training_state:live{scope=""}) ^ 0
                  * on (cluster, namespace, run, slurm_job, rank) group_left (location) topk by (cluster, namespace, run, slurm_job, rank) (1,
                    last_over_time(training_hotspot_ratio[5m]) == 1
                    or on (cluster, namespace, run, slurm_job, rank) last_over_time(rank:training_stuck:timestamp{scope=""}[30m]) ^ 0
                  )
                  and on (cluster, namespace, run, slurm_job, rank) max_over_time(rank:training_stuck:timestamp{scope=""}[30m]) + 60
                    >= on (cluster, namespace, run, slurm_job) group_left () min by (cluster, namespace, run, slurm_job) (rank:training_lost:timestamp{scope=""})
                  unless on (cluster, namespace, run, slurm_job, rank) (rank:training_victim:timestamp{scope=""} or rank:training_waiting:timestamp{scope=""})
                  unless on (cluster, namespace, run, slurm_job) (
                    rank:training_first_lost:timestamp{cause!~"vanished|RuntimeError|Dist.*Error|SIGABRT", scope=""}
                    or rank:training_first_lost:timestamp{cause="vanished", scope=""}
                      unless on (cluster, namespace, run, slurm_job, rank) max_over_time(rank:training_stuck:timestamp{scope=""}[30m]) + 60
                        >= on (cluster, namespace, run, slurm_job) group_left () min by (cluster, namespace, run, slurm_job) (rank:training_lost:timestamp{scope=""})
                  ),
                  "cause", "hang", "", ""
                )
                or on (cluster, namespace, run, slurm_job) 0 * rank:training_first_lost:timestamp{scope=""}
                or on (cluster, namespace, run, slurm_job) label_replace(rank:training_hang:suspect{scope=""}, "cause", "hang", "", "")
                  and on (cluster, namespace, run, slurm_job) rank:training_victim:timestamp{scope=""}
              )
              unless on (cluster, namespace, run, slurm_job) last_over_time(rank:training_blamed:timestamp{kind="hang", scope=""}[30m])
                >= on (cluster, namespace, run, slurm_job) group_left () min by (cluster, namespace, run, slurm_job) (rank:training_lost:timestamp{scope=""})
            )
          )

      # ---- Runs that start again and again ----

      # A launch begins. Rank 0 is starting and was not, or its steps have begun anew. Or a rank has failed since the last
      # evaluation, and either is running again or was never seen to run.
      - record: run:training_launch:timestamp
        expr: |-
          time() * label_replace(group by (cluster, namespace, run, team, owner, slurm_job) (
            (
              max_over_time(training_state{state="starting", rank="0"}[30s])
              or training_steps_total{rank="0"}
                unless training_steps_total{rank="0"}
                  >= last_over_time(training_steps_total{rank="0"}[5m] offset 30s)
            )
            unless ignoring (state) last_over_time(training_state{state="starting", rank="0"}[60000ms] offset 30s)
            or max_over_time(training_state{state="failed"}[30s])
              and on (cluster, namespace, run, slurm_job, rank) training_state{state="starting"}
            or max_over_time(training_state{state="failed"}[30s])
              unless on (cluster, namespace, run, slurm_job, rank) training_state offset 30s
          ), "array_task", "$1", "slurm_job", "[^_.]*(_[0-9]+)?.*")

      # A launch shows that the run is in no loop. It trains for long enough, idles, finishes or is told to stop. Or its script
      # gives it another name. Or it goes without a word outside Kubernetes, where an older agent waits for no scrape to finish.
      - record: run:training_success:timestamp
        expr: |-
          time() * group by (cluster, namespace, run, slurm_job) (
            training_step_duration_seconds_sum{rank="0"} >= 1800
              and training_steps_total{rank="0"} > 1
            or (
              run:training_finished:timestamp{scope=""}
              or training_state{state="idle", rank="0"}
              or last_over_time(training_state{state="starting", rank="0", instance!=""}[2m])
                and ignoring (run, state) training_state{rank="0"}
                unless ignoring (state) training_state{rank="0"}
              or rank:training_failed:timestamp{cause=~"SIG(TERM|INT|HUP|QUIT|USR[12])|KeyboardInterrupt|exit code 1(30|43)", scope=""}
              or max_over_time(training_steps_total{rank="0", namespace=""}[60000ms]) > 0
                unless training_steps_total{rank="0"} == max_over_time(training_steps_total{rank="0"}[60000ms])
                unless last_over_time(training_quiet_seconds{rank="0"}[2m])
            )
            unless on (cluster, namespace, run, slurm_job) (
              max_over_time(training_failure{cause!~"SIG(TERM|INT|HUP|QUIT|USR[12])|KeyboardInterrupt|exit code 1(30|43)"}[5m])
              or last_over_time(run:training_hung:state{scope=""}[5m])
            )
          )

      # The launches since then, of which one in 60000ms counts. A new Slurm job goes on from the count of one that has gone.
      - record: run:training_launches:count
        expr: |-
          (
            (
              run:training_launches:count{scope=""} == run:training_launches:count{scope=""} offset 60000ms
              and on (cluster, namespace, run, slurm_job) run:training_launch:timestamp{scope=""}
            ) + 1
            or on (cluster, namespace, run, slurm_job) run:training_launches:count{scope=""}
            or on (cluster, namespace, run, slurm_job) run:training_launch:timestamp{scope=""} ^ 0 + on (cluster, namespace, run, team, owner, array_task) group_left () max by (cluster, namespace, run, team, owner, array_task) (
              last_over_time(run:training_launches:count{slurm_job!="", scope=""}[2m])
              and on (cluster, namespace, run, slurm_job) last_over_time(rank:training_lost:timestamp{scope=""}[2m])
            )
            or on (cluster, namespace, run, slurm_job) run:training_launch:timestamp{scope=""} ^ 0
          )
          and on (cluster, namespace, run, slurm_job) (
            run:training_launch:timestamp{scope=""}
            or last_over_time(run:training_state:ranks{scope=""}[2m])
            or rank:training_lost:timestamp{scope=""}
            or run:training_broken:ranks{scope=""}
          )
          unless on (cluster, namespace, run, slurm_job) run:training_success:timestamp{scope=""}

      # ---- A loss that is not finite ----

      # How many of a run's ranks have a finite loss.
      - record: run:training_finite_loss:ranks
        expr: |-
          count by (cluster, namespace, run, slurm_job) (abs(training_loss) < Inf)

      # The runs that have diverged. The agent says so, or a rank has had no finite loss for 2m, and a step in that time.
      # VictoriaMetrics stores no NaN, and gives none for 0 / 0. There it shows as a loss that is gone while the steps go on.
      - record: run:training_diverged:timestamp
        expr: |-
          time() * group by (cluster, namespace, run, slurm_job) (
            training_verdict{kind="diverged"}
            or (
              (abs(min_over_time(training_loss[2m])) < bool Inf) == 0
                and (abs(max_over_time(training_loss[2m])) < bool Inf) == 0
                and training_loss
              or training_steps_total{rank="0"} > 0
                unless on () vector(0) / 0
                and on (cluster, namespace, run, slurm_job) (last_over_time(run:training_finite_loss:ranks{scope=""}[7200s]) or run:training_diverged:timestamp{scope=""})
                unless on (cluster, namespace, run, slurm_job) count_over_time(training_loss[2m])
            )
            and on (cluster, namespace, run, slurm_job) (changes(training_steps_total[2m]) > 0 or run:training_diverged:timestamp{scope=""})
          )

      # ---- Incidents: what is wrong with a run, whose fault it is, and how much it matters ----

      # What is at stake: the run's GPUs, times the hours that this launch has trained, and one more for somebody to mend it.
      - record: run:training_stake:gpu_hours
        expr: |-
          sum by (cluster, namespace, run, slurm_job) (pod:training_gpus:held{scope=""}) * on (cluster, namespace, run, slurm_job) (
            1 + max by (cluster, namespace, run, slurm_job) (training_step_duration_seconds_sum{rank="0"}) / 3600
            or on (cluster, namespace, run, slurm_job) group by (cluster, namespace, run, slurm_job) (pod:training_gpus:held{scope=""})
          )

      # How many ranks on each node are running, have just left or are lost.
      - record: run:training_known:ranks
        expr: |-
          count by (cluster, namespace, run, slurm_job, node) (
            rank:training_state:live{scope=""}
            or on (cluster, namespace, run, slurm_job, rank) (rank:training_lost:timestamp{scope=""} or on (cluster, namespace, run, slurm_job, rank) topk by (cluster, namespace, run, slurm_job, rank) (1, rank:training_left:timestamp{scope=""}))
          )

      # What is wrong with a run. The first paragraph that holds wins. A hang or a divergence stays what it is when the ranks die
      # of it, until the run is back. A failure is a hang if the ranks' last words tell of one, however soon it timed out. It
      # waits 60000ms for those words, unless an agent has named a hang's culprit. Ranks that only vanish while the steps
      # go on may just be out of reach, and it waits 8m for those.
      - record: run:training_trouble:info
        expr: |-
          topk by (cluster, namespace, run, slurm_job) (1, group by (cluster, namespace, run, slurm_job, verdict, cause, state) (
            label_replace(run:training_launches:count{scope=""} > 3, "verdict", "restarting", "", "")
            and on (cluster, namespace, run, slurm_job) (
              last_over_time(run:training_labels:info{muted_alerts!~".*TrainingRestartLoop.*", scope=""}[7200s])
              or rank:training_lost:timestamp{muted_alerts!~".*TrainingRestartLoop.*", scope=""}
            )

            or on (cluster, namespace, run, slurm_job) run:training_trouble:info{verdict="stalled", scope=""}
            and on (cluster, namespace, run, slurm_job) (
              rank:training_lost:timestamp{scope=""}
              or run:training_broken:ranks{scope=""}
              or last_over_time(run:training_hung:state{scope=""}[60000ms])
              or last_over_time(run:training_hung:state{scope=""}[5m]) and on (cluster, namespace, run, slurm_job) rank:training_left:timestamp{scope=""}
                unless on (cluster, namespace, run, slurm_job) run:training_finished:timestamp{scope=""}
            )
            unless on (cluster, namespace, run, slurm_job) (run:training_incident:timestamp{scope=""} unless run:training_incident:timestamp{muted_alerts!~".*TrainingStalled.*", scope=""})

            or on (cluster, namespace, run, slurm_job) run:training_incident:timestamp{verdict="diverged", muted_alerts!~".*TrainingLossNotFinite.*", scope=""}
            and on (cluster, namespace, run, slurm_job) (rank:training_lost:timestamp{scope=""} or run:training_broken:ranks{scope=""} or run:training_hung:state{scope=""})

            or on (cluster, namespace, run, slurm_job) (
              label_replace(label_replace(
                rank:training_failure:suspect{cause="hang", muted_alerts!~".*TrainingStalled.*", scope=""}
                or last_over_time(rank:training_blamed:timestamp{kind="hang", rank="", scope=""}[30m])
                  >= on (cluster, namespace, run, slurm_job) group_left () min by (cluster, namespace, run, slurm_job) (rank:training_lost:timestamp{muted_alerts!~".*TrainingStalled.*", scope=""})
                  unless on (cluster, namespace, run, slurm_job) rank:training_failure:suspect{scope=""},
                "verdict", "stalled", "", ""
              ), "cause", "hang", "", "")
              unless on (cluster, namespace, run, slurm_job) ALERTS{alertname="TrainingRankLost", alertstate="firing", scope=""}
              or on (cluster, namespace, run, slurm_job) label_replace(
                rank:training_first_lost:timestamp{cause!="vanished", scope=""}
                or on (cluster, namespace, run, slurm_job) rank:training_first_lost:timestamp{scope=""}
                or on (cluster, namespace, run, slurm_job) rank:training_lost:timestamp{scope=""},
                "verdict", "failed", "", ""
              )
            )
            and on (cluster, namespace, run, slurm_job) (
              run:training_broken:ranks{scope=""} and run:training_broken:ranks{scope=""} offset 60000ms
              or rank:training_failure:suspect{cause="hang", scope=""} and on (cluster, namespace, run, slurm_job) max_over_time(training_victim[2m])
            )
            unless on (cluster, namespace, run, slurm_job) (
              run:training_step_late:seconds{scope=""} < 60
              and on (cluster, namespace, run, slurm_job) time() - min by (cluster, namespace, run, slurm_job) (rank:training_lost:timestamp{scope=""}) < 480
              unless on (cluster, namespace, run, slurm_job) rank:training_lost:timestamp{cause!="vanished", scope=""}
              unless on (cluster, namespace, run, slurm_job) run:training_incident:timestamp{verdict="failed", scope=""}
            )

            or on (cluster, namespace, run, slurm_job) label_replace(label_replace(
              run:training_hung:state{state="starting", scope=""}
              or run:training_hung:state{scope=""} unless on (cluster, namespace, run, slurm_job) rank:training_lost:timestamp{scope=""},
              "verdict", "stalled", "", ""
            ), "cause", "hang", "", "")

            or on (cluster, namespace, run, slurm_job) label_replace(
              run:training_diverged:timestamp{scope=""}
              or last_over_time(run:training_diverged:timestamp{scope=""}[2m])
                unless on (cluster, namespace, run, slurm_job) run:training_finite_loss:ranks{scope=""},
              "verdict", "diverged", "", ""
            )

            or on (cluster, namespace, run, slurm_job) label_replace(
              max by (cluster, namespace, run, slurm_job) (rank:training_lost:timestamp{scope=""} and rank:training_lost:timestamp{scope=""} offset 60000ms),
              "verdict", "vanished", "", ""
            )
            and on (cluster, namespace, run, slurm_job) max_over_time(run:training_window:rate{of="steps", scope=""}[7200s]) > 0
            unless on (cluster, namespace, run, slurm_job) (
              run:training_broken:ranks{scope=""}
              or last_over_time(run:training_state:ranks{state!~"starting|idle|finished|failed", scope=""}[60000ms])
            )
          ))

      # The suspects for each kind of trouble.
      - record: rank:training_trouble:suspect
        expr: |-
          label_replace(
            label_replace(rank:training_hang:suspect{scope=""}, "cause", "hang", "", "")
              or on (cluster, namespace, run, slurm_job) rank:training_failure:suspect{cause="hang", scope=""},
            "verdict", "stalled", "", ""
          )
          or label_replace(rank:training_failure:suspect{scope=""}, "verdict", "failed", "", "")
          or label_replace(
            group without (state) (rank:training_state:live{scope=""} and on (cluster, namespace, run, slurm_job, rank) label_replace(
              group by (cluster, namespace, run, slurm_job, culprit) (training_verdict{kind="diverged", culprit!=""}), "rank", "$1", "culprit", "(.+)"
            )),
            "verdict", "diverged", "", ""
          )

      # The incident, with the time as its value. It keeps its labels, since an alert whose labels change is sent again. Only
      # until its alert fires does it follow new evidence. It names a lone suspect, or up to four with evidence against them if that
      # is not all ranks. Or else it names the one node of several that has all the suspects, or else nobody.
      - record: run:training_incident:timestamp
        expr: |-
          time() * group without (scope) (
            run:training_incident:timestamp{scope=""} and on (cluster, namespace, run, slurm_job, verdict) run:training_trouble:info{scope=""}
            unless (
              run:training_incident:timestamp{scope=""} and on (cluster, namespace, run, slurm_job, verdict) rank:training_trouble:suspect{scope=""} == 1
              and on (cluster, namespace, run, slurm_job, verdict) (
                rank:training_trouble:suspect{scope=""} == 1 unless on (cluster, namespace, run, slurm_job, rank, verdict) run:training_incident:timestamp{scope=""}
                or run:training_incident:timestamp{scope=""} unless on (cluster, namespace, run, slurm_job, rank, verdict) rank:training_trouble:suspect{scope=""} == 1
                or run:training_incident:timestamp{location="", scope=""} and on (cluster, namespace, run, slurm_job, rank, verdict) rank:training_trouble:suspect{location!="", scope=""}
              )
              and on (cluster, namespace, run, slurm_job) run:training_known:ranks{scope=""}
              unless on (cluster, namespace, run, slurm_job) ALERTS{alertname=~"Training(Stalled|RankLost|LossNotFinite)", alertstate="firing", scope=""}
            )

            or on (cluster, namespace, run, slurm_job) (
              rank:training_trouble:suspect{scope=""}
              and on (cluster, namespace, run, slurm_job, verdict) run:training_trouble:info{scope=""}
              and on (cluster, namespace, run, slurm_job, verdict) (
                count by (cluster, namespace, run, slurm_job, verdict) (rank:training_trouble:suspect{scope=""} == 1) <= 4
                  < on (cluster, namespace, run, slurm_job) group_left () clamp_min(sum by (cluster, namespace, run, slurm_job) (run:training_known:ranks{scope=""}), 2)
                or count by (cluster, namespace, run, slurm_job, verdict) (rank:training_trouble:suspect{scope=""} == 0) == 1 unless on (cluster, namespace, run, slurm_job) (
                  sum by (cluster, namespace, run, slurm_job) (run:training_known:ranks{scope=""}) == 1 and on (cluster, namespace, run, slurm_job) training_world_size > 1
                )
              )

              or on (cluster, namespace, run, slurm_job) topk by (cluster, namespace, run, slurm_job) (1,
                group without (rank, pod, state, cause, location, verdict) (
                  rank:training_trouble:suspect{node!="", scope=""} and on (cluster, namespace, run, slurm_job, verdict) (
                    count by (cluster, namespace, run, slurm_job, verdict) (count by (cluster, namespace, run, slurm_job, verdict, node) (rank:training_trouble:suspect{scope=""})) == 1
                    and on (cluster, namespace, run, slurm_job, verdict) run:training_trouble:info{scope=""}
                    and on (cluster, namespace, run, slurm_job) count by (cluster, namespace, run, slurm_job) (run:training_known:ranks{scope=""}) > 1
                  )
                )
                or on (cluster, namespace, run, slurm_job) run:training_labels:info{scope=""}
                or on (cluster, namespace, run, slurm_job) group without (rank, node, pod, cause) (rank:training_lost:timestamp{scope=""})
              )
              * on (cluster, namespace, run, slurm_job) group_left (verdict, cause, state) run:training_trouble:info{scope=""}
            )
            * on (cluster, namespace, run, slurm_job) group_left (severity) (
              label_replace(
                (
                  (
                    run:training_trouble:info{verdict="restarting", scope=""}
                      * on (cluster, namespace, run) group_left () max by (cluster, namespace, run) (max_over_time(run:training_stake:gpu_hours{scope=""}[7200s]))
                    or on (cluster, namespace, run, slurm_job) max_over_time(run:training_stake:gpu_hours{scope=""}[30m])
                  )
                  unless on (cluster, namespace, run) (
                    last_over_time(run:training_device:ranks{of="cpu", scope=""}[30m])
                    unless on (cluster, namespace, run) last_over_time(run:training_device:ranks{of="gpu", scope=""}[30m])
                  )
                  or on (cluster, namespace, run, slurm_job) 0 * run:training_trouble:info{scope=""}
                ) >= 8
                unless on (cluster, namespace, run, slurm_job) run:training_trouble:info{verdict="vanished", scope=""},
                "severity", "critical", "", ""
              )
              or on (cluster, namespace, run, slurm_job) label_replace(run:training_trouble:info{scope=""}, "severity", "warning", "", "")
            )
          )

      # ---- What sets one rank apart from the others ----

      # A rank's shares of its wall time: in three phases if it had any, and `waiting` for other ranks. `steps` is its steps a second.
      # One rule holds them all, so that the next three are made of readings from the same moment. It uses delta(), since
      # rate() reads a counter that was 0 a little low, and a first long checkpoint is nearly all of its window.
      - record: rank:training_time:ratio
        expr: |-
          max without (job, instance, container, endpoint, prometheus_replica, scope) (
            (
              delta(training_phase_seconds_total{phase=~"data|eval|checkpoint"}[5m]) > 0
              or label_replace(delta(training_sync_wait_seconds_total[5m]), "phase", "waiting", "", "")
              or label_replace(delta(training_steps_total[5m]), "phase", "steps", "", "")
            )
            / ignoring (phase) group_left () (delta(training_step_duration_seconds_sum[5m]) > 0)
          )

      # The seconds that a step takes without evaluation and checkpoints, on the rank where that is least. Where one rank
      # saves alone, the others wait for it, and would count that time as training.
      - record: run:training_step:seconds
        expr: |-
          min by (cluster, namespace, run, slurm_job) (
            (1 - sum without (phase) (rank:training_time:ratio{phase=~"eval|checkpoint", scope=""}))
            / ignoring (phase) (rank:training_time:ratio{phase="steps", scope=""} > 0) > 0
          )
          or 1 / max by (cluster, namespace, run, slurm_job) (rank:training_time:ratio{phase="steps", scope=""} > 0)

      # The share of its training time that a rank waits for batches. Where the window holds no such wait, as between two
      # long steps, the agent's own gauge stands in, which holds the share of the last step.
      - record: rank:training_data_wait:ratio
        expr: |-
          max without (phase, job, instance, container, endpoint, prometheus_replica, scope) (
            rank:training_time:ratio{phase="data", scope=""}
              / ignoring (phase) (1 - sum without (phase) (rank:training_time:ratio{phase=~"eval|checkpoint", scope=""}) > 0)
            or on (cluster, namespace, run, slurm_job, rank) rank:training_time:ratio{phase="data", scope=""}
            or on (cluster, namespace, run, slurm_job, rank) (training_data_wait_ratio and on (cluster, namespace, run, slurm_job) run:training_work:rate{of="steps", scope=""} > 0)
          )

      # The share of its time that a rank waits for others. One that evaluates or saves for them is not slow, so that time
      # counts as waiting. The agent's gauge stands in where steps are long, and where waits are timed in only some steps
      # and have no counter. A run whose waits are unknown is left out. So are the stages of a pipeline, which wait unequally.
      - record: rank:training_slack:ratio
        expr: |-
          sum without (phase, scope) (
            rank:training_time:ratio{phase="waiting", scope=""}
            or on (cluster, namespace, run, slurm_job, rank) max without (part, job, instance, container, endpoint, prometheus_replica, scope) (training_wait_ratio{part="communication"})
            or rank:training_time:ratio{phase=~"eval|checkpoint", scope=""} and on (cluster, namespace, run, slurm_job) (
              rank:training_time:ratio{phase="waiting", rank="0", scope=""} or training_wait_ratio{rank="0"}
            )
          )
          and on (cluster, namespace, run, slurm_job) run:training_work:rate{of="steps", scope=""} > 0
          unless on (cluster, namespace, run, slurm_job, rank) training_wait_ratio{part="bubble"}

      # How much more the others wait than this rank. It is held against the half of the ranks that wait most, so that a
      # slow node of two stands out as one slow rank does.
      - record: rank:training_lag:ratio
        expr: |-
          avg by (cluster, namespace, run, slurm_job) (
            rank:training_slack:ratio{scope=""} >= on (cluster, namespace, run, slurm_job) group_left () quantile by (cluster, namespace, run, slurm_job) (0.5, rank:training_slack:ratio{scope=""})
          )
          - on (cluster, namespace, run, slurm_job) group_right () rank:training_slack:ratio{scope=""}

      # The slowest rank of each run.
      - record: rank:training_lag:highest
        expr: |-
          max by (cluster, namespace, run, slurm_job, rank) (topk by (cluster, namespace, run, slurm_job) (1, rank:training_lag:ratio{scope=""}))

      # The share of the time that a GPU is throttled, if it ever is.
      - record: rank:training_gpu_throttled:ratio
        expr: |-
          max without (job, instance, container, endpoint, prometheus_replica, scope) (
            avg_over_time(training_gpu_throttled{reason=~"thermal|hardware|power_brake"}[5m]) > 0
          )

      # ---- A run's own baseline, and why its MFU fell below that ----

      # A 1 whose label `since` is the time at which a run of this name last finished, or 0. A restart keeps it, and with it
      # the baseline. A new job that takes the name of a finished one gets a new `since`, and starts afresh.
      - record: run:training_job:since
        expr: |-
          count_values by (cluster, namespace, run, slurm_job) ("since",
            max_over_time(run:training_finished:timestamp{scope=""}[1d]) or on (cluster, namespace, run, slurm_job) 0 * run:training_labels:info{scope=""}
          )
          and on (cluster, namespace, run, slurm_job) run:training_labels:info{scope=""}

      # The readings that the baseline is made of. Those of the warm-up stay out. So do those of a drop, or the baseline
      # would sink to meet them. This rule and the next are the only ones that feed each other.
      - record: run:training_mfu_healthy:ratio
        expr: |-
          (
            run:training_mfu_between_pauses:ratio{scope=""}
            and on (cluster, namespace, run, slurm_job) run:training_mfu:ratio{scope=""} offset 5m
            unless on (cluster, namespace, run, slurm_job) last_over_time(run:training_finished:timestamp{scope=""}[5m])
            unless run:training_mfu_between_pauses:ratio{scope=""} < (1 - 0.15) * run:training_mfu_baseline:ratio{scope=""}
            unless on (cluster, namespace, run, slurm_job) ALERTS{alertname="TrainingMFUDrop", alertstate="firing", scope=""}
          ) * on (cluster, namespace, run, slurm_job) group_left (since) run:training_job:since{scope=""}

      # Their median, once there are five.
      - record: run:training_mfu_baseline:ratio
        expr: |-
          max by (cluster, namespace, run, slurm_job) (
            quantile_over_time(0.5, run:training_mfu_healthy:ratio{scope=""}[2h])
            and count_over_time(run:training_mfu_healthy:ratio{scope=""}[2h]) >= 5
            and on (cluster, namespace, run, slurm_job, since) run:training_job:since{scope=""}
          )

      # How large each possible cause of a drop is now, evaluation and checkpoints apart.
      - record: run:training_cause:ratio
        expr: |-
          sum by (cluster, namespace, run, slurm_job, cause) (label_replace(run:training_peak:ratio{part!~"useful|eval|checkpoint", scope=""} != 0, "cause", "$1", "part", "(.+)"))
            / on (cluster, namespace, run, slurm_job) group_left () (sum by (cluster, namespace, run, slurm_job) (run:training_peak:ratio{part!~"eval|checkpoint", scope=""}) > 0)
          or label_replace(max by (cluster, namespace, run, slurm_job) (rank:training_lag:highest{scope=""}), "cause", "straggler", "", "")
          or label_replace(
            max by (cluster, namespace, run, slurm_job) (rank:training_gpu_throttled:ratio{scope=""}) or on (cluster, namespace, run, slurm_job) 0 * run:training_mfu:ratio{scope=""},
            "cause", "throttling", "", ""
          )

      # The same, only while the run is healthy.
      - record: run:training_cause_healthy:ratio
        expr: |-
          run:training_cause:ratio{scope=""}
          * on (cluster, namespace, run, slurm_job) group_left (since) topk by (cluster, namespace, run, slurm_job) (1, group by (cluster, namespace, run, slurm_job, since) (run:training_mfu_healthy:ratio{scope=""}))

      # For the runs whose MFU is down, how much each cause has grown. One that is new has grown by all of its size.
      - record: run:training_cause:growth
        expr: |-
          (
            run:training_cause:ratio{scope=""} - on (cluster, namespace, run, slurm_job, cause) max by (cluster, namespace, run, slurm_job, cause) (
              quantile_over_time(0.5, run:training_cause_healthy:ratio{scope=""}[2h])
              and on (cluster, namespace, run, slurm_job, since) run:training_job:since{scope=""}
            )
            or on (cluster, namespace, run, slurm_job, cause) run:training_cause:ratio{scope=""}
          )
          and on (cluster, namespace, run, slurm_job) run:training_mfu_between_pauses:ratio{scope=""} < (1 - 0.15 / 2) * run:training_mfu_baseline:ratio{scope=""}

      # The likeliest cause, with the time as its value, so that the latest can be looked up during a pause.
      # A throttled GPU also makes a straggler, and either swells `rest`, so the first of these three lines that holds wins.
      # A tenth of the time costs a tenth of the MFU, but wasted FLOPs come wholly out of it, so those are scaled to match.
      - record: run:training_drop_cause:timestamp
        expr: |-
          time() * group by (cluster, namespace, run, slurm_job, rank, cause) (
            topk by (cluster, namespace, run, slurm_job) (1, rank:training_gpu_throttled:ratio{scope=""})
              * on (cluster, namespace, run, slurm_job) group_left (cause) (run:training_cause:growth{cause="throttling", scope=""} > 0.5)
            or on (cluster, namespace, run, slurm_job) rank:training_lag:highest{scope=""}
              * on (cluster, namespace, run, slurm_job) group_left (cause) (run:training_cause:growth{cause="straggler", scope=""} > 0.15 / 2)
            or on (cluster, namespace, run, slurm_job) topk by (cluster, namespace, run, slurm_job) (1,
              run:training_cause:growth{cause=~"padding|recomputation", scope=""}
                / on (cluster, namespace, run, slurm_job) group_left () (run:training_mfu_baseline:ratio{scope=""} > 0) > 0
              or run:training_cause:growth{cause!~"throttling|straggler", scope=""} > 0
            )
          )

      # ---- Alerts ----

      # A rank waits for its data loader.
      - alert: TrainingDataStarved
        expr: |-
          rank:training_data_wait:ratio{muted_alerts!~".*TrainingDataStarved.*", scope=""} > 0.2
          and on (cluster, namespace, run, slurm_job) run:training_labels:info{scope=""}
        for: 10m
        labels: {"severity":"warning"}
        annotations:
          summary: >-
            Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} is waiting for data
          description: >-
            Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} spends {{ $value | humanizePercentage }}
            of its training time waiting for its data loader.
          dashboard_url: >-
            /d/mfu-run?var-run={{ urlquery $labels.run }}
            {{- with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
            {{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}
            {{- with $labels.slurm_job }}&var-slurm_job={{ urlquery . }}{{ end }}

      # A GPU's clock is held down for much of the time.
      - alert: TrainingGPUThrottled
        expr: |-
          rank:training_gpu_throttled:ratio{muted_alerts!~".*TrainingGPUThrottled.*", scope=""} > 0.5
          and on (cluster, namespace, run, slurm_job) run:training_labels:info{scope=""}
        for: 7m
        labels: {"severity":"warning"}
        annotations:
          summary: >-
            Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has a throttled GPU
          description: >-
            Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} runs on {{ $labels.gpu_uuid }},
            which is throttled ({{ $labels.reason }}) {{ $value | humanizePercentage }} of the time.
          dashboard_url: >-
            /d/mfu-run?var-run={{ urlquery $labels.run }}
            {{- with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
            {{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}
            {{- with $labels.slurm_job }}&var-slurm_job={{ urlquery . }}{{ end }}

      # The run's loss is NaN or infinite, and stays so. It stands when the run dies of that.
      - alert: TrainingLossNotFinite
        expr: |-
          group without (verdict) (run:training_incident:timestamp{verdict="diverged", muted_alerts!~".*TrainingLossNotFinite.*", scope=""})
        for: 3m
        labels: {"severity":"{{ $labels.severity }}"}
        annotations:
          summary: >-
            The loss of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} is not finite
          description: >-
            The loss of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has been NaN or infinite for over 3m, so it learns nothing.
            {{- if $labels.rank }} It began{{ with $labels.rank }} on rank {{ . }}{{ with $labels.node }} (node {{ . }}){{ end }}{{ else }}{{ with $labels.node }} on node {{ . }}{{ end }}{{ end }}.{{ end }} The job's log says at which step.
          dashboard_url: >-
            /d/mfu-run?var-run={{ urlquery $labels.run }}
            {{- with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
            {{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}
            {{- with $labels.slurm_job }}&var-slurm_job={{ urlquery . }}{{ end }}

      # The run's MFU, evaluation and checkpoints apart, is well below its own baseline. Once this fires, it takes a lasting
      # recovery by half to end it. Neither noise nor a pause with no reading does.
      - alert: TrainingMFUDrop
        expr: |-
          (
            run:training_mfu_between_pauses:ratio{scope=""} < (1 - 0.15) * run:training_mfu_baseline:ratio{scope=""}
            or (
              last_over_time(run:training_mfu_between_pauses:ratio{scope=""}[2h])
              and on (cluster, namespace, run, slurm_job) ALERTS{alertname="TrainingMFUDrop", alertstate="firing", scope=""}
              and run:training_mfu_baseline:ratio{scope=""}
              unless min_over_time(run:training_mfu_between_pauses:ratio{scope=""}[2m])
                >= (1 - 0.15 / 2) * run:training_mfu_baseline:ratio{scope=""}
            )
          )
          * on (cluster, namespace, run, slurm_job) group_right () run:training_labels:info{muted_alerts!~".*TrainingMFUDrop.*", scope=""}
        for: 7m
        labels: {"severity":"warning"}
        annotations:
          summary: >-
            MFU of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} fell to {{ $value | humanizePercentage }}
          description: >-
            {{ $run := printf "cluster=%q, namespace=%q, run=%q, slurm_job=%q" $labels.cluster $labels.namespace $labels.run $labels.slurm_job -}}
            MFU of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} fell from
            {{ with printf `run:training_mfu_baseline:ratio{%s, scope=""}` $run | query -}}
            {{ first . | value | humanizePercentage }}{{ else }}unknown{{ end }}
            to {{ $value | humanizePercentage }}, evaluation and checkpoints apart. Likeliest cause:
            {{ with printf `topk(1, max_over_time(run:training_drop_cause:timestamp{%s, scope=""}[2h]))` $run | query -}}
            {{ first . | label "cause" }} {{ with first . | label "rank" }}on rank {{ . }}{{ else }}across its ranks{{ end -}}
            {{ else }}unknown{{ end }}.
            {{- with printf `topk(1, training_hotspot_ratio{%s})` $run | query }}
            On rank {{ first . | label "rank" }}, {{ first . | label "location" }} has gained
            {{ first . | value | humanizePercentage }} of the time.{{ end }}
          cause: >-
            {{ $run := printf "cluster=%q, namespace=%q, run=%q, slurm_job=%q" $labels.cluster $labels.namespace $labels.run $labels.slurm_job -}}
            {{ with printf `topk(1, max_over_time(run:training_drop_cause:timestamp{%s, scope=""}[2h]))` $run | query -}}
            {{ first . | label "cause" }} {{ with first . | label "rank" }}on rank {{ . }}{{ else }}across its ranks{{ end -}}
            {{ else }}unknown{{ end }}
          dashboard_url: >-
            /d/mfu-run?var-run={{ urlquery $labels.run }}
            {{- with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
            {{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}
            {{- with $labels.slurm_job }}&var-slurm_job={{ urlquery . }}{{ end }}

      # A rank reports more than its device can do. FP8 can exceed a bf16 peak, and the agent then says that it is plausible.
      - alert: TrainingMFUImplausible
        expr: |-
          max without (job, instance, container, endpoint, prometheus_replica, scope) (
            training_mfu_ratio{muted_alerts!~".*TrainingMFUImplausible.*"} > 1 unless training_mfu_implausible == 0
          )
        for: 7m
        labels: {"severity":"warning"}
        annotations:
          summary: >-
            Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} reports an impossible MFU
          description: >-
            Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} reports an MFU of {{ $value | humanizePercentage }}.
            Its peak, its FLOP count or its parallel layout is wrong.
          dashboard_url: >-
            /d/mfu-run?var-run={{ urlquery $labels.run }}
            {{- with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
            {{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}
            {{- with $labels.slurm_job }}&var-slurm_job={{ urlquery . }}{{ end }}

      # The run's MFU, evaluation and checkpoints apart, is under its floor. That is the run's own option `mfu_floor`, or
      # else the floor for all runs, where 0 is none.
      - alert: TrainingMFULow
        expr: |-
          (
            run:training_mfu_between_pauses:ratio{scope=""} < on (cluster, namespace, run, slurm_job) (
              max by (cluster, namespace, run, slurm_job) (training_mfu_floor_ratio)
              or 0 * group by (cluster, namespace, run, slurm_job) (run:training_labels:info{scope=""})
            )
          )
          * on (cluster, namespace, run, slurm_job) group_right () run:training_labels:info{muted_alerts!~".*TrainingMFULow.*", scope=""}
        for: 15m
        labels: {"severity":"warning"}
        annotations:
          summary: >-
            MFU of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} is only {{ $value | humanizePercentage }}
          description: >-
            {{ $run := printf "cluster=%q, namespace=%q, run=%q, slurm_job=%q" $labels.cluster $labels.namespace $labels.run $labels.slurm_job -}}
            MFU over all ranks of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} is {{ $value | humanizePercentage }},
            evaluation and checkpoints apart. The floor is
            {{ with printf `max(training_mfu_floor_ratio{%s}) or vector(0)` $run | query -}}
            {{ first . | value | humanizePercentage }}{{ end }}.
          dashboard_url: >-
            /d/mfu-run?var-run={{ urlquery $labels.run }}
            {{- with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
            {{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}
            {{- with $labels.slurm_job }}&var-slurm_job={{ urlquery . }}{{ end }}

      # The agent cannot work out the run's MFU, so the alerts on MFU cannot fire. The value is the number of such ranks.
      - alert: TrainingMFUUnavailable
        expr: |-
          topk by (cluster, namespace, run, slurm_job, reason) (1, count without (rank, node, pod, job, instance, container, endpoint, prometheus_replica, scope) (
            training_mfu_unavailable{reason!~"warming_up|idle", muted_alerts!~".*TrainingMFUUnavailable.*"} == 1
          ))
        for: 10m
        labels: {"severity":"warning"}
        annotations:
          summary: >-
            MFU of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} cannot be worked out: {{ $labels.reason }}
          description: >-
            {{ $run := printf "cluster=%q, namespace=%q, run=%q, slurm_job=%q" $labels.cluster $labels.namespace $labels.run $labels.slurm_job -}}
            MFU of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} is absent on {{ $value }} rank(s)
            {{- with printf `training_mfu_unavailable{%s, reason=%q}` $run $labels.reason | query -}}
            , such as rank {{ first . | label "rank" }}{{ end }}, because of {{ $labels.reason }}. The job's log says what to set.
          dashboard_url: >-
            /d/mfu-run?var-run={{ urlquery $labels.run }}
            {{- with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
            {{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}
            {{- with $labels.slurm_job }}&var-slurm_job={{ urlquery . }}{{ end }}

      # The run has failed. It has not come back in 8m, or its other ranks hang.
      - alert: TrainingRankLost
        expr: |-
          group without (verdict) (run:training_incident:timestamp{verdict="failed", muted_alerts!~".*TrainingRankLost.*", scope=""})
          and on (cluster, namespace, run, slurm_job) (
            time() - rank:training_lost:timestamp{scope=""} >= 480
            or run:training_hung:state{scope=""} and on (cluster, namespace, run, slurm_job) time() - rank:training_lost:timestamp{scope=""} >= 180
            or ALERTS{alertname="TrainingRankLost", alertstate="firing", scope=""}
          )
        labels: {"severity":"{{ $labels.severity }}"}
        annotations:
          summary: >-
            {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has failed{{ with $labels.rank }} on rank {{ . }}{{ with $labels.node }} (node {{ . }}){{ end }}{{ else }}{{ with $labels.node }} on node {{ . }}{{ end }}{{ end }}
          description: >-
            {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} {{ if eq $labels.cause "vanished" }}lost a process without a word{{ else }}failed ({{ $labels.cause }}){{ end -}}
            {{ with $labels.rank }} on rank {{ . }}{{ with $labels.node }} (node {{ . }}){{ end }}{{ else }}{{ with $labels.node }} on node {{ . }}{{ end }}{{ end }}{{ with $labels.location }}, at {{ . }}{{ end }}, and has not come back.
            {{- if not (or $labels.rank $labels.node) }} The evidence singles out no rank.{{ end }}
          cause: >-
            {{ $labels.cause }}
          dashboard_url: >-
            /d/mfu-run?var-run={{ urlquery $labels.run }}
            {{- with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
            {{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}
            {{- with $labels.slurm_job }}&var-slurm_job={{ urlquery . }}{{ end }}

      # The run starts again and again, and gets nowhere. The alert names no Slurm job, since that can change with each start.
      # It is held over the gap between two, with the labels that it was sent with.
      - alert: TrainingRestartLoop
        expr: |-
          topk by (cluster, namespace, run, team, owner) (1,
            group without (alertname, alertstate, alertgroup, verdict) (ALERTS{alertname="TrainingRestartLoop", alertstate="firing", scope=""})
            or on (cluster, namespace, run, team, owner) group without (verdict, slurm_job) (run:training_incident:timestamp{verdict="restarting", scope=""})
          )
          and on (cluster, namespace, run, team, owner) last_over_time(run:training_incident:timestamp{verdict="restarting", muted_alerts!~".*TrainingRestartLoop.*", scope=""}[2m])
        labels: {"severity":"{{ $labels.severity }}"}
        annotations:
          summary: >-
            {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} keeps restarting
          description: >-
            {{ $name := printf "cluster=%q, namespace=%q, run=%q" $labels.cluster $labels.namespace $labels.run -}}
            {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has been restarted 3 times or more, and no launch has trained for 30m.
            {{- with printf `topk(1, max_over_time(run:training_incident:timestamp{%s, cause!="", scope=""}[7200s]))` $name | query }}
            An earlier launch ended by {{ first . | label "cause" }}{{ with first . | label "rank" }} on rank {{ . }}{{ end }}
            {{- with first . | label "node" }} (node {{ . }}){{ end }}{{ with first . | label "location" }}, at {{ . }}{{ end }}.{{ end }}
            {{- if printf `run:training_hung:state{%s, scope=""}` $name | query }} This launch hangs.{{ end }}
            {{- if printf `run:training_diverged:timestamp{%s, scope=""}` $name | query }} Its loss is now not finite.{{ end }}
          dashboard_url: >-
            /d/mfu-run?var-run={{ urlquery $labels.run }}
            {{- with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
            {{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}
            {{- with $labels.slurm_job }}&var-slurm_job={{ urlquery . }}{{ end }}

      # A run that was training has gone as a whole, with no finish and no failure, as when it is cancelled or pre-empted.
      - alert: TrainingRunVanished
        expr: |-
          group without (verdict, severity) (run:training_incident:timestamp{verdict="vanished", muted_alerts!~".*TrainingRunVanished.*", scope=""})
        for: 8m
        labels: {"severity":"warning"}
        annotations:
          summary: >-
            {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} has vanished
          description: >-
            All ranks of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} went together without finishing, and the run has not come back in 8m.
            It was cancelled, pre-empted or killed as a whole.
          dashboard_url: >-
            /d/mfu-run?var-run={{ urlquery $labels.run }}
            {{- with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
            {{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}
            {{- with $labels.slurm_job }}&var-slurm_job={{ urlquery . }}{{ end }}

      # The run hangs, and has ended no step for 3m. It stands when the ranks time out, so that they raise nothing more.
      - alert: TrainingStalled
        expr: |-
          group without (verdict, cause) (run:training_incident:timestamp{verdict="stalled", muted_alerts!~".*TrainingStalled.*", scope=""})
          and on (cluster, namespace, run, slurm_job) (
            run:training_hung:state{scope=""}
            or time() - rank:training_lost:timestamp{scope=""} >= 60 unless on (cluster, namespace, run, slurm_job) run:training_whole:timestamp{scope=""}
            or ALERTS{alertname="TrainingStalled", alertstate="firing", scope=""}
          )
          unless on (cluster, namespace, run, slurm_job) min by (cluster, namespace, run, slurm_job) (changes(training_last_step_timestamp_seconds[3m])) > 0
        labels: {"severity":"{{ $labels.severity }}"}
        annotations:
          summary: >-
            {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} hangs{{ with $labels.rank }} on rank {{ . }}{{ with $labels.node }} (node {{ . }}){{ end }}{{ else }}{{ with $labels.node }} on node {{ . }}{{ end }}{{ end }}
          description: >-
            {{ $run := printf "cluster=%q, namespace=%q, run=%q, slurm_job=%q" $labels.cluster $labels.namespace $labels.run $labels.slurm_job -}}
            {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} hangs{{ with $labels.rank }} on rank {{ . }}{{ with $labels.node }} (node {{ . }}){{ end }}{{ else }}{{ with $labels.node }} on node {{ . }}{{ end }}{{ end }}{{ with $labels.location }}, at {{ . }}{{ end }}{{ with $labels.state }}, in state {{ . }}{{ end }}.
            {{- if not (or $labels.rank $labels.node) }} The evidence singles out no rank.{{ end }}
            {{- with printf `time() - max(training_last_step_timestamp_seconds{%s})` $run | query }}
            Its last step was {{ first . | value | humanizeDuration }} ago.{{ end }}
            {{- with printf `count(rank:training_lost:timestamp{%s, scope=""})` $run | query }}
            {{ first . | value }} of its ranks have since ended.{{ end }}
          dashboard_url: >-
            /d/mfu-run?var-run={{ urlquery $labels.run }}
            {{- with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
            {{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}
            {{- with $labels.slurm_job }}&var-slurm_job={{ urlquery . }}{{ end }}

      # The other ranks wait for this one.
      - alert: TrainingStraggler
        expr: |-
          rank:training_lag:ratio{muted_alerts!~".*TrainingStraggler.*", scope=""} > 0.15
          and on (cluster, namespace, run, slurm_job) run:training_labels:info{scope=""}
        for: 10m
        labels: {"severity":"warning"}
        annotations:
          summary: >-
            Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} is holding the others up
          description: >-
            Rank {{ $labels.rank }} of {{ with $labels.namespace }}{{ . }}/{{ end }}{{ $labels.run }} is slow: the other ranks spend
            {{ $value | humanizePercentage }} more of their time waiting than it does.
          dashboard_url: >-
            /d/mfu-run?var-run={{ urlquery $labels.run }}
            {{- with $labels.namespace }}&var-namespace={{ urlquery . }}{{ end }}
            {{- with $labels.cluster }}&var-cluster={{ urlquery . }}{{ end }}
            {{- with $labels.slurm_job }}&var-slurm_job={{ urlquery . }}{{ end }}

  - name: mfu-exporter-dashboards
    interval: 30s
    rules:
      # ---- GPUs that are held, and what their time is spent on ----

      # The GPUs that Kubernetes has given to pods. It needs kube-state-metrics. A slice of a GPU counts as one, as it does
      # for the agent. Of a DRA claim only the names are known, so one whose name says GPU counts as one, in one of its pods.
      - record: pod:training_gpus:given
        expr: |-
          sum by (cluster, namespace, pod) (
            max by (cluster, namespace, pod, container, resource) (
              kube_pod_container_resource_requests{resource=~"nvidia_com_gpu|amd_com_gpu|nvidia_com_(mig|gpu)_.+", node!=""}
            )
            or topk by (cluster, namespace, resourceclaim_name) (1, group by (cluster, namespace, pod, resourceclaim_name) (
              kube_pod_resourceclaim_info{resourceclaim_template_name=~"(?i).*gpu.*"}
              or kube_pod_resourceclaim_info{claim_name=~"(?i).*gpu.*"}
              or kube_pod_resourceclaim_info{resourceclaim_template_name="", resourceclaim_name=~"(?i).*gpu.*"}
            ) and on (cluster, namespace, pod) kube_pod_status_phase{phase="Running"} == 1)
          )
          and on (cluster, namespace, pod) kube_pod_status_phase{phase=~"Pending|Running"} == 1

      # How many of a run's ranks are known to compute on a CPU, and how many on an accelerator.
      - record: run:training_device:ranks
        expr: |-
          label_replace(count by (cluster, namespace, run, slurm_job) (training_info{device=~"CPU.*"}), "of", "cpu", "", "")
          or label_replace(count by (cluster, namespace, run, slurm_job) (training_info{device!~"CPU.*|"}), "of", "gpu", "", "")

      # The GPUs that running ranks hold, whether they train, start or hang. A rank whose device is a CPU holds none.
      # One that has not found its device yet is taken to hold one, unless its pod was given none.
      # An idle run with no device is one that encloses another in the same process.
      - record: pod:training_gpus:held
        expr: |-
          sum by (cluster, namespace, run, slurm_job, node, pod, team) (
            0 * group by (cluster, namespace, run, slurm_job, rank, node, pod, team) (training_info{device=~"CPU.*"} and on (cluster, namespace, run, slurm_job, rank) training_devices)
            or on (cluster, namespace, run, slurm_job, rank) max by (cluster, namespace, run, slurm_job, rank, node, pod, team) (training_devices)
            or on (cluster, namespace, run, slurm_job, rank) 0 * group by (cluster, namespace, run, slurm_job, rank, node, pod, team) (
              rank:training_state:live{state!="idle", scope=""}
              and on (cluster, namespace, pod) kube_pod_status_phase{phase="Running"}
              unless on (cluster, namespace, pod) (pod:training_gpus:given{scope=""} or kube_pod_resourceclaim_info)
            )
            or on (cluster, namespace, run, slurm_job, rank) group by (cluster, namespace, run, slurm_job, rank, node, pod, team) (rank:training_state:live{state!="idle", scope=""})
          )

      # The peak FLOP/s of one of a run's devices. It is 0 while the agent says that the MFU is impossible.
      - record: run:training_device_peak:flops
        expr: |-
          0 * group by (cluster, namespace, run, slurm_job) (training_mfu_implausible == 1)
          or avg by (cluster, namespace, run, slurm_job) (training_peak_flops_per_second) / avg by (cluster, namespace, run, slurm_job) (training_devices) > 0
          unless on (cluster, namespace, run, slurm_job) (run:training_device:ranks{of="cpu", scope=""} unless on (cluster, namespace, run, slurm_job) run:training_device:ranks{of="gpu", scope=""})

      # The GPUs that would do the run's useful work if they ran at their peak. It goes on for 5m after a run
      # ends, as it came in late at the start, so that its sum over time is whole.
      - record: run:training_gpus:useful
        expr: |-
          sum by (cluster, namespace, run, slurm_job, team) (max by (cluster, namespace, run, slurm_job, rank, team) (increase(training_model_flops_total[5m])))
          / 300
          / on (cluster, namespace, run, slurm_job) group_left () last_over_time(run:training_device_peak:flops{scope=""}[5m])
          and on (cluster, namespace, run, slurm_job) min_over_time(run:training_device_peak:flops{scope=""}[5m]) > 0

      # The GPUs that a run holds, by what their time is spent on. The first line that holds wins. The ledger's rows of forward
      # and backward are the one part `model`, which holds the useful work, and is left out where that work is unknown.
      - record: run:training_gpus:spent
        expr: |-
          (
            label_replace(group by (cluster, namespace, run, slurm_job) (run:training_state:ranks{state="starting", scope=""}), "part", "startup", "", "")
            or on (cluster, namespace, run, slurm_job) label_replace(
              group by (cluster, namespace, run, slurm_job) (run:training_state:ranks{state="idle", scope=""})
              unless on (cluster, namespace, run, slurm_job) run:training_state:ranks{state!~"idle|finished|failed", scope=""},
              "part", "between", "", ""
            )
            or on (cluster, namespace, run, slurm_job) label_replace(group by (cluster, namespace, run, slurm_job) (run:training_not_stepping:info{scope=""}), "part", "overdue", "", "")
            or on (cluster, namespace, run, slurm_job) sum by (cluster, namespace, run, slurm_job, part) (
              label_replace(
                sum by (cluster, namespace, run, slurm_job) (run:training_ledger:ratio{part=~"attainable|forward|backward|compute|graph|model_and_waits", scope=""}),
                "part", "model", "", ""
              )
              and on (cluster, namespace, run, slurm_job) run:training_device_peak:flops{scope=""} > 0
              and on (cluster, namespace, run, slurm_job) run:training_window:rate{of="model_flops", scope=""}
              or run:training_ledger:ratio{part!~"attainable|forward|backward|compute|graph|model_and_waits", scope=""}
            )
            or on (cluster, namespace, run, slurm_job) topk by (cluster, namespace, run, slurm_job) (1, group by (cluster, namespace, run, slurm_job, part) (
              label_replace(run:training_state:ranks{state=~"eval|checkpoint", scope=""}, "part", "$1", "state", "(.+)")
            ))
          )
          * on (cluster, namespace, run, slurm_job) group_left (team) topk by (cluster, namespace, run, slurm_job) (1, sum by (cluster, namespace, run, slurm_job, team) (pod:training_gpus:held{scope=""})) > 0

      # The GPUs that pods were given beyond those that their ranks hold, such as all those of a pod with no agent.
      - record: pod:training_gpus:unwatched
        expr: |-
          (
            sum by (cluster, namespace, pod) (
              pod:training_gpus:given{scope=""} or -sum by (cluster, namespace, run, slurm_job, pod) (pod:training_gpus:held{scope=""})
            ) > 0
          )
          * on (cluster, namespace, pod) group_left (team) topk by (cluster, namespace, pod) (1,
            group by (cluster, namespace, pod, team) (
              pod:training_gpus:held{scope=""}
              or on (cluster, namespace, pod) label_replace(kube_pod_labels{label_team!=""}, "team", "$1", "label_team", "(.+)")
              or on (cluster, namespace, pod) pod:training_gpus:given{scope=""}
            )
          )

      # ---- GPU pods that have no agent ----

      # A 1 for each, with the first of these reasons that holds. The PodMonitor gives a target's `up` the label
      # `training_injected_by`. Pods that are no target are known only through kube-state-metrics.
      - record: pod:training_unwatched:info
        expr: |-
          group by (cluster, namespace, pod, reason) (
            label_replace(
              kube_pod_init_container_status_waiting_reason{container="mfu-exporter", reason=~".*Image.*"} == 1,
              "reason", "payload_not_pulled", "", ""
            )
            or on (cluster, namespace, pod) label_replace(
              up{training_injected_by!=""} == 0 and scrape_samples_scraped{training_injected_by!=""} > 0,
              "reason", "scrape_rejected", "", ""
            )
            or on (cluster, namespace, pod) label_replace(
              up{training_injected_by="user-base"} == 0, "reason", "no_answer_without_command", "", ""
            )
            or on (cluster, namespace, pod) label_replace(
              up{training_injected_by!=""} == 0, "reason", "no_answer", "", ""
            )
            or on (cluster, namespace, pod) (
              label_replace(kube_pod_labels{label_mfu_exporter="disabled"}, "reason", "opted_out", "", "")
              or on (cluster, namespace, pod) label_replace(
                kube_pod_status_phase{phase="Running"} == 1, "reason", "not_scraped", "", ""
              )
            )
            and on (cluster, namespace, pod) kube_pod_status_phase{phase="Running"} == 1
            and on (cluster, namespace, pod) pod:training_gpus:given{scope=""} > 0
            unless on (cluster, namespace, pod) up{training_injected_by!=""}
          )
          unless on (cluster, namespace, pod) training_state

      # ---- Where a run's time went ----

      # For the runs whose agent exports no ledger, the share of the time in each phase, by the name of its part. A counter
      # does not say which of forward and backward held a wait, so they are one part.
      - record: run:training_phase:ratio
        expr: |-
          sum by (cluster, namespace, run, slurm_job, part) (
            label_replace(
              label_replace(
                run:training_work:rate{of="seconds", scope=""} unless on (cluster, namespace, run, slurm_job) training_ledger_ratio{rank="0"},
                "part", "$1", "phase", "(.+)"
              ),
              "part", "compute", "phase", "forward|backward"
            )
          )
          / on (cluster, namespace, run, slurm_job) group_left () (sum by (cluster, namespace, run, slurm_job) (run:training_work:rate{of="seconds", scope=""}) > 0)

      # What stands in for the ledger of an agent that exports none: its phases, less its waits, and those waits.
      - record: run:training_phase_ledger:ratio
        expr: |-
          sum by (cluster, namespace, run, slurm_job, part) (
            run:training_phase:ratio{scope=""}
            or label_replace(-run:training_work:rate{of="wait", part="communication", scope=""}, "part", "compute", "", "")
            or label_replace(-run:training_work:rate{of="wait", part="bubble", scope=""}, "part", "other", "", "")
            or label_replace(run:training_work:rate{of="wait", scope=""}, "part", "waiting", "part", "communication")
          ) > 0
          and on (cluster, namespace, run, slurm_job) run:training_phase:ratio{scope=""}

      # The sum of the ranks' ledgers. The stand-in ends with the run, or its rates would outlast a real ledger and take its place.
      - record: run:training_ledger:ranks
        expr: |-
          sum by (cluster, namespace, run, slurm_job, part, location) (training_ledger_ratio)
          or on (cluster, namespace, run, slurm_job) run:training_phase_ledger:ratio{scope=""} and on (cluster, namespace, run, slurm_job) training_state{state!~"finished|failed"} == 1

      # Their mean. Each sums to 1, so the sum of all rows is the number of ranks. Unlike a count, it stays right where a rank
      # is scraped twice, or a row that was pushed outlives its time.
      - record: run:training_ledger:ratio
        expr: |-
          run:training_ledger:ranks{scope=""} / on (cluster, namespace, run, slurm_job) group_left () sum by (cluster, namespace, run, slurm_job) (run:training_ledger:ranks{scope=""}) > 0

      # Of each part that has lines, the largest row that any rank has. It is the line of that part's finding.
      - record: run:training_ledger:highest
        expr: |-
          topk by (cluster, namespace, run, slurm_job, part) (1, max by (cluster, namespace, run, slurm_job, part, location) (
            training_ledger_ratio{part=~"data|eval|checkpoint|other|gc|gil|compilation"}
          ))

      # ---- What the agents' own diagnosis adds ----

      # The share of time that each cause loses, and its worst rank. A rank exports only what it can tell by itself. The two
      # causes that take a comparison of ranks are added here.
      - record: run:training_finding:ratio
        expr: |-
          topk by (cluster, namespace, run, slurm_job, cause) (1, max by (cluster, namespace, run, slurm_job, rank, cause) (training_finding_ratio))
          or label_replace(max by (cluster, namespace, run, slurm_job, rank) (rank:training_lag:highest{scope=""}) > 0.1, "cause", "slow_rank", "", "")
          or label_replace(min by (cluster, namespace, run, slurm_job) (training_wait_ratio{part="communication"}) > 0.05, "cause", "exposed_communication", "", "")
          or on (cluster, namespace, run, slurm_job) label_replace(0 * group by (cluster, namespace, run, slurm_job) (run:training_labels:info{scope=""}), "cause", "none", "", "")

      # The kinds of device time in the last profile.
      - record: run:training_device_time:ratio
        expr: |-
          avg by (cluster, namespace, run, slurm_job, part) (label_replace(training_device_time_ratio, "part", "$1", "kind", "(.+)"))

      # The time of each kind that no named part of the peak accounts for.
      - record: run:training_device_time:unnamed
        expr: |-
          clamp_min(
            run:training_device_time:ratio{part=~"matmul|attention", scope=""} * on (cluster, namespace, run, slurm_job) group_left () (
              1 - sum by (cluster, namespace, run, slurm_job) (run:training_peak:ratio{part=~"useful|padding|recomputation", scope=""})
              / (sum by (cluster, namespace, run, slurm_job) (run:training_device_time:ratio{part=~"matmul|attention", scope=""}) > 0)
            )
            or run:training_device_time:ratio{part="other_compute", scope=""}
              - on (cluster, namespace, run, slurm_job) group_left () run:training_peak:ratio{part="optimizer", scope=""}
            or run:training_device_time:ratio{part="exposed_communication", scope=""}
              - on (cluster, namespace, run, slurm_job) group_left () sum by (cluster, namespace, run, slurm_job) (run:training_peak:ratio{part=~"communication|bubble", scope=""})
            or run:training_device_time:ratio{part="idle", scope=""}
              - on (cluster, namespace, run, slurm_job) group_left () run:training_peak:ratio{part="data", scope=""}
            or 1 * run:training_device_time:ratio{scope=""},
            0
          )

      # Where the peak went, with `rest` shared out in those proportions if there is a profile.
      - record: run:training_peak_split:ratio
        expr: |-
          run:training_peak:ratio{part!="rest", scope=""}
          or run:training_device_time:unnamed{scope=""} * on (cluster, namespace, run, slurm_job) group_left () (
            run:training_peak:ratio{part="rest", scope=""} / on (cluster, namespace, run, slurm_job) (sum by (cluster, namespace, run, slurm_job) (run:training_device_time:unnamed{scope=""}) > 0)
          )
          or run:training_peak:ratio{part="rest", scope=""} unless on (cluster, namespace, run, slurm_job) run:training_device_time:unnamed{scope=""} > 0

      # ---- How a run is doing ----

      # A run's state in one word, with the time as its value. The first line that holds wins.
      - record: run:training_verdict:timestamp
        expr: |-
          time() * group by (cluster, namespace, run, slurm_job, verdict) (
            label_replace(run:training_launches:count{scope=""} > 3, "verdict", "restarting", "", "")
            or on (cluster, namespace, run, slurm_job) run:training_trouble:info{verdict=~"stalled|diverged", scope=""}
            or on (cluster, namespace, run, slurm_job) label_replace(run:training_broken:ranks{scope=""}, "verdict", "failed", "", "")
            or on (cluster, namespace, run, slurm_job) (
              label_replace(ALERTS{alertname=~"Training.+", alertstate="firing", scope=""}, "verdict", "degraded", "", "")
              and on (cluster, namespace, run, slurm_job) run:training_labels:info{scope=""}
            )
            or on (cluster, namespace, run, slurm_job) label_replace(run:training_state:ranks{state="starting", scope=""}, "verdict", "starting", "", "")
            or on (cluster, namespace, run, slurm_job) (
              label_replace(rank:training_stalled:state{state="training", scope=""}, "verdict", "quiet", "", "")
              unless on (cluster, namespace, run, slurm_job) run:training_long_step:seconds{scope=""}
              unless on (cluster, namespace, run, slurm_job) run:training_state:ranks{state=~"eval|generate|reference|checkpoint", scope=""}
            )
            or on (cluster, namespace, run, slurm_job) label_replace(run:training_state:ranks{state!~"idle|finished|failed", scope=""}, "verdict", "healthy", "", "")
            or on (cluster, namespace, run, slurm_job) label_replace(run:training_state:ranks{state="idle", scope=""}, "verdict", "idle", "", "")
            or on (cluster, namespace, run, slurm_job) label_replace(rank:training_lost:timestamp{scope=""}, "verdict", "vanished", "", "")
            or on (cluster, namespace, run, slurm_job) label_replace(last_over_time(run:training_finished:timestamp{scope=""}[30m]), "verdict", "finished", "", "")
          )
