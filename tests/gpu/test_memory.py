"""What the allocator says, running out of memory, and reading tensors from a device whose events are not timed."""

import ctypes
import gc
import json
import re
import sys

import pytest
import torch

import exporter
from exporter.diagnosis.memory_words import out_of_memory_lines
from exporter.recording.timing.timeline import DeviceTimeline
from exporter.recording.timing.untimed_timeline import UntimedTimeline
from tests.support.cuda_sim import controls
from tests.support.gpu import SIMULATED, Job, needs_cuda, needs_simulator, settled
from tests.support.memory import ADAPTER, TABLE, WIDTH, Tied, failure_of, watch
from tests.support.processes import run

pytestmark = needs_cuda
MIB, GIB = 2**20, 2**30


def test_the_peak_outlasts_a_trainers_reset_and_a_retry_is_counted():
    job = Job()
    agent = exporter.start(job.model)
    job.train()
    retries = agent.snapshot().allocator_retries
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(3 * GIB / torch.cuda.mem_get_info()[1])
    try:
        for size in (1.5 * GIB, 2 * GIB):  # the second fits only once the first has left the cache
            torch.empty(int(size), dtype=torch.uint8, device="cuda")
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)
    agent.snapshot()
    torch.cuda.reset_peak_memory_stats()
    torch.cuda.reset_accumulated_memory_stats()
    job.train()
    last = settled(agent)
    assert last.allocator_peak_bytes == pytest.approx(2 * GIB, rel=0.1)
    assert last.allocator_retries == retries + 1


def test_an_allocator_that_keeps_no_figures_costs_only_those(monkeypatch):
    def refuse(_):
        raise RuntimeError("CUDAPluggableAllocator does not yet support getDeviceStats")

    monkeypatch.setattr(torch._C, "_cuda_memoryStats", refuse)
    job = Job()
    agent = exporter.start(job.model)
    job.train(3)
    last = settled(agent)
    assert (last.steps, last.allocator_peak_bytes) == (3, None)
    assert not last.errors


def test_a_device_like_apples_has_its_masks_and_losses_read_without_a_sync(monkeypatch):
    monkeypatch.setattr(DeviceTimeline, "DEVICE_TYPES", ())
    monkeypatch.setattr(UntimedTimeline, "DEVICE_TYPES", ("cuda",))
    job = Job(0.01)
    agent = exporter.start(job.model)
    torch.cuda.set_sync_debug_mode("error")
    try:
        job.train(10)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    last = settled(agent)
    assert (last.steps, last.tokens, last.info["flops_source"]) == (10, 110, "trace")
    assert last.loss is not None


@pytest.fixture
def allow():
    """A function that limits the allocator. The first product makes the workspaces of cuBLAS."""
    Job().train()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    total = torch.cuda.mem_get_info()[1]
    yield lambda size: torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / total)
    torch.cuda.set_per_process_memory_fraction(1.0)
    gc.collect()
    torch.cuda.empty_cache()


def ids(tokens):
    return torch.ones(1, tokens, dtype=torch.long, device="cuda")


def block(size):
    return torch.empty(int(size), dtype=torch.uint8, device="cuda")


def train(model, optimizer, *batches, after_step=lambda: None):
    for tokens in batches:
        model(ids(tokens)).backward()
        optimizer.step()
        after_step()


def state_of(report):
    return report["weight_bytes"], report["gradient_bytes"], report["optimizer_bytes"]


@pytest.mark.parametrize(
    ("is_adapted", "weights", "trained"), [(False, TABLE, TABLE), (True, TABLE + ADAPTER, ADAPTER)]
)
def test_the_largest_batch_so_far_has_what_filled_the_device_as_it_failed(allow, is_adapted, weights, trained):
    allow(2 * GIB)
    memory, model = watch(), Tied("cuda", kept=64 * MIB, is_adapted=is_adapted)
    optimizer = torch.optim.AdamW(model.parameters())
    report, message = failure_of(memory, lambda: train(model, optimizer, 4, 8, 6, 40))
    assert state_of(report) == (weights, trained, 2 * trained)
    tensors = float(re.search(r"([\d.]+) GiB is allocated by PyTorch", message)[1]) * GIB
    assert sum(state_of(report)) + report["rest_bytes"] == pytest.approx(tensors)
    assert report["rest_bytes"] > 1.5 * GIB
    assert report["free_bytes"] < report["asked_bytes"] + 10 * MIB == 74 * MIB
    assert report["batch"] == {"rows": 1, "size": 40, "unit": "tokens", "largest_before": 8}
    evidence, advice = out_of_memory_lines(report)
    assert "the largest so far: 40 tokens, against 8" in evidence
    assert "longest samples" in advice


def test_a_full_device_is_reported_with_no_kernel_and_no_wait(allow):
    model = Tied("cuda", kept=8 * GIB)
    memory = watch(model)
    optimizer = torch.optim.AdamW(model.parameters())
    with pytest.raises(torch.OutOfMemoryError) as caught:
        train(model, optimizer, 100)
    before = SIMULATED and (controls.count("kernels"), controls.count("syncs"))
    report = memory.out_of_memory(caught.value)
    assert before == (SIMULATED and (controls.count("kernels"), controls.count("syncs")))
    del caught
    parts = [size for name, size in report.items() if name.endswith("_bytes")]
    others = sum(report[f"{name}_bytes"] for name in ("asked", "limit", "needed"))
    assert sum(parts) - others == pytest.approx(torch.cuda.mem_get_info()[1], abs=30 * MIB)
    assert (state_of(report), report["needed_bytes"]) == ((TABLE, 0, 0), 4 * TABLE)
    evidence, advice = out_of_memory_lines(report)
    assert "100 tokens, was the first" in evidence
    assert "activation checkpointing" in advice


