# ---- How a run is doing ----

# A run's state in one word, with the time as its value. The first line that holds wins.
- record: run:training_verdict:timestamp
  expr: |-
    time() * group by (${run}, verdict) (
      label_replace(run:training_launches:count{${scope}} > ${alerts.restartLoop.restarts}, "verdict", "restarting", "", "")
      or on (${run}) run:training_trouble:info{verdict=~"stalled|diverged", ${scope}}
      or on (${run}) label_replace(run:training_broken:ranks{${scope}}, "verdict", "failed", "", "")
      or on (${run}) (
        label_replace(ALERTS{alertname=~"Training.+", alertstate="firing", ${scope}}, "verdict", "degraded", "", "")
        and on (${run}) run:training_labels:info{${scope}}
      )
      or on (${run}) label_replace(run:training_state:ranks{state="starting", ${scope}}, "verdict", "starting", "", "")
      or on (${run}) (
        label_replace(rank:training_stalled:state{state="training", ${scope}}, "verdict", "quiet", "", "")
        unless on (${run}) run:training_long_step:seconds{${scope}}
        unless on (${run}) run:training_state:ranks{state=~"eval|generate|reference|checkpoint", ${scope}}
      )
      or on (${run}) label_replace(run:training_state:ranks{state!~"idle|finished|failed", ${scope}}, "verdict", "healthy", "", "")
      or on (${run}) label_replace(run:training_state:ranks{state="idle", ${scope}}, "verdict", "idle", "", "")
      or on (${run}) label_replace(rank:training_lost:timestamp{${scope}}, "verdict", "vanished", "", "")
      or on (${run}) label_replace(last_over_time(run:training_finished:timestamp{${scope}}[${rules.longWindow}]), "verdict", "finished", "", "")
    )
