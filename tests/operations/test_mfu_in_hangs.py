"""No MFU is shown while a run hangs, and a run whose steps are slow or irregular keeps its own."""

import pytest

from tests.support.dashboards import PANELS, filled
from tests.support.expectations import equals
from tests.support.histories import Rank

pytestmark = pytest.mark.servers

RECORDED = '{__name__=~"run:training_(mfu|mfu_between_pauses|mfu_healthy|goodput|peak|peak_split):ratio"}'


def with_mfu(minute, *runs):
    return equals(minute, f"group by (run) ({RECORDED})", {f'{{run="{run}"}}': 1 for run in runs})


def test_a_hang_has_no_mfu_after_a_pause_a_restart_or_a_kill(check):
    ranks = [
        Rank(run="plain").train(14, seconds=1).stay("training", 6),
        Rank(run="oldest", contract_only=True).train(14).stay("training", 6),
        Rank(run="saved").train(5).step(checkpoint=6).train(2.5).stay("training", 6),
        Rank(run="restarted").train(4).stay(None, 6).train(4).stay("training", 6),
        Rank(run="killed").train(14).stay("training", 2),
    ]
    names = "plain", "oldest", "saved", "restarted", "killed"
    check(ranks, with_mfu(14, *names), equals(17, "run:training_mfu:ratio", {}), with_mfu(18))


def test_no_panel_shows_an_mfu_in_a_hang(check):
    rank = Rank()
    rank.gauges |= {"training_mfu_ratio": 0.4, "training_update_mfu_ratio": 0.4}
    rank.gauges["training_attainable_mfu_ratio"] = 0.6
    titles = "MFU", "MFU by rank", "Fleet MFU", "Fleet MFU over time"
    asked = [target["expr"] for panel in PANELS if panel["title"] in titles for target in panel["targets"]]
    shown = [f"count(({filled(query, 900, run='sft', namespace='team')}) > 0)" for query in asked]
    check(
        [rank.train(12).stay("training", 4)],
        *(equals(12, query, {"{}": 1}) for query in shown),
        *(equals(15, query, {}) for query in shown),
    )


def test_long_steps_and_rollouts_keep_their_mfu_until_one_is_overdue(check):
    slow, rollouts = Rank(run="slow").train(24, 240).stay("training", 11), Rank(run="rollouts")
    for _ in range(9):
        rollouts.step(generate=3).train(1)
    steady = "count_over_time(run:training_mfu:ratio[585s])"
    check(
        [slow, rollouts],
        equals(24, steady, {f'{{namespace="team",run="{run}"}}': 20 for run in ("slow", "rollouts")}),
        with_mfu(34, "rollouts"),
    )


def test_repeated_long_gaps_are_a_drop_and_one_hang_that_ends_is_none(check):
    often, once = Rank(run="often").train(12), Rank(run="once").train(12).step(200, mfu=0.01).train(18)
    for _ in range(6):
        often.step(150, mfu=0.01).train(1)
    drops = 'group by (run) (max_over_time(ALERTS{alertname="TrainingMFUDrop", alertstate="firing"}[32m]))'
    baseline = 'round(100 * sum(run:training_mfu_baseline:ratio{run="once"}))'
    check([often, once], equals(32, drops, {'{run="often"}': 1}), equals(32, baseline, {"{}": 40}))
