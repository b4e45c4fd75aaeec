"""The dashboards' tables of incidents, nodes and findings."""

import re

import pytest

from contrib.grafana import colours, findings
from exporter.core.labels import ALERTS
from exporter.diagnosis.advice import ADVICE
from tests.support.dashboards import query_of
from tests.support.expectations import equals
from tests.support.histories import Rank
from tests.support.shared import ROOT

pytestmark = pytest.mark.servers


def job(run, *nodes, minutes=3, **labels):
    return [Rank(rank, len(nodes), run, node=node, **labels).train(minutes) for rank, node in enumerate(nodes)]


def crashes(ranks, cause="RuntimeError", location="train.py:7 step"):
    """The last rank is the culprit."""
    *victims, culprit = ranks
    for rank in ranks:
        rank.gauges[f'training_verdict{{kind="failed",culprit="{len(victims)}",location="{location}"}}'] = 1
    for rank in victims:
        rank.gauges["training_victim"] = 1
    return [culprit.fail(cause, 5), *(rank.fail("DistBackendError") for rank in victims)]


def hangs(ranks, minutes=5):
    ranks[-1].gauges['training_hotspot_ratio{location="data.py:9 read"}'] = 1
    for rank in ranks:
        rank.gauges["training_sync_waiting"] = int(rank is not ranks[-1])
    return [rank.stay("training", minutes) for rank in ranks]


def test_both_dashboards_keep_the_incidents_of_runs_that_have_ended(check):
    ranks = [*crashes(job("sft", "a", "b"), "OutOfMemoryError"), *hangs(job("rl", "a", "c"))]
    ranks += [rank.stay("finished", 0.25) for rank in job("done", "a", "b")]
    failed = 'verdict="failed",cause="OutOfMemoryError",rank="1",node="b",location="train.py:7 step"'
    hung = 'verdict="stalled",cause="hang",rank="1",node="c",location="data.py:9 read"'
    of_fleet, of_run = (query_of("Incidents", 75 * 60, board=board) for board in ("mfu-fleet", "mfu-run"))
    check(
        ranks,
        equals(75, "run:training_incident:timestamp", {}),
        equals(75, f"group without () ({of_run})", {f"{{{failed}}}": 1}),
        equals(
            75,
            f"group without (link, namespace) ({of_fleet})",
            {f'{{run="sft",{failed}}}': 1, f'{{run="rl",{hung}}}': 1},
        ),
    )


def test_a_node_is_blamed_once_for_each_job_that_singles_it_out(check):
    hot = Rank(run="hot", node="bad")
    hot.gauges['training_gpu_throttled{gpu_uuid="GPU-a",reason="thermal"}'] = 1
    slow = [Rank(n, 2, "slow", node=node).train(14, wait=wait) for n, node, wait in ((0, "a", 0.4), (1, "bad", 0.02))]
    ranks = [hot.train(14), *slow, *crashes(job("crash", "a", "bad")), *hangs(job("hang", "a", "bad"), 11)]
    for number in range(3):
        ranks += crashes(job("resubmitted", "a", "once", slurm_job=number))
        ranks += crashes(job(f"sweep-{number}", "lone"))
        ranks += crashes(job(f"typo-{number}", "a", "unlucky"), "KeyError")
        first, unscraped = job(f"unscraped-{number}", "a", "b")
        ranks += [first.train(11), unscraped.stay(None, 2).train(9)]
        ranks += [rank.fail("KeyError") for rank in job(f"bug-on-all-{number}", "a", "b")]
        ranks += crashes(job("bug-that-moves", "a", f"visited-{number}", slurm_job=10 + number))

    def column(heading, counts):
        query = query_of("Nodes that were the culprit", 14 * 60, heading)
        return equals(14, query, {f'{{node="{node}"}}': count for node, count in counts.items()})

    check(
        ranks,
        column("Culprit in jobs", {"bad": 4, "once": 1}),
        column("Of jobs there", {"bad": 4, "once": 1, "lone": 3, "unlucky": 3}),
        column("Failures", {"bad": 1, "once": 1}),
        *(column(kind, {"bad": 1}) for kind in ("Hangs", "Stragglers", "Throttling")),
        column("May be the job's own", {"lone": 3, "unlucky": 3}),
        equals(14, query_of("Suspect nodes", 14 * 60), {"{}": 1}),
    )


def test_a_finding_has_its_worst_ranks_line_and_the_agents_advice_also_after_the_run(check):
    line = "modeling_callbacks.py:188 upload_samples_to_object_store"
    ranks = [Rank(n, 4).spends({"backward": 0.875, ("other", "train.py:3 log"): 0.125}) for n in range(4)]
    ranks[2].spends({"backward": 0.75, ("other", line): 0.25}).gauges['training_finding_ratio{cause="host_work"}'] = (
        0.25
    )
    found = {f'{{cause="host_work",rank="2",location="{line}"}}': 0.25}
    advised = {f'{{cause="host_work",advice="{ADVICE["host_work"]}",runbook="trainingmfudrop"}}': 1}
    check(
        [rank.train(3).stay("finished", 0.25) for rank in ranks],
        *(equals(minute, query_of("Findings", 600), found) for minute in (2, 9)),
        equals(9, query_of("Findings", 600, "Advice"), advised),
    )


def test_every_link_has_its_section_and_every_verdict_its_words():
    sections = {name.lower() for name in re.findall(r"^## (\w+)$", (ROOT / "docs/runbook.md").read_text(), re.M)}
    assert {*findings.SECTIONS.values(), *map(str.lower, ALERTS)} <= sections
    rules = (ROOT / "contrib/prometheus/rules.yaml").read_text()
    assert set(re.findall(r'"verdict", "(\w+)"', rules)) == set(colours.VERDICTS)
