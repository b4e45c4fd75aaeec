"""Pods that a real API server has mutated. There is no kubelet, so their containers are run here, as it would."""

import json
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest
import yaml

from tests.support.cluster import CHART
from tests.support.payload import SCRIPT
from tests.support.pods import Kubelet
from tests.support.processes import background, eventually, free_port, program, run
from tests.support.shared import ROOT

pytestmark = [pytest.mark.servers, pytest.mark.network, pytest.mark.shared]

GPU = {"limits": {"nvidia.com/gpu": 1}}
BASE_PYTHON = str(Path(sys.executable).resolve())  # outside a virtual environment, as in most training images
# What a job finds: whether the agent's hooks are armed, the modules that it names, and its variables.
LOOK = """
import importlib.util, json, os, site, sys
found = [name for name in sys.argv[1:] if importlib.util.find_spec(name)]
armed = "_mfu_exporter_hooks" in sys.modules
print(json.dumps({"armed": armed, "found": found, "user_base": site.getuserbase(), **os.environ}))
"""


def pod(name="any", labels=None, namespace="gpus", spec=None, **trainer):
    containers = [{"name": "logs", "image": "logs"}, {"name": "trainer", "image": "own", "resources": GPU} | trainer]
    metadata = {"name": name, "namespace": namespace, "labels": labels}
    return {"apiVersion": "v1", "kind": "Pod", "metadata": metadata, "spec": {"containers": containers, **(spec or {})}}


def method_of(admitted):
    return admitted["metadata"].get("annotations", {}).get("mfu-exporter/injected-by")


def add_namespace(cluster, name, level="privileged"):
    labels = {"mfu-exporter/inject": "enabled", "pod-security.kubernetes.io/enforce": level}
    cluster.create({"apiVersion": "v1", "kind": "Namespace", "metadata": {"name": name, "labels": labels}})


def add_module(folder, name):
    folder.mkdir(parents=True)
    (folder / f"{name}.py").touch()
    return folder


def user_site(base):
    return base / f"lib/python3.{sys.version_info.minor}/site-packages"


@pytest.fixture(scope="module")
def admit(cluster):
    def admit(wanted):
        return cluster.create(wanted, "--dry-run=server")

    cluster.helm(
        "install", "mfu", CHART, "--set", "inject.image=mfu-exporter-payload:0.2.0,inject.imagePullSecrets={ours}"
    )
    add_namespace(cluster, "gpus")
    add_namespace(cluster, "strict", "restricted")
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
        pod(spec={"volumes": [{"name": "a"}]}, volumeMounts=[{"name": "a", "mountPath": "/mfu-exporter/"}]),
        pod(spec={"os": {"name": "windows"}}),
    ],
)
def test_other_pods_are_left_alone(admit, wanted):
    admitted = admit(wanted)
    assert method_of(admitted) is None
    assert "initContainers" not in admitted["spec"]


@pytest.mark.parametrize(
    "resources",
    [{"claims": [{"name": "a"}]}, {"limits": {"nvidia.com/mig-1g.10gb": 1}}, {"limits": {"nvidia.com/gpu.shared": 1}}],
)
def test_a_claim_and_a_part_of_a_gpu_count(admit, resources):
    claim = {"resourceClaims": [{"name": "a", "resourceClaimTemplateName": "h100"}]}
    admitted = admit(pod(spec=claim, resources=resources, command=["python"]))
    assert admitted["spec"]["containers"][1]["command"][2:] == ["python"]
    assert admitted["spec"]["initContainers"][0]["resources"] == {}
    assert admitted["status"]["qosClass"] == "BestEffort"


