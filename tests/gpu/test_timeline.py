"""Steps are timed by the device's clock, and read without waiting for it."""

import time

import pytest
import torch
from torch.utils.data import DataLoader

import exporter
from exporter.core.snapshot_rows import began_at
from exporter.recording import active
from exporter.recording.timing import sampling, timeline
from tests.support.cuda_sim import controls
from tests.support.gpu import TIMED_TOKEN, Job, needs_cuda, needs_simulator, occupy, settled
from tests.support.models import llama, t_flops

pytestmark = needs_cuda


def started(seconds):
    """A job whose steps take `seconds` on the device, and its agent after the warm-up step."""
    Job().train()  # torch's own first step is slow
    job = Job(seconds / 3)
    agent = exporter.start(job.model)
    job.train()
    return job, agent


@pytest.fixture(params=["every step timed", "sampled"])
def either_way(request, monkeypatch):
    monkeypatch.setattr(sampling, "BUDGET_SHARE", 1e-9 if request.param == "sampled" else 1e9)
    monkeypatch.setattr(sampling, "ALWAYS_TIMED_STEPS", 3)


def test_steps_take_the_time_that_the_device_ran_them(either_way):
    job, agent = started(0.1)
    began = time.perf_counter() - 0.1
    for _ in range(29):
        job.train()
        assert agent.snapshot().steps <= (time.perf_counter() - began) / 0.09, "counted before the device had run it"
    last = settled(agent)
    assert (last.steps, last.tokens, last.model_flops) == (30, 330, pytest.approx(330 * TIMED_TOKEN))
    assert last.step_seconds == pytest.approx(0.1, rel=0.05)
    assert last.loss is not None
    assert last.phase_seconds["backward"] == pytest.approx(2.0, rel=0.1)


def test_the_totals_are_dated_when_the_device_ended_their_last_step():
    job, agent = started(0.5)
    torch.cuda.synchronize()
    job.train()
    first = agent.snapshot()
    job.train(4)  # so the host is seconds ahead
    ahead = agent.snapshot()
    last = settled(agent)
    assert 0 < first.steps <= ahead.steps < last.steps
    assert began_at(first) == pytest.approx(began_at(last), abs=0.2)
    assert began_at(ahead) == pytest.approx(began_at(last), abs=0.2)


@pytest.mark.parametrize(("fetch_seconds", "idle_seconds"), [(0.02, 0), (0.4, 0.3)])
def test_data_time_is_only_what_the_device_idled(either_way, fetch_seconds, idle_seconds):
    job, agent = started(0.1)
    job.train()
    for _ in DataLoader(range(10), collate_fn=lambda _: time.sleep(fetch_seconds)):
        job.train()
    assert settled(agent).phase_seconds["data"] == pytest.approx(10 * idle_seconds, abs=0.01, rel=0.15)


def test_one_stalled_fetch_is_data_time(either_way):
    job, agent = started(0)
    for _ in DataLoader(range(30), batch_size=None, collate_fn=lambda index: index == 20 and time.sleep(0.5)):
        job.train()
    assert settled(agent).phase_seconds["data"] >= 0.49


def test_padded_batches_cause_no_sync():
    job, agent = Job(), exporter.start()
    count = torch.tensor(11).cuda()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(20):
            job.train()
            agent.snapshot()
        with exporter.step(tokens=count):
            pass
    finally:
        torch.cuda.set_sync_debug_mode("default")
    last = settled(agent)
    assert (last.steps, last.tokens, last.padding_tokens) == (20, 20 * 11, 19 * 5)
    assert last.loss is not None


@needs_simulator
def test_the_driver_sees_no_wait_and_no_kernel_of_the_agents():
    def calls():
        before = controls.count("syncs"), controls.count("kernels")
        job.train(20)
        return controls.count("syncs") - before[0], controls.count("kernels") - before[1]

    job = Job(0.001)
    job.train()
    plain, agent = calls(), exporter.start()
    assert calls() == plain
    assert plain[0] == 0
    assert settled(agent).tokens == 19 * 11


def test_a_mask_is_read_as_it_was_when_the_model_got_it():
    job, agent = started(0.03)
    for length in range(1, 9):
        job.batch["attention_mask"].copy_(
            (torch.arange(8) < length).long().repeat(2, 1).pin_memory(), non_blocking=True
        )
        job.train()
    assert settled(agent).tokens == 11 + 2 * sum(range(1, 9))


