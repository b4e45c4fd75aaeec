"""`helm upgrade` from the released charts, on a real API server."""

import json

import pytest
import yaml

from tests.support.cluster import CHART
from tests.support.processes import program, run
from tests.support.shared import ROOT

pytestmark = pytest.mark.servers

FIRST, SECOND = (ROOT / f"tests/released/chart-{number}.tgz" for number in (1, 2))
OWN = ("--set", "alerts.stalled.severity=page,alerts.straggler.enabled=false,alerts.stalled.limits.training=20m")


def rule_of(manifests):
    return next(each["spec"] for each in yaml.safe_load_all(manifests) if each and each["kind"] == "PrometheusRule")


def leaves(values, path=""):
    if not isinstance(values, dict) or not values:
        return {path: values}
    return {name: leaf for key, value in values.items() for name, leaf in leaves(value, f"{path}.{key}").items()}


@pytest.fixture
def upgrade(cluster):
    def upgrade(old, installed, *flags):
        cluster.helm("install", "mfu", old, *installed)
        cluster.helm("upgrade", "mfu", CHART, *flags)

    yield upgrade
    cluster.helm("uninstall", "mfu")


@pytest.mark.parametrize("old", [FIRST, SECOND])
def test_an_upgrade_gives_the_rules_of_a_new_install_with_the_same_choices(cluster, upgrade, old):
    fresh = rule_of(cluster.helm("template", "mfu", CHART, *OWN).stdout)
    upgrade(old, OWN, "--reuse-values")
    assert cluster.objects("prometheusrules")[0]["spec"] == fresh
    cluster.helm("upgrade", "mfu", CHART, "--reset-values", *OWN)
    assert cluster.objects("prometheusrules")[0]["spec"] == fresh
    (stalled,) = (rule for rule in fresh["groups"][0]["rules"] if rule.get("alert") == "TrainingStalled")
    assert stalled["labels"] == {"severity": "page"}


def test_a_value_that_the_old_chart_lacks_can_be_set_as_its_values_are_reused(cluster, upgrade):
    upgrade(FIRST, (), "--reuse-values", "--set", "inject.image=payload,alerts.restartLoop.enabled=false")
    assert len(cluster.objects("mutatingadmissionpolicies")) == 1
    alerts = {rule.get("alert") for rule in cluster.objects("prometheusrules")[0]["spec"]["groups"][0]["rules"]}
    assert "TrainingLossNotFinite" in alerts
    assert "TrainingRestartLoop" not in alerts


def test_a_default_that_was_removed_stays_removed(cluster, upgrade):
    removed = "inject.securityContext.runAsUser=null,podMonitor.labelsFromPod.team=null"
    removed += ",podMonitor.podLabels.mfu-exporter=null,podMonitor.podLabels.mine=a"
    upgrade(SECOND, ("--set", f"inject.image=payload,{removed}"), "--reuse-values")
    monitor, policy = cluster.objects("podmonitors,mutatingadmissionpolicies")
    assert monitor["spec"]["selector"] == {"matchLabels": {"mine": "a"}}
    assert "label_team" not in json.dumps(monitor)
    assert "65534" not in json.dumps(policy)


def test_every_default_that_a_released_chart_lacks_is_listed_as_added():
    now = leaves(yaml.safe_load((CHART / "values.yaml").read_text()))
    added = yaml.safe_load((CHART / "added.yaml").read_text())
    for number, chart in enumerate((FIRST, SECOND), 1):
        old = leaves(yaml.safe_load(run(program("helm"), "show", "values", chart).stdout))
        since = {name: leaf for each in added if each["valuesVersion"] > number for name, leaf in leaves(each).items()}
        assert since.keys() >= now.keys() - old.keys()
    latest = leaves(added[-1])
    assert latest == {name: now[name] for name in latest}