def test_a_restricted_and_guaranteed_pod_stays_both_and_keeps_all_that_it_had(admit):
    locked = {"allowPrivilegeEscalation": False, "capabilities": {"drop": ["ALL"]}}
    common = {"securityContext": locked, "resources": {"limits": {"cpu": "1", "memory": "1Gi"}}}
    env = [{"name": "B", "value": "1"}, {"name": "A", "value": "$(B)"}, {"name": "B", "value": "2"}]
    own = {"runAsNonRoot": True, "seccompProfile": {"type": "RuntimeDefault"}}
    spec = {"securityContext": own, "initContainers": [{"name": "fetch", "image": "fetch", **common}]}
    given = {"env": env, "envFrom": [{"configMapRef": {"name": "a"}}], "imagePullPolicy": "Never"}
    wanted = pod(labels={"a": "b"}, namespace="strict", spec=spec, args=["train.py"], **given)
    wanted["spec"]["containers"][0] |= common | {"ports": [{"containerPort": 21400}]}
    wanted["spec"]["containers"][1] |= common | {
        "resources": {"limits": {"cpu": "1", "memory": "1Gi", "amd.com/gpu": 1}}
    }
    admitted = admit(wanted)
    trainer, inits = admitted["spec"]["containers"][1], admitted["spec"]["initContainers"]
    assert admitted["status"]["qosClass"] == "Guaranteed"
    assert admitted["metadata"]["labels"] == {"a": "b", "mfu-exporter": "enabled"}
    assert admitted["spec"]["imagePullSecrets"] == [{"name": "ours"}]
    assert [each["image"] for each in inits] == ["fetch", "mfu-exporter-payload:0.2.0", "own"]
    assert [each["resources"]["limits"]["cpu"] for each in inits[1:]] == ["999m", "999m"], "or CPUs would be reserved"
    assert given.items() <= inits[2].items()
    assert (trainer["env"][:-1], trainer["args"]) == (env, ["train.py"])
    assert "ports" not in trainer, "the pod has that port already"
    assert admit(admitted)["spec"] == admitted["spec"], "a copy of it is not injected twice"


@pytest.mark.parametrize(
    ("name", "limit", "gpus"),
    [
        ("bounds", {"min": {"cpu": "2"}, "max": {"memory": "64Gi"}, "maxLimitRequestRatio": {"memory": "2"}}, None),
        ("gpus-at-most", {"max": {"nvidia.com/gpu": "8"}}, "2"),
        ("a-gpu-each", {"min": {"nvidia.com/gpu": "1"}}, "2"),
    ],
)
def test_a_pod_that_just_fits_its_limit_range_and_quota_still_does(admit, cluster, name, limit, gpus):
    requests = {"cpu": "2", "memory": "2Gi", "ephemeral-storage": "1Gi", "nvidia.com/gpu": "2"}
    limits = requests | {"memory": "4Gi"}
    hard = {f"requests.{key}": value for key, value in requests.items()} | {"limits.cpu": "2", "limits.memory": "4Gi"}
    whole = {"type": "Pod", "max": {"memory": "4Gi", "cpu": "2"}}
    add_namespace(cluster, name)
    common = {"apiVersion": "v1", "metadata": {"name": name, "namespace": name}}
    cluster.create(common | {"kind": "LimitRange", "spec": {"limits": [{"type": "Container"} | limit, whole]}})
    cluster.create(common | {"kind": "ResourceQuota", "spec": {"hard": hard}})
    counted = json.dumps({"status": {"hard": hard, "used": dict.fromkeys(hard, "0")}})  # as its controller would
    cluster.kubectl("patch", "quota", name, "-n", name, "--subresource=status", "--type=merge", "-p", counted)
    wanted = pod(namespace=name, resources={"requests": requests, "limits": limits})
    del wanted["spec"]["containers"][0]
    larger = json.dumps(wanted).replace('"2Gi"', '"3Gi"')
    dry_run = ("create", "--dry-run=server", "-f", "-")
    eventually(lambda: "exceeded quota" in cluster.kubectl(*dry_run, stdin=larger, check=False).stderr)
    inits = admit(wanted)["spec"]["initContainers"]
    assert [each["resources"]["limits"].get("nvidia.com/gpu") for each in inits] == [gpus, gpus]


def by_the_documented_patch(cluster, command):
    job = yaml.safe_load(cluster.kubectl("kustomize", ROOT / "examples/kubernetes/inject").stdout)
    template = job["spec"]["template"]
    template["spec"]["containers"][0]["command"][-2:] = command
    return pod(labels=template["metadata"]["labels"]) | {"spec": template["spec"]}


