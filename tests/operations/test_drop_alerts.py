"""A fall in MFU, and the cause that is named for it."""

import random
import re
from types import SimpleNamespace

import pytest

from tests.support.expectations import alerts, cause, equals, firing, silent_until
from tests.support.histories import Rank, pair

pytestmark = pytest.mark.servers


@pytest.mark.parametrize("history_minutes", [15, 180])
def test_a_fall_of_a_fifth_fires_within_15_minutes_and_stays(check, history_minutes):
    rank = Rank(contract_only=True).train(history_minutes).train(80, mfu=0.32).train(15)
    at = [history_minutes + minutes for minutes in (15, 75, 90)]
    check([rank], silent_until(history_minutes), firing(at[0], "MFUDrop"), firing(at[1], "MFUDrop"), firing(at[2]))


def test_the_two_flop_counters_are_enough_for_a_drop(check):
    rank = Rank().train(30).train(20, mfu=0.32)
    counters = [series for series in rank.series() if re.match("training_(model|promised)_", series["series"])]
    check([SimpleNamespace(series=lambda: counters)], silent_until(30), firing(45, "MFUDrop"))


def test_a_drop_fires_when_steps_are_longer_than_the_window(check):
    check([Rank().train(120, 480).train(80, 480, mfu=0.2)], silent_until(120), firing(165, "MFUDrop"))


def test_the_alert_gives_the_run_the_figures_and_the_cause(check):
    dropped = Rank(run='a\\"b').train(30).train(20, mfu=0.25, padding=0.15)
    said = {
        "summary": 'MFU of team/a"b fell to 25%',
        "description": 'MFU of team/a"b fell from 40% to 25%, evaluation and checkpoints apart. '
        "Likeliest cause: padding across its ranks.",
        "cause": "padding across its ranks",
    }
    namesake = Rank(run='a\\"b', namespace="other").train(50)
    check([dropped, namesake], alerts(48, "MFUDrop", ({"run": 'a"b'}, said)))


def test_the_alert_names_the_rank_and_the_line_that_gained_most(check):
    ranks = [rank.train(30) for rank in pair()]
    ranks[1].gauges['training_hotspot_ratio{location="train.py:88 upload"}'] = 0.3
    ranks[1].gauges['training_hotspot_ratio{location="train.py:9 log"}'] = 0.1
    said = {
        "summary": "MFU of team/sft fell to 25%",
        "description": "MFU of team/sft fell from 40% to 25%, evaluation and checkpoints apart. Likeliest cause: "
        "rest across its ranks. On rank 1, train.py:88 upload has gained 30% of the time.",
        "cause": "rest across its ranks",
    }
    dropped = [rank.train(20, mfu=0.25) for rank in ranks]
    check(dropped, alerts(48, "MFUDrop", ({}, said)))


def test_a_slow_loader(check):
    ranks = [rank.train(30).train(20, mfu=0.2, data=0.5) for rank in pair()]
    check(ranks, firing(48, "MFUDrop", ("DataStarved", 0), ("DataStarved", 1)), cause(48, '{cause="data"}'))


@pytest.mark.parametrize("throttled", [False, True])
def test_a_slow_rank(check, throttled):
    ranks = [Rank(rank, 3).train(30, wait=0.05) for rank in range(3)]
    ranks[2].gauges['training_gpu_throttled{gpu_uuid="GPU-c",reason="thermal"}'] = throttled
    ranks[0].gauges['training_gpu_throttled{gpu_uuid="GPU-a",reason="power_cap"}'] = 1
    for rank, wait in zip(ranks, (0.35, 0.35, 0.02), strict=True):
        rank.train(20, mfu=0.28, wait=wait)
    why = f'{{cause="{"throttling" if throttled else "straggler"}",rank="2"}}'
    check(ranks, firing(48, "MFUDrop", ("Straggler", 2), *[("GPUThrottled", 2)] * throttled), cause(48, why))


def test_half_the_ranks_are_slow(check):
    ranks = [Rank(n, 4).train(20, wait=0.02).train(20, mfu=0.3, wait=0.02 if n < 2 else 0.2) for n in range(4)]
    check(ranks, firing(38, "MFUDrop", ("Straggler", 0), ("Straggler", 1)))


def test_causes_are_named_when_steps_are_longer_than_the_window(check):
    starved, waiting = (rank.train(60, 360, wait=0.05) for rank in pair())
    ranks = [starved.train(60, 360, mfu=0.2, wait=0.02, data=0.5), waiting.train(60, 360, mfu=0.2, wait=0.5)]
    named = [firing(minute, "MFUDrop", ("Straggler", 0), ("DataStarved", 0)) for minute in range(90, 97)]
    check(ranks, silent_until(60), *named, cause(95, '{cause="straggler",rank="0"}'))


def test_at_a_low_mfu_padding_outweighs_a_little_more_waiting_for_data(check):
    rank = Rank().train(30, mfu=0.08).train(20, mfu=0.02, padding=0.055, data=0.07)
    check([rank], cause(45, '{cause="padding"}'))


def test_a_standing_lag_or_throttle_is_not_the_cause_of_a_new_drop(check):
    ranks = pair()
    ranks[0].gauges['training_gpu_throttled{gpu_uuid="GPU-a",reason="thermal"}'] = 1
    for rank, wait in zip(ranks, (0.02, 0.11), strict=True):
        rank.train(30, wait=wait).train(20, mfu=0.25, padding=0.15, wait=wait)
    check(ranks, cause(45, '{cause="padding"}'))


@pytest.mark.parametrize("minutes", [2, 20])
def test_a_checkpoint_neither_ends_a_drop_nor_changes_its_cause(check, minutes):
    rank = Rank().train(30).train(14, mfu=0.32).step(mfu=0.32, checkpoint=minutes).train(15, mfu=0.32)
    through = range(44, 52 + minutes, 2)
    check([rank], *(firing(at, "MFUDrop") for at in through), *(cause(at, '{cause="rest"}') for at in through))


def test_a_noisy_drop_fires_once(check):
    rank, noise = Rank().train(30), random.Random(1)
    for _ in range(75):
        rank.train(1, mfu=0.32 * noise.uniform(0.8, 1.2))
    check([rank], equals(104, 'sum(count_over_time(ALERTS{alertstate="firing"}[3585s]))', {"{}": 120}))


@pytest.mark.parametrize(("ending", "fired"), [("finished", []), ("failed", ["MFUDrop"])])
@pytest.mark.parametrize("gap_minutes", [0.25, 6])
def test_a_restart_keeps_the_baseline_and_a_finished_jobs_namesake_gets_its_own(check, ending, fired, gap_minutes):
    rank = Rank().train(40).stay(ending, 0.25).stay(None, gap_minutes).train(30, mfu=0.2).train(20, mfu=0.1)
    check([rank], firing(65, *fired), firing(88 + int(gap_minutes), "MFUDrop"))
