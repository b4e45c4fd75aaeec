"""The default rules as a whole: their files, their figures, and the alerts on single readings."""

import re

import pytest
import yaml

from contrib.generate import generated
from exporter.core.labels import ALERTS
from exporter.core.phases import LOSS_OF_PEAK_PHASES
from exporter.history.shares import breakdown
from tests.support.expectations import equals, firing
from tests.support.histories import Rank, pair
from tests.support.processes import program
from tests.support.shared import ROOT

pytestmark = pytest.mark.servers

PLAIN = (ROOT / "contrib/prometheus/rules.yaml").read_text()
RULES = [rule for group in yaml.safe_load(PLAIN)["groups"] for rule in group["rules"]]


def test_generated_files_are_current():
    program("helm")
    assert [path for path, text in generated().items() if path.read_text() != text] == [], "run `make generate`"


def test_every_alert_has_a_runbook_section_and_can_be_muted():
    alerts = [rule for rule in RULES if "alert" in rule]
    assert {rule["alert"] for rule in alerts} == set(ALERTS)
    assert all(f"\n## {name}\n" in (ROOT / "docs/runbook.md").read_text() for name in ALERTS)
    assert all(f'muted_alerts!~".*{rule["alert"]}.*"' in rule["expr"] for rule in alerts)


def test_every_rule_is_explained_in_the_plain_file():
    assert len(re.findall(r"^ *# .*\n *- (?:record|alert): ", PLAIN, re.M)) == len(RULES)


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


def test_the_dashboards_split_the_peak_as_top_and_the_summary_do(check):
    rank = Rank().train(20, mfu=0.31, padding=0.07, data=0.12, wait=0.09)
    totals, seconds = rank.totals, rank.totals["training_step_duration_seconds_sum"]
    tally = {name: totals[f"training_{name}_total"] for name in ("model_flops", "promised_flops", "padding_flops")}
    tally |= {phase: totals[f'training_phase_seconds_total{{phase="{phase}"}}'] for phase in LOSS_OF_PEAK_PHASES}
    tally |= {"seconds": seconds, "communication": totals["training_sync_wait_seconds_total"]}
    parts = {f'{{part="{part}"}}': round(100 * share) for part, share in breakdown(tally, tally).items() if share}
    assert len(parts) == 6
    check([rank], equals(15, "sum by (part) (round(100 * run:training_peak:ratio)) > 0", parts))


def test_waits_have_their_own_parts_of_the_peak(check):
    ranks = pair()
    for rank, bubble in zip(ranks, (0.1, 0.3), strict=True):
        rank.gauges |= {'training_wait_ratio{part="communication"}': 0.1, 'training_wait_ratio{part="bubble"}': bubble}
    parts = {"useful": 40, "optimizer": 5, "communication": 10, "bubble": 20, "rest": 25}
    shown = {f'{{part="{part}"}}': share for part, share in parts.items()}
    query = "sum by (part) (round(100 * run:training_peak:ratio)) > 0"
    check([rank.train(20) for rank in ranks], equals(15, query, shown))


@pytest.mark.parametrize(("pipelined", "alerts"), [(False, [("Straggler", 1)]), (True, [])])
def test_the_slow_rank_is_found_where_waits_are_sampled(check, pipelined, alerts):
    ranks = pair(contract_only=True)
    for rank, share in zip(ranks, (0.4, 0.02), strict=True):
        rank.gauges['training_wait_ratio{part="communication"}'] = share
        rank.gauges |= {'training_wait_ratio{part="bubble"}': 0.1} if pipelined else {}
    check([rank.train(25) for rank in ranks], firing(20, *alerts))


def test_the_figures_are_steady_when_a_window_holds_no_step(check):
    figures = {"mfu:ratio": 0.4, "mfu_between_pauses:ratio": 0.4, "goodput:ratio": 1, "peak:ratio": 1}
    expected = [
        equals(minute, f"round(100 * sum(run:training_{name}))", {"{}": round(100 * value)})
        for name, value in figures.items()
        for minute in (42, 47)
    ]
    check([rank.train(64, 480) for rank in pair()], *expected)


@pytest.mark.parametrize(
    ("gauges", "alerts"),
    [
        ({'training_mfu_unavailable{reason="unknown_device"}': 1}, ["MFUUnavailable"]),
        ({'training_mfu_unavailable{reason="warming_up"}': 1}, []),
        ({'training_mfu_unavailable{reason="idle"}': 1}, []),
        ({"training_mfu_ratio": 1.2, "training_mfu_implausible": 1}, [("MFUImplausible", 0)]),
        ({"training_mfu_ratio": 1.2, "training_mfu_implausible": 0}, []),  # FP8 against a bf16 peak
    ],
)
def test_absent_and_impossible_values(check, gauges, alerts):
    rank = Rank()
    rank.gauges |= gauges
    check([rank.train(20)], firing(15, *alerts))