@pytest.mark.parametrize("way", ["pythonpath", "command", "user-base", "patch"])
@pytest.mark.parametrize("disk", ["free", "full"])
def test_a_job_keeps_its_modules_and_variables_even_if_the_copy_fails(admit, cluster, payload, tmp_path, way, disk):
    own = add_module(tmp_path / "own", "on_the_path")
    command = [BASE_PYTHON, "-c", LOOK, "on_the_path", "of_the_user"]
    trainer = {"pythonpath": {"env": [{"name": "PYTHONPATH", "value": str(own)}]}, "command": {"command": command}}
    opt = {
        "spec": {"volumes": [{"name": "opt"}]},
        "volumeMounts": [{"name": "opt", "mountPath": "/opt", "readOnly": True}],
    }
    opt = {} if BASE_PYTHON.startswith("/opt") else opt
    admitted = admit(
        by_the_documented_patch(cluster, command) if way == "patch" else pod(**opt, **trainer.get(way, {}))
    )
    assert method_of(admitted) == (None if way == "patch" else way)
    kubelet = Kubelet(admitted, tmp_path, payload, PYTHONPATH=own, **{"dotted.name": "kept"})
    add_module(user_site(kubelet.home / ".local"), "of_the_user")
    kubelet.initialize(*("--size", 100_000, "--tmpfs", "/mfu-exporter") if disk == "full" else ())
    done = run(*kubelet.trainer(entrypoint=command))
    seen = json.loads(done.stdout)
    assert (seen["armed"], seen["found"], done.stderr) == (disk == "free", command[-2:], "")
    assert seen["user_base"] == str(kubelet.home / ".local")
    assert way == "patch" or seen["dotted.name"] == "kept"
    assert "PYTHONUSERBASE" not in seen


def test_an_images_own_user_base_is_kept_and_a_child_in_a_virtual_environment_gets_the_agent(admit, payload, tmp_path):
    add_module(user_site(base := tmp_path / "py root"), "of_the_image")
    kubelet = Kubelet(admit(pod()), tmp_path, payload, PYTHONUSERBASE=base)
    for _ in range(2):  # as after a node's restart
        kubelet.initialize()
    launcher = f"import of_the_image, subprocess; subprocess.run({[sys.executable, '-c', LOOK]})"
    seen = json.loads(run(*kubelet.trainer(entrypoint=[BASE_PYTHON, "-c", launcher])).stdout)
    assert (seen["armed"], seen["PYTHONUSERBASE"]) == (True, str(base))


@pytest.mark.parametrize(("field", "own_setting"), [("command", ""), ("args", ""), ("command", "SetEnv MINE=1")])
def test_a_rank_that_is_started_through_sshd_gets_the_agent(admit, payload, tmp_path, field, own_setting):
    """The worker of an MPIJob that is not root. Its own SetEnv would be hidden by another, so that wins."""
    key, config, look, port = tmp_path / "key", tmp_path / "sshd_config", tmp_path / "look.py", free_port()
    run(program("ssh-keygen"), "-q", "-t", "ed25519", "-N", "", "-f", key)
    settings = [f"ListenAddress 127.0.0.1:{port}", f"HostKey {key}", f"AuthorizedKeysFile {key}.pub", own_setting]
    config.write_text("\n".join([*settings, "StrictModes no", "PidFile none"]))
    look.write_text(LOOK)
    labels = 'team=a "b" \\ $(c)'
    admitted = admit(pod(spec={"hostNetwork": True}, **{field: [program("sshd"), "-De", "-f", str(config)]}))
    assert method_of(admitted) == "sshd"
    kubelet = Kubelet(admitted, tmp_path, payload, MFU_EXPORTER_LABELS=labels, SECRET="of the container")
    kubelet.initialize()
    options = ("StrictHostKeyChecking=no", "UserKnownHostsFile=/dev/null", "IdentitiesOnly=yes", "IdentityAgent=none")
    ssh = (program("ssh"), "-F", "none", "-i", key, "-p", port, *(f"-o{each}" for each in options), "trainer@127.0.0.1")
    with background(*kubelet.trainer(entrypoint=["env"])):
        seen = json.loads(eventually(lambda: run(*ssh, sys.executable, look, check=False).stdout))
        with_mpiruns_path = json.loads(run(*ssh, "PYTHONPATH=/of/the/launcher", BASE_PYTHON, look).stdout)
    assert seen["armed"] == with_mpiruns_path["armed"] == (not own_setting)
    expected = {"MFU_EXPORTER_LABELS": labels, "MFU_EXPORTER_POD_UID": admitted["metadata"]["uid"]}
    assert (
        {"MINE": "1"} if own_setting else expected | {"KUBERNETES_SERVICE_HOST": "127.0.0.1"}
    ).items() <= seen.items()
    assert "SECRET" not in seen


