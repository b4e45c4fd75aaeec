"""What only a real CUDA device can show. It prints each figure that it measures."""

import copy
import statistics

import pytest
import torch

import exporter
from tests.support.gpu import needs_cuda, needs_real_gpu, settled, timed
from tests.support.models import llama
from tests.support.processes import eventually

pytestmark = [*needs_cuda, needs_real_gpu]

WIDTH, LAYERS, MLP, VOCABULARY, ROWS, LENGTH = 2048, 8, 5632, 32_000, 8, 2048


def train(model, optimizer, batch, steps):
    for _ in range(steps):
        model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()


@pytest.fixture(scope="module")
def job():
    """A bf16 Llama of half a billion parameters."""
    sizes = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "intermediate_size": MLP, "vocab_size": VOCABULARY}
    with torch.device("cuda"):
        model = llama(**sizes, num_attention_heads=16, num_key_value_heads=16, head_dim=128).bfloat16()
        ids = torch.randint(VOCABULARY, (ROWS, LENGTH))
    parts = model, torch.optim.SGD(model.parameters(), lr=1e-5), {"input_ids": ids, "labels": ids}
    train(*parts, 3)
    return parts


def test_the_card_and_its_peak(job):
    agent = exporter.start()
    train(*job, 3)
    (readings,) = eventually(lambda: list(agent.snapshot().gpus.values()), 20)
    last, matrix = settled(agent), torch.randn(8192, 8192, device="cuda", dtype=torch.bfloat16)
    rate = max(2 * 8192**3 / timed(lambda: matrix @ matrix) for _ in range(10))
    print(f"\n{last.info}\npeak {last.peak_flops_per_second:.4g}, best product {rate:.4g}\n{readings}")
    assert last.info["device"] == torch.cuda.get_device_name()
    assert readings["memory_used_bytes"] > 1e9
    assert 0.5 < rate / last.peak_flops_per_second < 1.15


@pytest.mark.parametrize("compiled", [False, True])
def test_step_time_and_mfu_match_synchronised_timing(job, compiled):
    if compiled:
        model = copy.deepcopy(job[0])
        for layer in model.model.layers:
            layer.compile()
        job = model, torch.optim.SGD(model.parameters(), lr=1e-5), job[2]
        train(*job, 2)
    exporter.start(job[0])
    train(*job, 4)  # in which the count is audited
    with exporter.run("timed") as agent:
        train(*job, 1)
        seconds = timed(lambda: train(*job, 30)) / 30
    last = settled(agent)
    weights = LAYERS * (4 * WIDTH**2 + 3 * WIDTH * MLP) + WIDTH * VOCABULARY
    flops = ROWS * (6 * weights * LENGTH + 6 * LAYERS * WIDTH * LENGTH**2)
    expected = flops / seconds / last.peak_flops_per_second
    print(f"\nstep {last.step_seconds:.5f} s against {seconds:.5f}; MFU {last.mfu:.4f} against {expected:.4f}")
    assert last.step_seconds == pytest.approx(seconds, rel=0.01)
    assert last.mfu == pytest.approx(expected, rel=0.01)


def test_overhead_is_under_a_thousandth(job):
    def block(watched):
        if watched:
            exporter.start(job[0])
        train(*job, 2)
        seconds = timed(lambda: train(*job, 6))
        exporter.stop()
        return seconds

    ratios = []
    for first in (True, False) * 10:
        seconds = {watched: block(watched) for watched in (first, not first)}
        ratios.append(seconds[True] / seconds[False] - 1)
    print(f"\noverhead {statistics.median(ratios):.4%}, spread {statistics.stdev(ratios):.4%} over {len(ratios)} pairs")
    assert statistics.median(ratios) < 0.001


def test_a_profile_splits_the_step_and_leaves_launches_as_quick_as_they_were(job):
    def launch_seconds(tensor=torch.ones(8, device="cuda") if torch.cuda.is_available() else None):  # noqa: B008
        return min(timed(lambda: [tensor.neg_() for _ in range(2000)]) for _ in range(20)) / 2000

    agent, before = exporter.start(job[0]), launch_seconds()
    train(*job, 4)
    seconds, profiles = timed(lambda: train(*job, 4)) / 4, [None]
    for _ in range(2):
        exporter.profile(2)
        train(*job, 5)
        profiles.append(
            eventually(lambda: (new := agent.snapshot().evidence.get("profile")) != profiles[-1] and new, 30)
        )
        print(f"\nstep {seconds:.4f} s; two in a profile: {profiles[-1]['device_seconds']}")
        assert sum(profiles[-1]["device_seconds"].values()) == pytest.approx(2 * seconds, rel=0.1)
        assert min(profiles[-1]["device_seconds"][kind] for kind in ("matmul", "attention", "other_compute")) > 0
    after = launch_seconds()
    print(f"a launch took {before * 1e6:.2f} µs before and {after * 1e6:.2f} after\n{profiles[-1]}")
    with torch.profiler.profile() as own:
        train(*job, 1)
    assert sum(event.self_device_time_total for event in own.key_averages()) > 1e6 * seconds / 2
    assert after < 1.1 * before
