"""Ranks that stall or are lost, and which of them are named."""

import random

import pytest

from tests.support.expectations import alerts, equals, ever, firing, silent_until
from tests.support.histories import Rank, pair, shrinks

pytestmark = pytest.mark.servers


def test_a_hang_fires_within_15_minutes(check):
    check([Rank(contract_only=True).train(30).stay("training", 20)], silent_until(38), firing(44, ("Stalled", 0)))


@pytest.mark.parametrize(("waiting", "blamed"), [((1, 0), [1]), ((1, 1), [0, 1])])
def test_a_hang_is_blamed_on_the_rank_that_is_not_waiting(check, waiting, blamed):
    ranks = [rank.train(10) for rank in pair()]
    for rank, waits in zip(ranks, waiting, strict=True):
        rank.gauges["training_sync_waiting"] = waits
        rank.stay("training", 20)
    check(ranks, firing(25, *(("Stalled", rank) for rank in blamed)))


@pytest.mark.parametrize(("state", "limit"), [("checkpoint", 45), ("eval", 60), ("generate", 30), ("starting", 45)])
def test_each_state_has_its_own_limit(check, state, limit):
    rank = Rank().train(0 if state == "starting" else 10).stay(state, 100)
    check([rank], silent_until(limit - 1), firing(limit + 14, ("Stalled", 0)))


@pytest.mark.parametrize(("end", "gap"), [(lambda rank: rank.fail("OSError"), 0.5), (lambda rank: rank, 5)])
def test_a_crash_loop_stalls_though_no_start_or_gap_is_long(check, end, gap):
    """Each start is in a new pod."""
    ranks = [end(Rank(pod="first").train(10))]
    for start in range(10):
        ranks.append(end(Rank(pod=start).stay(None, 10 + 7.25 * start + gap).stay("starting", 7 - gap)))
    check(ranks, silent_until(55), firing(65, "Stalled"), firing(70, "Stalled"))


def test_a_start_that_is_cancelled_just_short_of_its_limit_raises_nothing(check):
    check([rank.stay("starting", 42) for rank in pair()], silent_until(100))


@pytest.mark.parametrize("seen_failing", [True, False])
def test_a_lost_rank(check, seen_failing):
    ranks = [rank.train(20) for rank in pair(contract_only=True)]
    ranks[0].train(20)
    ranks[1].stay("failed", 0.25 * seen_failing).stay(None, 20)
    check(ranks, firing(32, ("RankLost", 1)))


def lost(minute, said):
    """TrainingRankLost for exactly these ranks, with these causes."""
    expected = []
    for rank, why in said.items():
        how = "vanished without finishing" if why == "vanished" else f"failed ({why})"
        annotations = {
            "summary": f"Rank {rank} of team/sft is lost",
            "description": f"Rank {rank} of team/sft {how}, and has not come back in 8m.",
            "cause": why,
        }
        expected.append(({"rank": str(rank), "severity": "critical", "cause": why}, annotations))
    return alerts(minute, "RankLost", *expected)


def vanishes(after=0):
    return lambda rank: rank.stay("training", after)


def fails(why, after=0, seconds_ago=0):
    return lambda rank: rank.stay("training", after).fail(why, seconds_ago)


# How each of three ranks ends, and which of them are named.
ENDINGS = {
    "torchrun reports a kill": ([fails("torchrun"), fails("SIGKILL", 0, 3), fails("torchrun")], {1: "SIGKILL"}),
    "one raises, and its siblings outlast it by a scrape": (
        [vanishes(0.25), vanishes(0.25), fails("OutOfMemoryError", 0, 0.1)],
        {2: "OutOfMemoryError"},
    ),
    "a node dies, and the others time out": ([fails("SIGABRT", 10), vanishes(), vanishes(10)], {1: "vanished"}),
    "one may have gone before the first error": (
        [fails("ValueError"), vanishes(), fails("SIGABRT", 1)],
        {0: "ValueError", 1: "vanished"},
    ),
    "all raise at once": ([fails("ValueError", 0, n / 3) for n in range(3)], dict.fromkeys(range(3), "ValueError")),
    "one is told to stop, and the others wait for it": ([fails("SIGTERM"), vanishes(5), vanishes(5)], {0: "SIGTERM"}),
}


@pytest.mark.parametrize("story", ENDINGS)
def test_the_first_rank_to_go_is_named_until_the_run_is_forgotten(check, story):
    endings, named = ENDINGS[story]
    ranks = [end(Rank(rank, 3).train(10)) for rank, end in enumerate(endings)]
    only_those = ever(150, "alertname, rank", *(f'{{alertname="TrainingRankLost",rank="{rank}"}}' for rank in named))
    check(ranks, silent_until(17), lost(22, named), lost(68, named), lost(85, {}), only_those)


