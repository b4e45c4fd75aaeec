import copy
import json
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
    assert applied.stdout.count("created") == 8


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
        ("networkPolicy.enabled=true", "networkPolicy.namespaces"),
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


def allows(policy, protocol, port):
    """From a pod that is neither Prometheus nor a training pod."""
    return any(
        each["protocol"] == protocol and each.get("port", 1) <= port <= each.get("endPort", each.get("port", 65535))
        for rule in policy["spec"]["ingress"]
        if "from" not in rule
        for each in rule["ports"]
    )


def test_a_network_policy_closes_only_the_agents_port_and_opens_no_other(cluster):
    def install(lists, **options):
        values = f"networkPolicy.enabled=true,rules.enabled=false,dashboards.enabled=false,{lists}"
        return cluster.helm("install", "policies", CHART, "--set", values, **options)

    for name in ("open", "closed"):
        cluster.kubectl("create", "namespace", name)
    denial = {"metadata": {"name": "deny", "namespace": "closed"}, "spec": {"podSelector": {}}}
    cluster.create({"apiVersion": "networking.k8s.io/v1", "kind": "NetworkPolicy", **denial})
    assert "closed/deny" in install("networkPolicy.namespaces={closed}", check=False).stderr
    assert "ranks off" in install("networkPolicy.closedNamespaces={open}", check=False).stderr
    install("networkPolicy.namespaces={open},networkPolicy.closedNamespaces={closed}")
    listed = cluster.kubectl("get", "networkpolicies", "-A", "-l", "app.kubernetes.io/name=mfu-exporter", "-o=json")
    cluster.helm("uninstall", "policies")
    closed, opened = json.loads(listed.stdout)["items"]
    for policy in (closed, opened):
        assert policy["spec"]["podSelector"] == {"matchLabels": {"mfu-exporter": "enabled"}}
        assert policy["spec"]["policyTypes"] == ["Ingress"]
        assert {"protocol": "TCP", "port": 21400} in policy["spec"]["ingress"][0]["ports"]
    traffic = [(protocol, port) for protocol in ("TCP", "UDP") for port in (1, 21399, 21400, 21401, 29500, 65535)]
    assert [each for each in traffic if not allows(opened, *each)] == [("TCP", 21400)]
    assert {"from": [{"podSelector": opened["spec"]["podSelector"]}]} in opened["spec"]["ingress"]
    assert len(closed["spec"]["ingress"]) == 1
    assert not any(allows(closed, *each) for each in traffic)


JOB = {"batch.kubernetes.io/job-name": "from-job"}
THIRD = {**JOB, "batch.kubernetes.io/job-completion-index": "2"}
JOBSET = {"jobset.sigs.k8s.io/jobset-name": "from-jobset", "jobset.sigs.k8s.io/job-global-index": "0"}
# What a pod serves for each rank, less the rank. An old agent does not say what its job spans.
PAGES = {
    "alone": 'run="default",spans="pod"',
    "spread": 'run="default",spans="train-gpu7-3fa2c1"',
    "old": 'run="default"',
    "named": 'run="default;mine"',
}
# A pod's name: its labels, its page, and the run that Prometheus must show for the ranks 0 and 1.
PODS = {
    "job": (JOB, "alone", "from-job"),
    "jobset": ({**THIRD, **JOBSET}, "spread", "from-jobset"),
    "jobset-old": ({**THIRD, **JOBSET}, "old", "from-jobset"),
    "jobset-sweep": ({**JOB, **JOBSET, "jobset.sigs.k8s.io/job-global-index": "1"}, "alone", "from-job"),
    "pytorchjob": ({"training.kubeflow.org/job-name": "from-pytorchjob"}, "spread", "from-pytorchjob"),
    "ray": ({"ray.io/cluster": "from-ray"}, "old", "from-ray"),
    "volcano": ({"volcano.sh/job-name": "from-volcano"}, "old", "from-volcano"),
    "lws": ({"leaderworkerset.sigs.k8s.io/name": "a", "leaderworkerset.sigs.k8s.io/group-index": "2"}, "old", "a-2"),
    "sweep-first": ({**JOB, "batch.kubernetes.io/job-completion-index": "0"}, "alone", "from-job"),
    "sweep-third": (THIRD, "alone", "from-job_2"),
    "sweep-old": (THIRD, "old", ("from-job_2", "from-job")),
    "indexed-ranks": (THIRD, "spread", "from-job"),
    "named": (JOB, "named", "default;mine"),
    "bare": ({}, "alone", "bare"),
    "bare-old": ({}, "old", "bare-old"),
    "bare-ranks": ({}, "spread", "train-gpu7-3fa2c1"),
    "owned-alone": ({}, "alone", "owned-alone"),
    "owned-ranks": ({}, "spread", "owner"),
    "opted-out": ({"mfu-exporter": "no"}, "alone", None),
}


