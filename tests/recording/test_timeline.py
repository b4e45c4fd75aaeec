"""The whole agent, timed by a simulated asynchronous device."""

import pytest
import torch

from exporter.recording import active, timeline
from tests.support.device import SimulatedDevice
from tests.support.models import Loop, llama, mask_of, t_flops, tokens


@pytest.fixture
def rig(monkeypatch):
    loop, device = Loop(llama(num_hidden_layers=2)), SimulatedDevice()
    recorder = active.recorder
    recorder.models.describe_once()
    recorder.phases.time_with(recorder.models.device)
    clock = timeline.DeviceTimeline(recorder.phases._marks, device)
    for module in ("recorder", "phase_tracker", "step_boundary"):
        monkeypatch.setattr(f"exporter.recording.{module}.perf_counter", lambda: device.now)
    monkeypatch.setattr("exporter.agent.perf_counter", lambda: device.now)
    recorder.phases.use(clock)
    loop.model.lm_head.register_forward_hook(lambda *_: device.launch(0.005, 0.1))

    def step():
        batch = tokens(2, 8)
        return loop.step(input_ids=batch, attention_mask=mask_of([8, 3], 8), labels=batch).now

    def finish():
        device.synchronize()
        recorder.flush()
        return loop.agent.snapshot()

    return step, finish, device, clock


def test_steps_take_the_time_that_the_device_ran_them(rig):
    step, finish, device, _ = rig
    for index in range(30):
        seen = step()
        assert seen.steps <= device.now / 0.1 + 1e-6, "a step was counted before the device had run it"
        if index % 10 == 9:
            device.synchronize()  # the loop reads its loss
    last = finish()
    assert (last.steps, last.tokens, last.model_flops) == (30, 330, 30 * t_flops(8, 3))
    assert last.step_seconds == pytest.approx(0.1) and last.loss == pytest.approx(6.9, abs=0.2)


@pytest.mark.parametrize(("fetch_seconds", "idle_seconds"), [(0.05, 0), (0.295, 0.2)])
def test_data_time_is_only_what_the_device_idled(rig, fetch_seconds, idle_seconds):
    step, finish, device, _ = rig
    step()
    for _ in torch.utils.data.DataLoader(range(10), collate_fn=lambda _: device.sleep(fetch_seconds)):
        step()
    assert finish().phase_seconds["data"] == pytest.approx(10 * idle_seconds, abs=1e-6)


def test_pending_events_are_bounded_and_no_step_is_lost(rig, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_EVENTS", 16)
    monkeypatch.setattr(timeline, "MAX_COPIED_BYTES", 16 * 128)
    step, finish, device, clock = rig
    for _ in range(60):
        step()
        assert clock.pending_events <= 16 and len(device._copies) <= 16
    device.synchronize()
    step(), step()
    last = finish()
    assert device.events_made <= 17 and last.steps == 62
    assert last.wall_seconds == pytest.approx(6.2, rel=0.02)


def test_a_device_that_never_finishes_cannot_fill_memory(rig, monkeypatch):
    monkeypatch.setattr(timeline, "MAX_STAGED_MARKS", 40)
    step, _, device, clock = rig
    device.launch(0, 1e9)
    assert {step().steps for _ in range(20)} == {0} and len(clock._staged) == 40


def test_nothing_is_recorded_or_queried_while_a_graph_is_captured(rig):
    step, finish, device, _ = rig
    step()
    device.is_capturing = True
    step()
    device.is_capturing = False
    step()
    assert (finish().steps, finish().tokens) == (2, 22)