def test_a_script_that_never_mentions_the_product_is_scraped_and_keeps_its_pythonpath(
    admit, cluster, payload, bare_python, tmp_path
):
    own = add_module(tmp_path / "own", "only_on_the_jobs_path")
    (script := tmp_path / "train.py").write_text("import only_on_the_jobs_path" + SCRIPT)
    command, on_host = [str(bare_python), str(script)], {"hostNetwork": True}
    packages = next(bare_python.parents[1].glob("lib/*/site-packages"))
    port = [{"name": "mfu-metrics", "containerPort": free_port()}]
    pods = [
        (pod("pythonpath", env=[{"name": "PYTHONPATH", "value": str(own)}], ports=port), command, "/lost/anyway"),
        (pod("command", command=command, spec=on_host), None, own),
        (pod("user-base", spec=on_host), [BASE_PYTHON, str(script)], f"{own}:{packages}"),
    ]
    with ExitStack() as stack:
        for wanted, entrypoint, image_path in pods:
            name, admitted = wanted["metadata"]["name"], cluster.create(wanted)
            assert method_of(admitted) == name
            assert "hostNetwork" not in wanted["spec"] or "ports" not in admitted["spec"]["containers"][1]
            image = {"PYTHONPATH": image_path, "MFU_EXPORTER_PEAK_FLOPS": 1e9}
            image |= {"MFU_EXPORTER_PORT": port[0]["containerPort"]} if name == "pythonpath" else {}
            kubelet = Kubelet(admitted, tmp_path / name, payload, **image)
            kubelet.initialize()
            stack.enter_context(background(*kubelet.trainer(entrypoint=entrypoint)))
            cluster.mark_running(admitted)
        server = stack.enter_context(cluster.monitored(tmp_path))
        found = eventually(lambda: len(found := server.query("training_mfu_ratio > 0")) >= 3 and found)
        ways = sorted(each["metric"]["training_injected_by"] for each in server.query("up"))
    assert ways == ["command", "pythonpath", "user-base"]
    assert sorted((each["metric"]["pod"], each["metric"]["run"]) for each in found) == [(name, name) for name in ways]


def test_a_pod_on_an_ipv6_hosts_network_gets_a_valid_address(admit, cluster, tmp_path):
    """It is only discovered: the selector keeps the other pods out, and the interval is too long for a scrape."""
    admitted = cluster.create(pod("six", {"family": "six"}, spec={"hostNetwork": True}))
    cluster.mark_running(admitted, "::1")
    never = "podMonitor.relabelings[0].targetLabel=__scrape_interval__,podMonitor.relabelings[0].replacement=100y"
    with cluster.monitored(tmp_path, "--set", f"podMonitor.podLabels.family=six,{never}") as server:
        (target,) = eventually(lambda: server.api("targets")["activeTargets"])
    digits = "".join(filter(str.isdigit, admitted["metadata"]["uid"]))[:3]
    assert target["scrapeUrl"] == f"http://[::1]:22{digits}/metrics?pod={admitted['metadata']['uid']}"


def test_an_ending_may_wait_for_a_slow_scrape(admit, cluster):
    variable = "MFU_EXPORTER_LINGER_SECONDS"
    cluster.helm("upgrade", "mfu", CHART, "--reuse-values", "--set", "podMonitor.interval=1m")
    env = eventually(lambda: admit(pod(command=["python"]))["spec"]["containers"][1]["env"])
    assert env == [{"name": variable, "value": "65"}]
    own = [{"name": variable, "value": "0"}]
    assert admit(pod(command=["python"], env=own))["spec"]["containers"][1]["env"] == own
