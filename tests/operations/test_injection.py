"""Pods that a real API server has mutated. There is no kubelet, so their commands are run here, as it would."""

import shutil
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import CHART
from tests.support.payload import SCRIPT
from tests.support.processes import background, eventually, free_port, program, run
from tests.support.shared import ROOT

pytestmark = [pytest.mark.servers, pytest.mark.network, pytest.mark.shared]

GPU = {"limits": {"nvidia.com/gpu": 1}}
HOME = "/opt/mfu-exporter"


def pod(name="any", labels=None, namespace="gpus", spec=None, **trainer):
    containers = [{"name": "logs", "image": "logs"}, {"name": "trainer", "image": "own", "resources": GPU} | trainer]
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": containers, **(spec or {})}}


def method_of(admitted):
    return admitted["metadata"].get("annotations", {}).get("mfu-exporter/injected-by")


@pytest.fixture(scope="module")
def admit(cluster):
    def admit(wanted):
        return cluster.create(wanted, "--dry-run=server")

    cluster.helm(
        "install", "mfu", CHART, "--set", "inject.image=mfu-exporter-payload:0.2.0,inject.imagePullSecrets={ours}"
    )
    for name, level in (("gpus", "privileged"), ("strict", "restricted")):
        labels = {"mfu-exporter/inject": "enabled", "pod-security.kubernetes.io/enforce": level}
        cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})
    eventually(lambda: method_of(admit(pod())))
    return admit


@pytest.mark.parametrize(
    "wanted",
    [
        pod(namespace="default"),
        pod(labels={"mfu-exporter": "disabled"}),
        pod(labels={"mfu-exporter": "enabled"}),
        pod(resources={}),
        pod(resources={"limits": {"nvidia.com/gpu": 0, "cpu": 1}}),
        pod(spec={"volumes": [{"name": "mfu-exporter", "emptyDir": {}}]}),
    ],
)
def test_other_pods_are_left_alone(admit, wanted):
    admitted = admit(wanted)
    assert method_of(admitted) is None
    assert "initContainers" not in admitted["spec"]


def test_a_pod_that_no_way_fits_is_told_so_and_otherwise_left_alone(admit):
    home = {"volumes": [{"name": "home", "emptyDir": {}}]}
    admitted = admit(pod(spec=home, volumeMounts=[{"name": "home", "mountPath": "/root"}]))
    assert method_of(admitted) == "none"
    assert "initContainers" not in admitted["spec"]


def test_a_restricted_and_guaranteed_pod_stays_both_and_keeps_all_that_it_had(admit):
    locked = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    common = {"securityContext": locked, "resources": {"limits": {"cpu": "1", "memory": "1Gi"}}}
    env = [{"name": "B", "value": "1"}, {"name": "A", "value": "$(B)"}, {"name": "B", "value": "2"}]
    own = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    spec = {"securityContext": own, "initContainers": [{"name": "fetch", "image": "fetch", **common}]}
    wanted = pod(labels={"a": "b"}, namespace="strict", spec=spec, env=env, command=["python"], args=["train.py"])
    wanted["spec"]["containers"][0] |= common | {"ports": [{"containerPort": 21400}]}
    wanted["spec"]["containers"][1] |= common | {
        "resources": {"limits": {"cpu": "1", "memory": "1Gi", "amd.com/gpu": 1}}
    }
    admitted = admit(wanted)
    trainer = admitted["spec"]["containers"][1]
    assert admitted["status"]["qosClass"] == "Guaranteed"
    assert admitted["metadata"]["labels"] == {"a": "b", "mfu-exporter": "enabled"}
    assert [each["name"] for each in admitted["spec"]["initContainers"]] == ["fetch", "mfu-exporter"]
    assert (trainer["env"], trainer["command"][2:], trainer["args"]) == (env, ["python"], ["train.py"])
    assert "ports" not in trainer, "the pod has that port already"


def test_the_documented_patch_makes_the_same_pod(admit, cluster):
    folder = ROOT / "examples/kubernetes/inject"
    jobs = (folder / "job.yaml").read_text(), cluster.kubectl("kustomize", folder).stdout
    by_policy, by_patch = (
        admit(pod() | {"spec": template["spec"], "metadata": pod()["metadata"] | template.get("metadata", {})})
        for template in (yaml.safe_load(job)["spec"]["template"] for job in jobs)
    )
    assert (method_of(by_policy), method_of(by_patch)) == ("command", None)
    assert by_policy["spec"].pop("imagePullSecrets") == [{"name": "ours"}]
    assert by_policy["spec"] == by_patch["spec"]
    assert by_policy["metadata"]["labels"] == by_patch["metadata"]["labels"]


