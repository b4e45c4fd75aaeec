"""What the allocator says, and reading tensors from a device whose events are not timed."""

import pytest
import torch

import exporter
from exporter.recording.timing.timeline import DeviceTimeline
from exporter.recording.timing.untimed_timeline import UntimedTimeline
from tests.support.gpu import Job, needs_cuda, settled

pytestmark = needs_cuda
GIB = 2**30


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
