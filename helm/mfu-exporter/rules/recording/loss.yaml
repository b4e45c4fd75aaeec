# ---- A loss that is not finite ----

# How many of a run's ranks have a finite loss.
- record: run:training_finite_loss:ranks
  expr: |-
    count by (${run}) (abs(training_loss{${selector}}) < Inf)

# The runs that have diverged. The agent says so, or a rank has had no finite loss for ${rules.shortWindow}, and a step in that time.
# VictoriaMetrics stores no NaN, and gives none for 0 / 0. There it shows as a loss that is gone while the steps go on.
- record: run:training_diverged:timestamp
  expr: |-
    time() * group by (${run}) (
      training_verdict{kind="diverged", ${selector}}
      or (
        (abs(min_over_time(training_loss{${selector}}[${rules.shortWindow}])) < bool Inf) == 0
          and (abs(max_over_time(training_loss{${selector}}[${rules.shortWindow}])) < bool Inf) == 0
          and training_loss{${selector}}
        or training_steps_total{rank="0", ${selector}} > 0
          unless on () vector(0) / 0
          and on (${run}) (last_over_time(run:training_finite_loss:ranks{${scope}}[${memory}]) or run:training_diverged:timestamp{${scope}})
          unless on (${run}) count_over_time(training_loss{${selector}}[${rules.shortWindow}])
      )
      and on (${run}) (changes(training_steps_total{${selector}}[${rules.shortWindow}]) > 0 or run:training_diverged:timestamp{${scope}})
    )