def as_the_kubelet_would(admitted, payload, root, entrypoint, image_variables):
    """Runs the init container, and returns the trainer's command and variables. Its paths are under `root`."""

    def here(text):
        return (
            text.replace(HOME, f"{root}{HOME}")
            .replace("/root/.local", f"{root}/root/.local")
            .replace("/payload/", f"{root}/payload/")
        )

    shutil.copytree(payload, root / "payload")
    shutil.copy(program("busybox"), root / "payload/sh")  # as the image's recipe does
    Path(here(HOME)).mkdir(parents=True)
    run(program("busybox"), *map(here, admitted["spec"]["initContainers"][0]["command"]))
    trainer = admitted["spec"]["containers"][1]
    for mount in trainer["volumeMounts"]:
        if "subPath" in mount:
            (path := Path(here(mount["mountPath"]))).parent.mkdir(parents=True)
            path.write_text(here(Path(here(HOME), mount["subPath"]).read_text()))
    fields = {"metadata.uid": admitted["metadata"]["uid"]}
    variables = {
        each["name"]: here(each["value"]) if "value" in each else fields[each["valueFrom"]["fieldRef"]["fieldPath"]]
        for each in trainer.get("env", ())
    }
    return map(here, trainer.get("command", entrypoint)), image_variables | variables | {"HOME": root / "root"}


def test_a_script_that_never_mentions_the_product_is_scraped_and_keeps_its_pythonpath(
    admit, cluster, payload, bare_python, tmp_path, monkeypatch
):
    monkeypatch.delenv("MFU_EXPORTER_PORT")
    (own := tmp_path / "own").mkdir()
    (own / "only_on_the_jobs_path.py").touch()
    (script := tmp_path / "train.py").write_text("import only_on_the_jobs_path" + SCRIPT)
    command, on_host = [str(bare_python), str(script)], {"hostNetwork": True}
    # Outside a virtual environment, as in most training images.
    base, packages = Path(sys.executable).resolve(), next(bare_python.parents[1].glob("lib/*/site-packages"))
    port = [{"name": "mfu-metrics", "containerPort": free_port()}]
    pods = [
        (pod("pythonpath", env=[{"name": "PYTHONPATH", "value": str(own)}], ports=port), command, "/lost/anyway"),
        (pod("command", command=command, spec=on_host), None, own),
        (pod("user-site", spec=on_host), [str(base), str(script)], f"{own}:{packages}"),
    ]
    with ExitStack() as stack:
        for wanted, entrypoint, image_path in pods:
            name = wanted["metadata"]["name"]
            wanted["metadata"]["labels"] = {"batch.kubernetes.io/job-name": name}
            admitted = cluster.create(wanted)
            assert method_of(admitted) == name
            assert "hostNetwork" not in wanted["spec"] or "ports" not in admitted["spec"]["containers"][1]
            image = {"PYTHONPATH": image_path, "MFU_EXPORTER_PEAK_FLOPS": 1e9}
            image |= {"MFU_EXPORTER_PORT": port[0]["containerPort"]} if name == "pythonpath" else {}
            started, variables = as_the_kubelet_would(admitted, payload, tmp_path / name, entrypoint, image)
            stack.enter_context(background(*started, log=tmp_path / f"{name}.log", **variables))
            cluster.mark_running(admitted)
        server = stack.enter_context(cluster.monitored(tmp_path))
        found = eventually(lambda: len(found := server.query("training_mfu_ratio > 0")) >= 3 and found)
        assert len(server.query("up")) == 3
    assert sorted((each["metric"]["pod"], each["metric"]["run"]) for each in found) == [
        (name, name) for name in ("command", "pythonpath", "user-site")
    ]


def test_a_pod_on_an_ipv6_hosts_network_gets_a_valid_address(admit, cluster, tmp_path):
    """It is only discovered: the selector keeps the other pods out, and the interval is too long for a scrape."""
    admitted = cluster.create(pod("six", {"family": "six"}, spec={"hostNetwork": True}))
    cluster.mark_running(admitted, "::1")
    never = "podMonitor.relabelings[0].targetLabel=__scrape_interval__,podMonitor.relabelings[0].replacement=100y"
    with cluster.monitored(tmp_path, "--set", f"podMonitor.podLabels.family=six,{never}") as server:
        (target,) = eventually(lambda: server.api("targets")["activeTargets"])
    digits = "".join(filter(str.isdigit, admitted["metadata"]["uid"]))[:3]
    assert target["scrapeUrl"] == f"http://[::1]:22{digits}/metrics"
