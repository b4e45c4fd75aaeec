# ---- Runs that start again and again ----

# A launch begins. Rank 0 is starting and was not, or its steps have begun anew. Or a rank has failed since the last
# evaluation, and either is running again or was never seen to run.
- record: run:training_launch:timestamp
  expr: |-
    time() * label_replace(group by (${owned}, slurm_job) (
      (
        max_over_time(training_state{state="starting", rank="0", ${selector}}[${rules.interval}])
        or training_steps_total{rank="0", ${selector}}
          unless training_steps_total{rank="0", ${selector}}
            >= last_over_time(training_steps_total{rank="0", ${selector}}[${rules.window}] offset ${rules.interval})
      )
      unless ignoring (state) last_over_time(training_state{state="starting", rank="0", ${selector}}[${halfWindow}] offset ${rules.interval})
      or max_over_time(training_state{state="failed", ${selector}}[${rules.interval}])
        and on (${rank}) training_state{state="starting", ${selector}}
      or max_over_time(training_state{state="failed", ${selector}}[${rules.interval}])
        unless on (${rank}) training_state{${selector}} offset ${rules.interval}
    ), "array_task", "$1", "slurm_job", "${arrayTask}")

# A launch shows that the run is in no loop. It trains for long enough, idles, finishes or is told to stop. Or its script
# gives it another name. Or it goes without a word outside Kubernetes, where an older agent waits for no scrape to finish.
- record: run:training_success:timestamp
  expr: |-
    time() * group by (${run}) (
      training_step_duration_seconds_sum{rank="0", ${selector}} >= ${alerts.restartLoop.recoveredAfter in seconds}
        and training_steps_total{rank="0", ${selector}} > 1
      or (
        run:training_finished:timestamp{${scope}}
        or training_state{state="idle", rank="0", ${selector}}
        or last_over_time(training_state{state="starting", rank="0", instance!="", ${selector}}[${rules.shortWindow}])
          and ignoring (run, state) training_state{rank="0", ${selector}}
          unless ignoring (state) training_state{rank="0", ${selector}}
        or rank:training_failed:timestamp{cause=~"${stops}", ${scope}}
        or max_over_time(training_steps_total{rank="0", namespace="", ${selector}}[${halfWindow}]) > 0
          unless training_steps_total{rank="0", ${selector}} == max_over_time(training_steps_total{rank="0", ${selector}}[${halfWindow}])
          unless last_over_time(training_quiet_seconds{rank="0", ${selector}}[${rules.shortWindow}])
      )
      unless on (${run}) (
        max_over_time(training_failure{cause!~"${stops}", ${selector}}[${rules.window}])
        or last_over_time(run:training_hung:state{${scope}}[${rules.window}])
      )
    )

# The launches since then, of which one in ${halfWindow} counts. A new Slurm job goes on from the count of one that has gone.
- record: run:training_launches:count
  expr: |-
    (
      (
        run:training_launches:count{${scope}} == run:training_launches:count{${scope}} offset ${halfWindow}
        and on (${run}) run:training_launch:timestamp{${scope}}
      ) + 1
      or on (${run}) run:training_launches:count{${scope}}
      or on (${run}) run:training_launch:timestamp{${scope}} ^ 0 + on (${owned}, array_task) group_left () max by (${owned}, array_task) (
        last_over_time(run:training_launches:count{slurm_job!="", ${scope}}[${rules.shortWindow}])
        and on (${run}) last_over_time(rank:training_lost:timestamp{${scope}}[${rules.shortWindow}])
      )
      or on (${run}) run:training_launch:timestamp{${scope}} ^ 0
    )
    and on (${run}) (
      run:training_launch:timestamp{${scope}}
      or last_over_time(run:training_state:ranks{${scope}}[${rules.shortWindow}])
      or rank:training_lost:timestamp{${scope}}
      or run:training_broken:ranks{${scope}}
    )
    unless on (${run}) run:training_success:timestamp{${scope}}
