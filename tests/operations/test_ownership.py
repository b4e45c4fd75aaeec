"""Whose run an alert is about: its labels and links, what a run may choose, and what keeps namesakes apart."""

import re

import pytest
import yaml

from contrib.generate import rules
from tests.support.expectations import alerts, equals, ever, silent_until
from tests.support.histories import Rank, pair
from tests.support.processes import program

pytestmark = pytest.mark.servers

OWNED = {"cluster": "east", "team": "nlp", "owner": "ada"}


@pytest.fixture
def release(tmp_path):
    def release(name, values):
        program("helm")
        (tmp_path / f"{name}.yaml").write_text(rules("--name-template", name, "--set", values))
        return tmp_path / f"{name}.yaml"

    return release


def test_every_alert_has_the_runs_labels_and_those_that_name_a_rank_have_its_node_and_pod(check):
    def ranks(run):
        scraped = {"job": "monitor", "container": "trainer"}
        return [Rank(n, 2, run, node=f"n{n}", pod=f"p{n}", instance=n, **scraped, **OWNED).train(20) for n in range(2)]

    slow, hung, broken, gone = map(ranks, ("slow", "hung", "broken", "gone"))
    slow[1].gauges |= {'training_gpu_throttled{gpu_uuid="a",reason="thermal"}': 1, "training_mfu_ratio": 2}
    slow[0].gauges |= {'training_mfu_unavailable{reason="unknown_device"}': 1, "training_mfu_floor_ratio": 0.3}
    slow[0].train(30, mfu=0.2, wait=0.5)
    slow[1].train(30, mfu=0.2, data=0.5)
    hung[0].gauges["training_sync_waiting"] = 1
    broken[1].fail("OSError")
    for rank in hung:
        rank.stay("training", 30)

    whole_runs = [f'{{alertname="Training{name}"}}' for name in ("MFUDrop", "MFULow", "MFUUnavailable", "RunVanished")]
    of_ranks = ("Straggler", "DataStarved", "GPUThrottled", "MFUImplausible", "Stalled")
    named = [f'{{alertname="Training{name}",rank="1",node="n1",pod="p1"}}' for name in (*of_ranks, "RankLost")]
    broken[0].stay("training", 5)
    owned = 'ALERTS{alertstate="firing", cluster="east", team="nlp", owner="ada", job="", instance="", container=""}'
    expected = equals(48, f"count by (alertname, rank, node, pod) ({owned})", dict.fromkeys(whole_runs + named, 1))
    check([*slow, *hung, *broken, *gone], expected, equals(48, 'count(ALERTS{alertstate="firing"})', {"{}": 10}))


def test_the_links_are_whole_once_the_chart_knows_the_addresses(check, release):
    values = "rules.grafanaUrl=https://grafana.example/,rules.runbookUrl=https://wiki.example/mfu,rules.alertLabels.a=b"
    labels = {"run": "a&b c", "cluster": "east", "slurm_job": "7_1.0"}
    said = {
        "summary": "Rank 0 of team/a&b c is waiting for data",
        "description": "Rank 0 of team/a&b c spends 50% of its training time waiting for its data loader.",
        "dashboard_url": "https://grafana.example/d/mfu-run"
        "?var-run=a%26b+c&var-namespace=team&var-cluster=east&var-slurm_job=7_1.0",
        "runbook_url": "https://wiki.example/mfu#trainingdatastarved",
    }
    expected = alerts(18, "DataStarved", (labels | {"rank": "0", "a": "b"}, said))
    check([Rank(**labels).train(20, data=0.5)], expected, rule_files=[release("linked", values)])


@pytest.mark.parametrize("label", ["cluster", "slurm_job"])
def test_a_run_does_not_hide_the_hang_of_its_namesake(check, label):
    hung, healthy = Rank(**{label: "1"}).train(5).stay("training", 16), Rank(**{label: "2"}).train(21)
    check([hung, healthy], ever(20, f"alertname, {label}", f'{{alertname="TrainingStalled",{label}="1"}}'))


def test_a_run_can_mute_an_alert_even_one_that_comes_after_its_end(check):
    muted = "TrainingDataStarved,TrainingRunVanished"
    rank = Rank(muted_alerts=muted).train(20).train(20, mfu=0.2, data=0.5)
    check([rank], ever(80, "alertname", '{alertname="TrainingMFUDrop"}'))


@pytest.mark.parametrize(
    ("values", "fired"),
    [
        ("rules.enabled=true", ["higher"]),
        ("alerts.mfuLow.enabled=true", ["higher", "none"]),
        ("alerts.mfuLow.ownFloors=false", []),
    ],
)
def test_a_runs_own_floor_wins_over_the_charts(check, release, values, fired):
    ranks = {run: Rank(run=run) for run in ("higher", "lower", "none")}
    ranks["higher"].gauges["training_mfu_floor_ratio"] = 0.15
    ranks["lower"].gauges["training_mfu_floor_ratio"] = 0.05
    expected = ever(29, "run", *(f'{{run="{run}"}}' for run in fired))
    check([rank.train(30, mfu=0.1) for rank in ranks.values()], expected, rule_files=[release("floor", values)])


def test_two_releases_stay_apart_and_apart_from_one_for_all_runs(check, release):
    strict = 'rules.selector=namespace="a",alerts.mfuLow.enabled=true,rules.alertLabels.of=a'
    lax = 'rules.selector=namespace="b",alerts.dataStarved.threshold=0.9,rules.alertLabels.of=b'
    files = [release("a", strict), release("b", lax), release("all", "rules.alertLabels.of=all")]
    ranks = [Rank(namespace=namespace).train(30, mfu=0.1, data=0.5) for namespace in "ab"]
    fired = [("MFULow", "a", "a"), ("DataStarved", "a", "a"), ("DataStarved", "all", "a"), ("DataStarved", "all", "b")]
    samples = [f'{{alertname="Training{name}",of="{of}",namespace="{namespace}"}}' for name, of, namespace in fired]
    check(ranks, ever(29, "alertname, of, namespace", *samples), rule_files=files)


def test_with_a_selector_no_rule_reads_beyond_its_release(release):
    groups = yaml.safe_load(release("a", 'rules.selector=team="x"').read_text())["groups"]
    for rule in (rule for group in groups for rule in group["rules"]):
        expression = re.sub(r'"training_[^"]*"|training_injected_by', "", rule["expr"].replace("({", "(training_any{"))
        read = re.findall(r"([\w:]*training_[\w:]+|ALERTS|kube_\w+)(\{[^}]*\})?", expression)
        own = f'scope="{rule["labels"]["scope"]}"'
        assert read
        assert all((own if re.search(":|ALERTS", name) else 'team="x"') in matchers for name, matchers in read)


def test_a_pod_that_two_monitors_scrape_counts_once(check):
    ranks = [rank.train(20) for job in "ab" for rank in pair(job=job)]
    figures = {"run:training_state:ranks": 2, "pod:training_gpus:held": 2, "run:training_gpus:useful": 0.8}
    rounded = [equals(15, f"round(10 * sum({name}))", {"{}": 10 * value}) for name, value in figures.items()]
    check(ranks, silent_until(20), *rounded)
