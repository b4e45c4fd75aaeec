"""The default rules under `promtool test rules`: what fires, what it says, and what stays silent."""

import json

import pytest
import yaml

from contrib.generate import generated, rules
from tests.support.histories import SCRAPE_SECONDS, Rank
from tests.support.processes import program, run
from tests.support.shared import ROOT


@pytest.fixture
def check(tmp_path):
    def check(ranks, *expectations, rule_file=ROOT / "contrib/prometheus/rules.yaml"):
        case = {
            "interval": f"{SCRAPE_SECONDS}s",
            "input_series": [series for rank in ranks for series in rank.series()],
        }
        case["promql_expr_test"] = [each for each in expectations if "expr" in each]
        case["alert_rule_test"] = [each for each in expectations if "alertname" in each]
        suite = {"rule_files": [str(rule_file)], "evaluation_interval": "30s", "tests": [case]}
        (tmp_path / "suite.yaml").write_text(json.dumps(suite))
        run(program("promtool"), "test", "rules", tmp_path / "suite.yaml")

    return check


def equals(minute, expression, samples):
    expected = [{"labels": labels, "value": value} for labels, value in samples.items()]
    return {"expr": expression, "eval_time": f"{minute}m", "exp_samples": expected}


def firing(minute, *alerts):
    """Exactly these, each as its name less "Training", or as (that, rank)."""
    pairs = [alert if isinstance(alert, tuple) else (alert, None) for alert in alerts]
    labels = [f'{{alertname="Training{name}"' + ("}" if rank is None else f',rank="{rank}"}}') for name, rank in pairs]
    return equals(minute, 'count by (alertname, rank) (ALERTS{alertstate="firing"})', dict.fromkeys(labels, 1))


def silent_until(minute):
    return equals(minute, f'max_over_time(ALERTS{{alertstate="firing"}}[{minute}m])', {})


def cause(minute, labels):
    return equals(minute, "count by (cause, rank) (run:training_drop_cause:score)", {labels: 1})


def pair(**options):
    return [Rank(rank, 2, **options) for rank in range(2)]


def test_generated_files_are_current():
    program("helm")
    assert [path for path, text in generated().items() if path.read_text() != text] == [], "run `make generate`"


def test_every_alert_has_a_runbook_section():
    program("helm")
    (group,) = yaml.safe_load(rules("--set", "alerts.mfuLow.enabled=true"))["groups"]
    names = {rule["alert"] for rule in group["rules"] if "alert" in rule}
    assert len(names) == 9 and all(f"\n## {name}\n" in (ROOT / "docs/runbook.md").read_text() for name in names)


def test_job_mfu_is_a_ratio_of_sums_and_the_breakdown_sums_to_one(check):
    ranks = [rank.train(20, mfu=mfu, padding=0.1, data=0.15) for rank, mfu in zip(pair(), (0.1, 0.3), strict=True)]
    parts = {"useful": 20, "padding": 10, "data": 15, "optimizer": 5, "rest": 50}
    check(
        ranks,
        equals(
            15,
            "sum by (part) (round(100 * run:training_peak:ratio)) > 0",
            {f'{{part="{p}"}}': v for p, v in parts.items()},
        ),
    )


@pytest.mark.parametrize("history_minutes", [15, 180])
def test_a_fall_of_a_fifth_fires_within_15_minutes_and_stays(check, history_minutes):
    rank = Rank(contract_only=True).train(history_minutes).train(80, mfu=0.32).train(15)
    at = [history_minutes + minutes for minutes in (15, 75, 90)]
    check([rank], silent_until(history_minutes), firing(at[0], "MFUDrop"), firing(at[1], "MFUDrop"), firing(at[2]))


def test_a_drop_fires_when_steps_are_longer_than_the_window(check):
    check([Rank().train(120, 480).train(80, 480, mfu=0.2)], silent_until(120), firing(165, "MFUDrop"))


def test_the_alert_gives_the_run_the_figures_and_the_cause(check):
    dropped = Rank(run='a\\"b').train(30).train(20, mfu=0.25, padding=0.15)
    said = {
        "summary": 'MFU of team/a"b fell to 25%',
        "description": 'MFU of team/a"b fell from 40% to 25%, evaluation and checkpoints apart. '
        "Likeliest cause: padding across its ranks.",
        "cause": "padding across its ranks",
        "runbook_url": "docs/runbook.md#trainingmfudrop",
    }
    alert = {"exp_labels": {"namespace": "team", "run": 'a"b', "severity": "warning"}, "exp_annotations": said}
    namesake = Rank(run='a\\"b', namespace="other").train(50)
    check([dropped, namesake], {"alertname": "TrainingMFUDrop", "eval_time": "48m", "exp_alerts": [alert]})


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


@pytest.mark.parametrize("seen_failing", [True, False])
def test_a_lost_rank(check, seen_failing):
    ranks = [rank.train(20) for rank in pair(contract_only=True)]
    ranks[0].train(20)
    ranks[1].stay("failed", 0.25 * seen_failing).stay(None, 20)
    check(ranks, firing(32, ("RankLost", 1)))