def test_discovered_pods_are_scraped_with_the_right_labels(cluster, tmp_path):
    """The pods `agent` and `flood` serve a real agent's page, and one that is over the limit."""
    example = yaml.safe_load((ROOT / "examples/kubernetes/pytorchjob.yaml").read_text())
    template = example["spec"]["pytorchReplicaSpecs"]["Worker"]["template"]
    owner = {"apiVersion": "apps/v1", "kind": "StatefulSet", "name": "owner", "uid": "1", "controller": True}
    ports = {page: free_port() for page in (*PAGES, "flood", "agent")}
    pods = PODS | {"agent": (THIRD, "agent", None), "flood": ({}, "flood", None)}
    with ExitStack() as stack:
        for page, labels in (PAGES | {"flood": 'run="a"'}).items():
            (folder := tmp_path / page).mkdir()
            ranks = range(10_001 if page == "flood" else 2)
            (folder / "metrics").write_text("".join(f'training_mfu_ratio{{{labels},rank="{n}"}} 1\n' for n in ranks))
            stack.enter_context(
                background(program("busybox"), "httpd", "-fp", f"127.0.0.1:{ports[page]}", "-h", folder)
            )
        in_pod = {
            "KUBERNETES_SERVICE_HOST": "x",
            "MFU_EXPORTER_ADDRESS": "127.0.0.1",
            "MFU_EXPORTER_PORT": ports["agent"],
        }
        stack.enter_context(background(sys.executable, "-m", "tests.support.idle_rank", tmp_path / "order", **in_pod))
        wanted = []
        for name, (labels, page, _) in pods.items():
            spec = copy.deepcopy(template["spec"]) | {"nodeName": "gpu-1"}
            spec["containers"][0]["ports"][0]["containerPort"] = ports[page]
            labels = template["metadata"]["labels"] | {"team": "nlp", "a.b/user": "ada"} | labels
            owners = [owner] if name.startswith("owned") else []
            metadata = {"name": name, "namespace": "default", "labels": labels, "ownerReferences": owners}
            wanted.append({"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": spec})
        listed = json.dumps({"apiVersion": "v1", "kind": "List", "items": wanted})
        status = json.dumps({"status": {"phase": "Running", "podIP": "127.0.0.1"}})
        cluster.kubectl("create", "-f", "-", stdin=listed)
        cluster.kubectl("patch", "-f", "-", "--subresource=status", "--type=merge", "-p", status, stdin=listed)
        server = stack.enter_context(cluster.monitored(tmp_path, "--set", "podMonitor.labelsFromPod.owner=a.b/user"))
        expected = {
            (name, str(rank)): runs if isinstance(runs, str) else runs[rank]
            for name, (*_, runs) in PODS.items()
            for rank in range(2)
            if runs
        } | {("agent", "0"): "from-job_2"}
        found = eventually(lambda: len(found := server.query("training_mfu_ratio")) >= len(expected) and found)
        eventually(
            lambda: server.query('up{pod="flood", training_injected_by="hand"} == 0 and scrape_samples_scraped > 0')
        )
        labels = set(server.api("labels", **{"match[]": '{__name__=~"training_.*"}'}))
    assert {(s["metric"]["pod"], s["metric"]["rank"]): s["metric"]["run"] for s in found} == expected
    common = {"namespace": "default", "node": "gpu-1", "team": "nlp", "owner": "ada"}
    assert all(common.items() <= series["metric"].items() for series in found)
    assert not [label for label in labels if label.startswith(("exported_", "training_", "spans"))]