def test_a_forward_on_another_stream_is_not_read_before_that_stream_gets_there(either_way):
    job, agent = started(0)
    side = torch.cuda.Stream()
    for _ in range(6):
        with torch.cuda.stream(side):
            occupy(0.02)
            job.model(**job.batch).backward()
        job.optimizer.step()
    assert settled(agent).tokens == 7 * 11


@needs_simulator
def test_pending_events_are_bounded_and_no_step_is_lost(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_EVENTS", 8)
    job, agent = started(3.0)
    del job.batch["attention_mask"]
    made = controls.count("cudaEventCreateWithFlags")
    job.train(15)  # few enough for the driver's launch queue
    assert controls.count("cudaEventCreateWithFlags") - made <= 9
    controls.skip_ahead()
    job.train(2)
    controls.skip_ahead()
    last = settled(agent)
    assert last.steps == 18
    assert last.wall_seconds == pytest.approx(18 * 3.0, rel=0.02)


@needs_simulator
def test_a_device_that_never_finishes_cannot_fill_memory(monkeypatch):
    monkeypatch.setattr(timeline, "MAX_STAGED_MARKS", 40)
    job = Job()
    job.batch["attention_mask"] = job.batch["input_ids"] = torch.ones(1, 2**17, dtype=torch.long).cuda()
    job.model.words.register_forward_hook(lambda module, given, embedded: embedded[:, :8])
    agent, pinned = exporter.start(job.model), controls.count("pinned bytes")
    occupy(120)
    try:
        job.train(20)
        assert agent.snapshot().steps == 0
        assert active.recorder.phases.timeline._staged_marks == 40
        assert controls.count("pinned bytes") - pinned < 20e6
    finally:
        controls.skip_ahead()


@needs_simulator
def test_long_rows_in_many_micro_batches_are_exact_in_little_pinned_memory(either_way):
    job = Job()
    job.model.words.register_forward_hook(lambda module, given, embedded: embedded[:, :8])
    ids, positions = torch.ones(1, 2**17, dtype=torch.long).cuda(), (torch.arange(2**17)[None] % 32).cuda()
    agent, pinned = exporter.start(job.model, flops_per_token=100), controls.count("pinned bytes")
    for _ in range(6):
        for _ in range(40):
            job.model(ids, ids, positions).backward()
        job.optimizer.step()
    last = settled(agent)
    assert (last.samples, last.info["flops_source"]) == (240 * 2**12, "user")
    assert controls.count("pinned bytes") - pinned < 20e6


@needs_simulator
def test_a_broken_device_is_the_programs_error_to_find():
    job, agent = started(0)
    torch.cuda.synchronize()
    with controls.broken():
        del job.batch["attention_mask"]
        job.train(3)
    assert agent.snapshot().errors["capture"] >= 3


def test_nothing_is_recorded_or_queried_while_a_graph_is_captured():
    job, side = Job(), torch.cuda.Stream()
    agent = exporter.start(job.model)
    with torch.cuda.stream(side):
        job.train()
        occupy(0.05)
    with torch.cuda.graph(torch.cuda.CUDAGraph(), stream=side):
        job.train()
        agent.snapshot()
    job.train()
    last = settled(agent)
    assert (last.steps, last.tokens) == (2, 22)


def in_cuda_graphs(watched):
    """The losses, and the agent's last snapshot."""
    torch._dynamo.reset()
    torch.manual_seed(0)
    model, ids = llama().cuda(), torch.randint(1000, (2, 16)).cuda()
    compiled, optimizer = torch.compile(model, mode="reduce-overhead"), torch.optim.SGD(model.parameters(), lr=0.1)
    agent, seen = watched and exporter.start(), []
    for _ in range(10):
        loss = compiled(input_ids=ids, labels=ids).loss
        loss.backward()
        seen.append(loss.item())
        optimizer.step()
        optimizer.zero_grad()
    return seen, agent and settled(agent)


def test_a_model_that_is_compiled_into_cuda_graphs():
    _, last = in_cuda_graphs(watched=True)
    assert (last.steps, last.model_flops) == (9, 9 * t_flops(16, 16))


def test_steps_still_on_the_device_stay_in_the_run_that_launched_them():
    job, agent = started(0.06)
    with exporter.run("first") as first:
        job.train(5)
    with exporter.run("second") as second:
        job.train(3)
    assert first.snapshot().steps < 5, "waited for the device"
    assert settled(agent).steps == 1
    assert [(run.snapshot().steps, run.snapshot().tokens) for run in (first, second)] == [(5, 55), (3, 33)]
    assert first.snapshot().step_seconds == pytest.approx(0.06, rel=0.15)