@pytest.mark.parametrize(("tables", "change"), [(3.5, "less state"), (4.7, "fused=True")])
def test_a_first_update_that_fails_is_told_by_whether_the_state_could_fit(allow, tables, change):
    allow(tables * 16 * TABLE)
    memory, model = watch(), torch.nn.Embedding(16 * 16384, WIDTH, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    model(ids(4)).sum().backward()
    report, _ = failure_of(memory, optimizer.step)
    assert (report["during"], report["needed_bytes"]) == ("update", 4 * 16 * TABLE)
    assert change in out_of_memory_lines(report)[1]


def test_a_leak_is_reported_with_the_steps_that_are_left_and_then_blamed(allow, said):
    allow(4 * GIB)
    memory, model, kept, foreseen = watch(), Tied("cuda"), [], []
    optimizer = torch.optim.SGD(model.parameters())

    def leak():
        kept.append(block(64 * MIB))
        memory.review()
        if memory.growth:
            foreseen.append(len(kept) + memory.growth["steps_left"])

    report, _ = failure_of(memory, lambda: train(model, optimizer, *[4] * 100, after_step=leak))
    assert len(foreseen) > len(kept) / 2
    assert foreseen == pytest.approx([len(kept)] * len(foreseen), abs=3)
    (warning,) = (each for each in said() if "grows" in each)
    assert "on rank 3" in warning
    assert "Device memory grows steadily, by 64 MiB a step" in warning
    evidence, advice = out_of_memory_lines(report)
    assert "grown step by step, by 64 MiB" in evidence
    assert "leak" in advice


def test_a_steady_job_never_asks_the_driver_for_its_memory(allow, monkeypatch):
    memory, model = watch(), Tied("cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, 4, 4, 4)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: pytest.fail("it was asked"))
    train(model, optimizer, *[4] * 30, after_step=memory.review)
    assert memory.growth is None


def test_a_reserve_in_pieces_is_called_fragmented(allow):
    allow(2.2 * GIB)
    memory = watch()
    block(2 * GIB)
    pieces = [block(128 * MIB) for _ in range(16)][::2]
    report, _ = failure_of(memory, lambda: block(512 * MIB))
    assert report["reserve_bytes"] == pytest.approx(len(pieces) * 128 * MIB, rel=0.1)
    assert "expandable_segments:True" in out_of_memory_lines(report)[1]


@pytest.mark.parametrize(("has_gradients", "change"), [(False, "smaller batch for evaluation"), (True, "no_grad")])
def test_an_evaluation_is_not_taken_for_a_training_batch(allow, has_gradients, change):
    allow(2 * GIB)
    memory, model = watch(), Tied("cuda", kept=64 * MIB)
    train(model, torch.optim.SGD(model.parameters()), 4, 4)
    with torch.set_grad_enabled(has_gradients):
        report, _ = failure_of(memory, lambda: model.eval()(ids(40)))
    assert "batch" not in report
    assert change in out_of_memory_lines(report)[1]


def test_weights_that_do_not_fit_need_no_optimizer_to_be_found(allow):
    allow(GIB)
    memory = watch()
    model = torch.nn.Sequential(*(torch.nn.Embedding(16384, WIDTH, device="meta") for _ in range(20)))
    report, _ = failure_of(memory, lambda: model.to_empty(device="cuda"))
    assert report["weight_bytes"] == sum(each.is_cuda for each in model.parameters()) * TABLE
    assert "weights alone" in out_of_memory_lines(report)[1]


@needs_simulator
def test_memory_that_the_allocator_does_not_hold_is_blamed_on_others(allow):
    memory, runtime = watch(), ctypes.CDLL("libcudasim.so")
    addresses = [ctypes.c_void_p() for _ in range(15)]
    assert not any(runtime.cudaMalloc(ctypes.byref(each), ctypes.c_size_t(5 * GIB)) for each in addresses)
    report, _ = failure_of(memory, lambda: block(6 * GIB))
    for each in addresses:
        runtime.cudaFree(each)
    assert report["outside_bytes"] == pytest.approx(75 * GIB, rel=1e-3)
    assert "nvidia-smi" in out_of_memory_lines(report)[1]


def test_a_librarys_failure_has_the_allocators_present_figures(allow):
    memory, model = watch(), Tied("cuda")
    optimizer = torch.optim.AdamW(model.parameters())
    train(model, optimizer, 4)
    report = memory.out_of_memory(RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate`"))
    assert report["by_library"]
    assert state_of(report) == (TABLE, TABLE, 2 * TABLE)
    assert report["rest_bytes"] == torch.cuda.memory_allocated() - 4 * TABLE


def test_an_allocator_that_cannot_ask_nvml_for_its_message_has_still_run_out(allow):
    memory = watch()
    error = RuntimeError('NVML_SUCCESS == r INTERNAL ASSERT FAILED at "../c10/cuda/CUDACachingAllocator.cpp":844')
    torch.cuda.reset_accumulated_memory_stats()
    assert memory.out_of_memory(error) is None
    failure_of(memory, lambda: block(1024 * GIB))
    assert memory.out_of_memory(error)["kind"] == "device"


@needs_simulator
def test_a_rank_counts_its_own_shards_and_what_it_has_gathered():
    ddp, fsdp2 = json.loads(run(sys.executable, "-m", "tests.support.memory").stdout.splitlines()[-1])
    assert state_of(ddp) == (TABLE, TABLE, 2 * TABLE)
    assert state_of(fsdp2) == (TABLE / 2 + TABLE, TABLE / 2, TABLE)
    assert [(each["is_distributed"], each["is_sharded"]) for each in (ddp, fsdp2)] == [(True, False), (True, True)]
    assert ddp["batch"]["largest_before"] == fsdp2["batch"]["largest_before"] == 2
