"""The Alertmanager example on a real Alertmanager, as it is and as values of kube-prometheus-stack."""

import itertools
import json
import time
import urllib.request

import pytest
import yaml

from contrib.generate import ALERTMANAGER
from tests.support.drill_servers import alertmanager, example_config, hurried
from tests.support.processes import eventually, get
from tests.support.shared import ROOT

pytestmark = pytest.mark.servers

RULES = yaml.safe_load((ROOT / "contrib/prometheus/rules.yaml").read_text())
NAMES = sorted({rule["alert"][8:] for group in RULES["groups"] for rule in group["rules"] if "alert" in rule})
EVERY_KIND = list(itertools.product(NAMES, ("warning", "critical")))
STACK = yaml.safe_load((ALERTMANAGER / "kube-prometheus-stack.yaml").read_text())["alertmanager"]["config"]


@pytest.fixture(params=[example_config(), STACK], ids=["plain", "stack"], scope="module")
def manager(request, tmp_path_factory):
    with alertmanager(tmp_path_factory.mktemp("example") / "own", hurried(request.param, "300ms")) as made:
        yield made


def alert(name, run, severity="warning", **labels):
    return {"alertname": f"Training{name}", "run": run, "severity": severity, **labels}


def send(manager, *alerts):
    body = json.dumps([{"labels": labels} for labels in alerts]).encode()
    get(urllib.request.Request(f"http://{manager.address}/api/v2/alerts", body, {"Content-Type": "application/json"}))


def held_back(manager, *alerts):
    """Those that are inhibited once all fire. Sources are read in order, so a last pair shows that all have been."""
    last = f"last-{time.monotonic_ns()}"
    send(manager, *alerts, alert("Stalled", last), alert("MFULow", last))

    def inhibited():
        found = json.loads(get(f"http://{manager.address}/api/v2/alerts"))
        return [each["labels"] for each in found if each["status"]["inhibitedBy"]]

    eventually(lambda: alert("MFULow", last) in inhibited())
    found = inhibited()
    return [each for each in alerts if each in found]


def heard(manager, run):
    own = [each for each in manager.notifications if any(one["labels"].get("run") == run for one in each.alerts)]
    return [(each.receiver, sorted(one["labels"]["alertname"][8:] for one in each.alerts)) for each in own]


def test_a_hang_of_two_ranks_and_all_that_follows_it_is_one_page(manager):
    send(manager, *(alert("Stalled", "hang", "critical", rank=rank) for rank in "01"))
    eventually(lambda: heard(manager, "hang"))
    after = [alert("RankLost", "hang", "critical", rank="2"), alert("RunVanished", "hang"), alert("MFUDrop", "hang")]
    assert held_back(manager, *after) == after
    time.sleep(1)
    assert heard(manager, "hang") == [("training-pager", ["Stalled", "Stalled"])]


def test_a_warning_goes_to_the_chat_and_a_later_page_still_goes_out(manager):
    send(manager, alert("Stalled", "grows"))
    eventually(lambda: heard(manager, "grows"))
    send(manager, alert("RankLost", "grows", "critical"))
    eventually(lambda: len(heard(manager, "grows")) == 2)
    assert heard(manager, "grows") == [("training-chat", ["Stalled"]), ("training-pager", ["RankLost"])]


def test_of_two_alerts_of_a_run_one_always_goes_out_and_no_warning_holds_back_a_page(manager):
    pairs = [
        [alert(name, f"pair-{number}", severity, rank="1") for name, severity in kinds]
        for number, kinds in enumerate(itertools.combinations(EVERY_KIND, 2))
    ]
    held = held_back(manager, *itertools.chain(*pairs))
    for pair in pairs:
        sent = {each["severity"] for each in pair if each not in held}
        assert min(each["severity"] for each in pair) in sent, pair  # "critical" sorts first


@pytest.mark.parametrize(
    ("cause", "effect", "rank", "is_held"),
    [
        ("RestartLoop", "RankLost", "1", True),
        ("RestartLoop", "Stalled", "1", False),
        ("LossNotFinite", "RunVanished", "1", True),
        ("LossNotFinite", "MFUDrop", "1", True),
        ("MFUDrop", "Straggler", "1", True),
        ("GPUThrottled", "Straggler", "1", True),
        ("GPUThrottled", "Straggler", "2", False),
        ("DataStarved", "MFULow", "1", True),
        ("Stalled", "MFUDrop", "1", True),
    ],
)
def test_a_cause_covers_its_effects(manager, cause, effect, rank, is_held):
    run = f"{cause}-{effect}-{rank}"
    first, second = alert(cause, run, rank="1"), alert(effect, run, rank=rank)
    assert held_back(manager, first, second) == ([second] if is_held else [])


@pytest.mark.parametrize("label", ["run", "cluster", "namespace", "slurm_job", "scope"])
def test_one_run_neither_holds_back_another_nor_shares_its_notification(manager, label):
    """The others differ in one label, which they have with another value or do not have."""
    own = {"run": f"apart-{label}", "cluster": "a", "namespace": "a", "slurm_job": "1", "scope": "a", "rank": "1"}
    noisy = [{**alert(name, "", severity), **own} for name, severity in EVERY_KIND]
    others = [{**alert("Stalled", ""), **own, label: "other"}, {**alert("Straggler", ""), **own, label: "third"}]
    others.append({name: value for name, value in (alert("MFULow", "") | own).items() if name != label})
    held = held_back(manager, *noisy, *others)
    assert [each for each in others if each in held] == []
    for other in others:
        eventually(
            lambda other=other: [other] in [[one["labels"] for one in each.alerts] for each in manager.notifications]
        )


def test_alerts_of_no_run_are_left_alone(manager):
    foreign = [{"alertname": f"Training{name}", "severity": severity} for name, severity in EVERY_KIND]
    assert held_back(manager, *foreign) == []