def lost(minute, said):
    """TrainingRankLost for exactly these ranks, with these causes."""
    alerts = []
    for rank, why in said.items():
        how = "vanished without finishing" if why == "vanished" else f"failed ({why})"
        annotations = {
            "summary": f"Rank {rank} of team/sft is lost",
            "description": f"Rank {rank} of team/sft {how}, and has not come back in 8m.",
            "cause": why,
            "runbook_url": "docs/runbook.md#trainingranklost",
        }
        labels = {"namespace": "team", "run": "sft", "rank": str(rank), "severity": "critical"}
        alerts.append({"exp_labels": labels, "exp_annotations": annotations})
    return {"alertname": "TrainingRankLost", "eval_time": f"{minute}m", "exp_alerts": alerts}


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
    "all are killed, and scraped in turn": ([vanishes(n / 4) for n in range(3)], dict.fromkeys(range(3), "vanished")),
}


@pytest.mark.parametrize("story", ENDINGS)
def test_the_first_rank_to_go_is_named_until_the_run_is_forgotten(check, story):
    endings, named = ENDINGS[story]
    ranks = [end(Rank(rank, 3).train(10)) for rank, end in enumerate(endings)]
    ever = 'count by (rank) (max_over_time(ALERTS{alertname="TrainingRankLost", alertstate="firing"}[2h]))'
    only_those = equals(100, ever, {f'{{rank="{rank}"}}': 1 for rank in named})
    check(ranks, silent_until(17), lost(20, named), lost(68, named), lost(85, {}), only_those)


def test_the_others_are_named_if_only_the_first_comes_back(check):
    ranks = [rank.train(10) for rank in pair()]
    ranks[0].fail("torchrun")
    ranks[1].fail("SIGKILL", 3).stay(None, 2).stay("starting", 30)
    check(ranks, lost(25, {0: "torchrun"}))


def test_a_rank_that_a_restart_left_out_is_not_blamed_for_a_later_failure(check):
    ranks = shrinks()
    ranks[0].fail("ValueError")
    check(ranks, lost(85, {0: "ValueError"}))


def test_a_job_that_fails_between_two_evaluations(check):
    check([Rank().stay(None, 0.25).fail("ImportError")], lost(10, {0: "ImportError"}))


def test_a_crash_after_an_earlier_clean_finish(check):
    rank = Rank().train(10).stay("finished", 0.25).stay(None, 1).train(10).stay(None, 20)
    check([rank], firing(35, ("RankLost", 0)))


@pytest.mark.parametrize(
    ("gauges", "alerts"),
    [
        ({'training_mfu_unavailable{reason="unknown_device"}': 1}, ["MFUUnavailable"]),
        ({'training_mfu_unavailable{reason="warming_up"}': 1}, []),
        ({"training_mfu_ratio": 1.2, "training_mfu_implausible": 1}, [("MFUImplausible", 0)]),
        ({"training_mfu_ratio": 1.2, "training_mfu_implausible": 0}, []),  # FP8 against a bf16 peak
    ],
)
def test_absent_and_impossible_values(check, gauges, alerts):
    rank = Rank()
    rank.gauges |= gauges
    check([rank.train(20)], firing(15, *alerts))


def test_the_floor_is_opt_in_and_a_selector_limits_the_rules(check, tmp_path):
    program("helm")
    ranks = [Rank(namespace=namespace).train(30, mfu=0.1) for namespace in ("team", "other")]
    check(ranks, silent_until(29))
    (tmp_path / "rules.yaml").write_text(rules("--set", 'alerts.mfuLow.enabled=true,rules.selector=namespace="team"'))
    check(ranks, firing(29, "MFULow"), rule_file=tmp_path / "rules.yaml")


def with_pauses(rank):
    for _ in range(3):
        rank.train(15).step(eval=8).train(3).step(checkpoint=20)
    return rank.train(10)


def rank_zero_saves():
    saver, other = (rank.train(30, wait=0.05) for rank in pair())
    saver.step(checkpoint=20)
    other.step(1205, mfu=0.4 * 5 / 1205, wait=0.99)
    return [rank.train(30, wait=0.05) for rank in (saver, other)]


def shrinks():
    ranks = [rank.train(30).stay(None, 2) for rank in pair()]
    ranks[0].gauges["training_world_size"] = 1
    return [ranks[0].train(40), ranks[1]]


QUIET = {
    "a long warm-up": lambda: [Rank().step(forward=25).train(60)],
    "evaluation and checkpoints": lambda: [with_pauses(rank) for rank in pair()],
    "one rank saves for all": rank_zero_saves,
    "steps longer than the scrape interval": lambda: [Rank().train(120, 100)],
    "steps longer than the window": lambda: [Rank().train(120, 480)],
    "one zero sample": lambda: [Rank().train(30).step(60, mfu=0).train(40)],
    "a fall of a tenth": lambda: [Rank().train(30).train(40, mfu=0.36)],
    "a restart": lambda: [rank.train(30).stay(None, 5).step(forward=10).train(30) for rank in pair()],
    "a restart after a failure": lambda: [Rank().train(30).stay("failed", 0.25).stay(None, 3).train(40)],
    "a restart on fewer ranks": shrinks,
}


@pytest.mark.parametrize("story", QUIET)
@pytest.mark.parametrize("late_by", [0, 0.25])
def test_silence_through_to_a_clean_finish(check, story, late_by):
    """`late_by` moves the one scrape that sees the finish between two evaluations of the rules."""
    ranks = QUIET[story]()
    for rank in ranks[: 1 if story == "a restart on fewer ranks" else None]:
        rank.stay("training", late_by).stay("finished", 0.25)
    check(ranks, silent_until(240))