CANCELLATIONS = {
    "scraped in turn": lambda rank: vanishes(rank % 4 / 4),
    "some catch the signal": lambda rank: (vanishes(), fails("SIGTERM", 0.5), fails("exit code 143"))[rank % 3],
    "some finish on the signal": lambda rank: vanishes() if rank % 2 else lambda each: each.stay("finished", 0.25),
}


@pytest.mark.parametrize("story", CANCELLATIONS)
def test_a_cancelled_run_raises_one_warning_and_not_what_was_pending(check, story):
    slowed = [Rank(n, 16, node=n // 8, owner="ada").train(20).train(6, mfu=0.2, data=0.5) for n in range(16)]
    said = {
        "summary": "team/sft has vanished",
        "description": "All ranks of team/sft went together without finishing, and the run has not come back in 8m. "
        "It was cancelled, pre-empted or killed as a whole.",
    }
    check(
        [CANCELLATIONS[story](n)(rank) for n, rank in enumerate(slowed)],
        alerts(40, "RunVanished", ({"owner": "ada"}, said)),
        firing(90),
        ever(160, "alertname", '{alertname="TrainingRunVanished"}'),
    )


def test_a_pre_empted_run_of_which_one_node_is_back_is_not_broken(check):
    ranks = [Rank(rank, 4).train(10) for rank in range(4)]
    ranks[0].stay(None, 2).stay("starting", 30)
    check(ranks, ever(40, "alertname", '{alertname="TrainingRunVanished"}'))


def test_a_run_that_its_script_renames_before_the_first_step_raises_nothing(check):
    unnamed = [Rank(rank, 2, "job").stay("starting", 1 + 12 * rank) for rank in range(2)]
    named = [Rank(rank, 2).stay(None, 1 + 12 * rank).stay("starting", 13 - 12 * rank).train(20) for rank in range(2)]
    check(unnamed + named, silent_until(33))


def test_however_ranks_end_the_one_that_really_went_first_is_named(check):
    """The last rank always fails of itself, so that no run reads as cancelled."""
    chance, ranks, firsts = random.Random(5), [], {}
    for run in range(30):
        delays = [chance.choice((0, 0.25, 1, 3)) + chance.uniform(0, 0.25) for _ in range(4)]
        firsts[f'{{run="{run}"}}'] = delays.index(min(delays))
        for number, after in enumerate(delays):
            end = chance.choice((vanishes(after), fails("ValueError", after), fails("SIGKILL", after)))
            end = fails("ValueError", after) if number == 3 else end
            ranks.append(end(Rank(number, 4, run=run).train(3)))
    named = 'ALERTS{alertname="TrainingRankLost", alertstate="firing"}'
    first_ones = " or ".join(f'{named[:-1]}, {run[1:-1]}, rank="{rank}"}}' for run, rank in firsts.items())
    check(ranks, equals(20, f"count by (run) ({first_ones})", dict.fromkeys(firsts, 1)))


def test_the_others_are_named_if_only_the_first_comes_back(check):
    ranks = [rank.train(10) for rank in pair()]
    ranks[0].fail("torchrun")
    ranks[1].fail("SIGKILL", 3).stay(None, 2).stay("starting", 30)
    check(ranks, lost(25, {0: "torchrun"}))


def test_a_rank_that_a_restart_left_out_is_not_blamed_for_a_later_failure(check):
    ranks = shrinks()
    ranks[0].fail("ValueError")
    check(ranks, lost(85, {0: "ValueError"}))


def test_a_finish_and_a_failure_are_told_apart_where_series_are_pushed(check):
    finishes, failing = (Rank(run=run, pushed=True).train(10) for run in ("other", "sft"))
    check([finishes.stay("finished", 0.25), failing.fail("OSError")], lost(30, {0: "OSError"}))


def test_a_job_that_fails_between_two_evaluations(check):
    check([Rank().stay(None, 0.25).fail("ImportError")], lost(12, {0: "ImportError"}))


def test_a_crash_after_an_earlier_clean_finish(check):
    rank = Rank().train(10).stay("finished", 0.25).stay(None, 1).train(10).stay(None, 20)
    check([rank], firing(35, "RunVanished"))


def test_on_nccl_a_hang_is_blamed_on_the_rank_that_has_entered_fewest_collectives_and_names_its_line(check):
    ranks = [Rank(rank, 3).train(10) for rank in range(3)]
    for rank, counts in zip(ranks, ({"a": 9}, {"a": 8, "b": 5}, {"b": 4}), strict=True):
        rank.gauges |= {f'training_collectives{{group="{group}"}}': count for group, count in counts.items()}
    ranks[2].gauges['training_hotspot_ratio{location="train.py:88 upload"}'] = 1
    said = {
        "summary": "Rank 2 of team/sft has stalled in state training",
        "description": "Rank 2 of team/sft has been in state training with no step for over 10m. "
        "Its last step was 15m 0s ago. It is at train.py:88 upload.",
    }
    labels = {"rank": "2", "severity": "critical", "state": "training"}
    check([rank.stay("training", 20) for rank in ranks], alerts(25, "Stalled", (labels, said)))
