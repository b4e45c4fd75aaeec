"""A loss that is not finite is found on a device, without waiting for it.

The simulator computes no values, so there these show only that the agent neither waits nor fails.
"""

import contextlib
import math

import pytest
import torch

import exporter
from exporter.recording.timing import sampling
from tests.support.gpu import SIMULATED, Timed, needs_cuda, settled

pytestmark = needs_cuda


@contextlib.contextmanager
def no_sync():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def train(dtype, bad_from, steps, fused=False, named=True):
    """Returns the last snapshot and the losses."""
    model, ids = Timed().cuda(), torch.ones(2, 8, dtype=torch.long, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), fused=fused)
    scaler = torch.amp.GradScaler(init_scale=16.0, enabled=dtype is torch.float16)
    scaler.scale(torch.ones((), device="cuda"))  # which makes its tensors
    agent, losses = exporter.start(model if named else None), []
    for step in range(1, steps + 1):
        with no_sync():
            with torch.autocast("cuda", dtype):
                loss = model(ids).float() * (math.nan if step >= bad_from else 1)
            scaler.scale(loss).backward()
        # For an optimizer that is not fused, the scaler itself waits for the device.
        with no_sync() if fused or not scaler.is_enabled() else contextlib.nullcontext():
            scaler.step(optimizer)
        with no_sync():
            scaler.update()
            optimizer.zero_grad()
        losses.append(loss.detach())
    return settled(agent), [loss.item() for loss in losses]


LOOPS = [(torch.bfloat16, False), (torch.float16, False), (torch.float16, True)]


@pytest.mark.parametrize(("dtype", "fused"), LOOPS)
def test_the_step_and_the_last_good_value(dtype, fused, said):
    last, losses = train(dtype, 8, 15, fused)
    if not SIMULATED:
        assert (last.divergence["earliest_step"], last.divergence["step"]) == (8, 8)
        assert last.divergence["last_good_loss"] == pytest.approx(losses[6], rel=1e-3)
        assert math.isnan(last.loss)
        assert sum("the loss is NaN since step 8" in line for line in said()) == 1


@pytest.mark.parametrize(("dtype", "fused"), LOOPS)
def test_from_the_first_step_before_the_model_is_found(dtype, fused):
    last, _ = train(dtype, 1, 10, fused, named=False)
    assert SIMULATED or last.divergence["step"] == 1


@pytest.mark.parametrize(("dtype", "fused"), LOOPS)
def test_where_losses_are_sampled_the_range_holds_the_step(dtype, fused, monkeypatch):
    monkeypatch.setattr(sampling, "BUDGET_SHARE", 0.002)
    last, _ = train(dtype, 100, 30 if SIMULATED else 1500, fused)
    assert SIMULATED or last.divergence["earliest_step"] <= 100 <= last.divergence["step"]
