import json
import shutil
import sys
from contextlib import ExitStack

import pytest
import yaml

from contrib.generate import rules as plain_rules
from tests.support.cluster import CHART
from tests.support.processes import background, eventually, free_port, program, run
from tests.support.shared import ROOT

pytestmark = pytest.mark.servers

KINDS = "podmonitors,prometheusrules,configmaps"


def test_install_upgrade_and_uninstall(cluster, tmp_path):
    notes = cluster.helm("install", "mfu", CHART).stdout
    assert "mfu-exporter: enabled" in notes
    assert "name: mfu-metrics" in notes
    assert "21400" in notes
    monitor, rules, *boards = cluster.objects(KINDS)
    assert monitor["metadata"]["labels"]["release"] == rules["metadata"]["labels"]["release"] == "kube-prometheus-stack"
    assert [board["metadata"]["labels"]["grafana_dashboard"] for board in boards] == ["1", "1"]
    assert [json.loads(*board["data"].values())["uid"] for board in boards] == ["mfu-fleet", "mfu-run"]

    changes = "prometheusRelease=mine,alerts.mfuDrop.threshold=0.3,dashboards.enabled=false,podMonitor.namespaces={a}"
    warned = cluster.helm("upgrade", "mfu", CHART, "--set", changes, "--set", "alerts.straggler.for=5m").stdout
    assert "WARNING: alerts.straggler.for" in warned
    assert "WARNING" not in notes
    monitor, rules = cluster.objects(KINDS)
    assert monitor["spec"]["namespaceSelector"] == {"matchNames": ["a"]}
    assert "(1 - 0.3)" in json.dumps(rules)
    (tmp_path / "rules.yaml").write_text(json.dumps(rules["spec"]))
    run(program("promtool"), "check", "rules", tmp_path / "rules.yaml")

    cluster.helm("uninstall", "mfu")
    assert cluster.objects(KINDS) == []


def test_the_server_accepts_every_field(cluster):
    extras = "podMonitor.relabelings[0].targetLabel=a,rules.alertLabels.a=b,rules.selector=a='b',inject.image=payload"
    manifests = cluster.helm("template", CHART, "--set", extras).stdout + (
        ROOT / "examples/kubernetes/job.yaml"
    ).read_text().replace("# One", "---\n#")
    applied = cluster.kubectl("apply", "--dry-run=server", "--validate=strict", "-f", "-", stdin=manifests)
    assert applied.stdout.count("created") == 7


@pytest.mark.parametrize(
    ("wrong", "named"),
    [
        ('alerts.mfuDrop.for="soon"', "mfuDrop"),
        ("alerts.mfuDrop.threshold=20", "threshold"),
        ("alerts.mfuDrpo.enabled=true", "mfuDrpo"),
        ('rules.selector="namespace=team"', "selector"),
        ('rules.selector="{namespace=\\"team\\"}"', "selector"),
        ('rules.window="0s"', "window"),
        ('rules.alertLabels={"example.org/team": "a"}', "example.org/team"),
        ('podMonitor.port="21400"', "port"),
        ('podMonitor.interval="1m30s"', "twice podMonitor.interval"),
        ('rules.interval="2m"', "longer than rules.interval"),
        ('rules.grafanaUrl="grafana.example"', "grafanaUrl"),
        ('inject.image="my image"', "image"),
        ('inject.imgae="mine"', "imgae"),
        ('inject.resources.limits.memory="64 MB"', "memory"),
        ('inject.namespaceLabels={"mfu-exporter/inject": null}', "namespaceLabels"),
        ('podMonitor.labelsFromPod={"rank": "team"}', "rank"),
        ('podMonitor.labelsFromPod={"owner": "my label"}', "owner"),
        ("gpuResources=[]", "gpuResources"),
        ('alerts.runVanished.for="later"', "runVanished"),
    ],
)
def test_a_wrong_value_is_refused(wrong, named):
    refused = run(program("helm"), "template", CHART, "--set-json", wrong, check=False)
    assert refused.returncode != 0
    assert named in refused.stderr


