"""The GPU pods that have no agent, as the PodMonitor's targets and kube-state-metrics show them."""

from types import SimpleNamespace

import pytest

from tests.support.expectations import equals
from tests.support.histories import Rank

pytestmark = pytest.mark.servers

RUNNING = {'kube_pod_status_phase{phase="Running"}': 1}
HOLDS_A_GPU = {'kube_pod_container_resource_requests{node="a",resource="nvidia_com_gpu"}': 8, **RUNNING}


def target(way, up, samples=0):
    labels = f'{{training_injected_by="{way}"}}'
    return {f"up{labels}": up, f"scrape_samples_scraped{labels}": samples}


def waiting(reason):
    return {f'kube_pod_init_container_status_waiting_reason{{container="mfu-exporter",reason="{reason}"}}': 1}


# A pod's name: its series, and the reason that it must get.
PODS = {
    "watched": (HOLDS_A_GPU | target("command", 1, 60), None),
    "scraped-otherwise": (HOLDS_A_GPU, None),
    "no-gpu": ({'kube_pod_container_resource_requests{node="a",resource="cpu"}': 8, "up{}": 0, **RUNNING}, None),
    "ended": (HOLDS_A_GPU | dict.fromkeys(RUNNING, 0), None),
    "starting": (waiting("PodInitializing"), None),
    "older": (HOLDS_A_GPU, "not_scraped"),
    "mig": (
        {'kube_pod_container_resource_requests{node="a",resource="nvidia_com_mig_3g_40gb"}': 1, **RUNNING},
        "not_scraped",
    ),
    "disabled": (HOLDS_A_GPU | {'kube_pod_labels{label_mfu_exporter="disabled"}': 1}, "opted_out"),
    "no-secret": (target("command", 0) | waiting("ImagePullBackOff"), "payload_not_pulled"),
    "flood": (HOLDS_A_GPU | target("hand", 0, 20_000), "scrape_rejected"),
    "entrypoint": (HOLDS_A_GPU | target("user-base", 0), "no_answer_without_command"),
    "claim": (target("command", 0), "no_answer"),
}


def test_each_gpu_pod_without_an_agent_has_one_reason(check):
    series = [
        {"series": name.replace("{", f'{{namespace="team",pod="{pod}",'), "values": f"{value}x20"}
        for pod, (own, _) in PODS.items()
        for name, value in own.items()
    ]
    ranks = [Rank(run=pod, pod=pod).train(5) for pod in ("watched", "scraped-otherwise")]
    reasons = {f'{{pod="{pod}",reason="{reason}"}}': 1 for pod, (_, reason) in PODS.items() if reason}
    found = equals(3, "sum by (pod, reason) (pod:training_unwatched:info)", reasons)
    check([*ranks, SimpleNamespace(series=lambda: series)], found)