def test_a_selector_of_several_matchers_makes_valid_rules(tmp_path):
    program("helm")
    selector = """namespace=~"team-.*|a\\"b", run != 'x, y}',"""
    (tmp_path / "values.json").write_text(json.dumps({"rules": {"selector": selector}}))
    (tmp_path / "rules.yaml").write_text(plain_rules("--values", tmp_path / "values.json"))
    run(program("promtool"), "check", "rules", tmp_path / "rules.yaml")
    assert selector.rstrip(",") in (tmp_path / "rules.yaml").read_text()


def test_the_released_values_still_make_valid_rules(tmp_path):
    """`helm upgrade --reuse-values` gives the chart these, and none of its newer defaults."""
    shutil.copytree(CHART, tmp_path / "chart")
    shutil.copy(ROOT / "tests/released/values.yaml", tmp_path / "chart")
    _, rules = list(yaml.safe_load_all(run(program("helm"), "template", tmp_path / "chart").stdout))[-2:]
    (tmp_path / "rules.yaml").write_text(json.dumps(rules["spec"]))
    run(program("promtool"), "check", "rules", tmp_path / "rules.yaml")
    assert "TrainingRankLost" in json.dumps(rules)
    assert "runbook_url" not in json.dumps(rules)


JOB = {"batch.kubernetes.io/job-name": "from-job"}
# A pod's name: its labels, the run's own name, and the run that Prometheus must show.
PODS = {
    "job": (JOB, "", "from-job"),
    "jobset": ({**JOB, "jobset.sigs.k8s.io/jobset-name": "from-jobset"}, "", "from-jobset"),
    "pytorchjob": ({"training.kubeflow.org/job-name": "from-pytorchjob"}, "", "from-pytorchjob"),
    "ray": ({"ray.io/cluster": "from-ray"}, "", "from-ray"),
    "volcano": ({"volcano.sh/job-name": "from-volcano"}, "", "from-volcano"),
    "lws": ({"leaderworkerset.sigs.k8s.io/name": "set", "leaderworkerset.sigs.k8s.io/group-index": "2"}, "", "set-2"),
    "named": (JOB, "default;mine", "default;mine"),
    "bare": ({}, "", "default"),
    "opted-out": ({"mfu-exporter": "no"}, "", None),
}


def test_discovered_pods_are_scraped_with_the_right_labels(cluster, tmp_path):
    example = yaml.safe_load((ROOT / "examples/kubernetes/pytorchjob.yaml").read_text())
    template = example["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]
    ports = {own: free_port() for own in ("", "default;mine")}
    with ExitStack() as stack:
        for own, port in ports.items():
            command = (sys.executable, "-m", "tests.support.idle_rank", tmp_path / f"{port}.order")
            stack.enter_context(background(*command, MFU_EXPORTER_PORT=port, MFU_EXPORTER_RUN=own))
        for name, (labels, own, _) in PODS.items():
            template["spec"]["containers"][0]["ports"][0]["containerPort"] = ports[own]
            metadata = {
                "name": name,
                "labels": template["metadata"]["labels"] | {"team": "nlp", "a.b/user": "ada"} | labels,
            }
            pod = {
                "apiVersion": "v1",
                "kind": "Pod",
                "metadata": metadata,
                "spec": {**template["spec"], "nodeName": "gpu-1"},
            }
            cluster.mark_running(cluster.create(pod))
        server = stack.enter_context(cluster.monitored(tmp_path, "--set", "podMonitor.labelsFromPod.owner=a.b/user"))
        found = eventually(lambda: len(found := server.query("training_mfu_ratio")) >= len(PODS) - 1 and found)
        labels = set(server.api("labels", **{"match[]": '{__name__=~"training_.*"}'}))
    assert {s["metric"]["pod"]: s["metric"]["run"] for s in found} == {
        name: pod[2] for name, pod in PODS.items() if pod[2]
    }
    common = {"namespace": "default", "node": "gpu-1", "rank": "0", "team": "nlp", "owner": "ada"}
    assert all(common.items() <= series["metric"].items() for series in found)
    assert not [label for label in labels if label.startswith("exported_") or label == "training_job"]
