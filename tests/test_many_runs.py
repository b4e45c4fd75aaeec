"""Several trainings in one process: named runs, new models and new trainers."""

import sys
import time

import lightning
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from transformers import Trainer, TrainingArguments

import exporter
from exporter.integrations.transformers import MFUCallback
from tests.support.lightning_mlp import LightningMLP
from tests.support.models import MLP_SAMPLE, PEAK, Loop, llama, mlp, t_flops, tokens
from tests.support.processes import Scrape

GAP = 0.5


def train(model, steps, rows=2, optimizer=None):
    optimizer = optimizer or torch.optim.SGD(model.parameters(), lr=0)
    for _ in range(steps):
        model(torch.ones(rows, 16)).sum().backward()
        optimizer.step()


def flops_in_window(snapshot):
    """Of the window's average step."""
    return snapshot.achieved_flops_per_second * snapshot.step_seconds


def test_a_named_run_has_its_own_label_window_and_totals():
    agent = exporter.start(model := mlp(), peak_flops=PEAK, run="sweep")
    train(model, 3)
    with exporter.run("trial 7") as run:
        assert (run.snapshot().state, run.snapshot().last_step_timestamp) == ("starting", None)
        time.sleep(GAP)
        began = time.perf_counter()
        train(model, 4, rows=8)
        took = time.perf_counter() - began
        assert agent.snapshot().run == "trial 7"
        assert run.port == agent.port
        assert Scrape(agent.port).value("training_state", run="sweep", state="idle") == 1
    assert (agent.snapshot().run, agent.snapshot().state, agent.snapshot().unavailable) == ("sweep", "idle", "idle")
    train(model, 2)

    page = Scrape(agent.port)
    assert [page.value("training_steps_total", run=name) for name in ("sweep", "trial 7")] == [5, 4]
    assert page.value("training_state", run="trial 7", state="finished") == 1
    assert page.value("training_mfu_ratio", run="trial 7") is None
    exporter.stop()
    last = run.snapshot()
    assert (last.run, last.state, last.model_flops) == ("trial 7", "finished", 4 * 8 * MLP_SAMPLE)
    assert 0 < last.wall_seconds < took
    assert flops_in_window(last) == pytest.approx(8 * MLP_SAMPLE)


def test_a_run_that_raises_has_failed_and_the_process_has_not():
    with pytest.raises(MemoryError), exporter.run("too large") as run:
        train(mlp(), 3)
        raise MemoryError
    agent = exporter.start()
    exporter.stop()
    assert (run.snapshot().state, run.snapshot().failure, run.snapshot().steps) == ("failed", "MemoryError", 2)
    assert agent.snapshot().state == "finished"


def test_options_given_inside_the_first_run_apply(said):
    with exporter.run("first") as run:
        exporter.start(model := mlp(), peak_flops=PEAK)
        train(model, 3)
    assert (run.snapshot().run, run.snapshot().steps, run.snapshot().peak_flops_per_second) == ("first", 3, PEAK)
    assert not said()


def test_a_run_under_a_disabled_agent_is_inert_and_a_wrong_name_raises_at_once(monkeypatch):
    monkeypatch.setenv("MFU_EXPORTER_DISABLED", "1")
    with exporter.run("off") as run:
        train(mlp(), 2)
    assert (run.snapshot().run, run.snapshot().unavailable, run.port) == ("off", "disabled", None)
    with pytest.raises(TypeError, match="name must be text"):
        exporter.run(7)


@settings(max_examples=25)
@given(st.lists(st.sampled_from(["step", "step", "begin", "end"]), max_size=16))
def test_each_step_is_counted_in_the_innermost_run_alone(events):
    loop = Loop(mlp())
    nested, expected = [(None, loop.agent)], {loop.agent: 0}
    for event in [*events, *["end"] * len(events)]:
        if event == "step":
            train(loop.model, 1, optimizer=loop.optimizer)
            expected[nested[-1][1]] += 1
        elif event == "begin":
            nested.append((block := exporter.run("same name"), block.__enter__()))
            expected[nested[-1][1]] = 0
        elif nested[1:]:
            nested.pop()[0].__exit__(None, None, None)
    Scrape(loop.agent.port).value("training_steps_total", run="same name")  # which checks that there is at most one
    exporter.stop()
    assert {run: run.snapshot().steps for run in expected} == expected
    assert all((run.snapshot().model_flops or 0) == 2 * MLP_SAMPLE * steps for run, steps in expected.items())


@pytest.mark.parametrize("way", ["named", "found", "found while the first lives"])
def test_a_new_model_starts_a_new_window(way):
    first = Loop(mlp())
    train(first.model, 3, rows=64, optimizer=first.optimizer)
    agent, before = first.agent, first.agent.snapshot().wall_seconds
    if way == "found":
        del first
    time.sleep(GAP)
    began, second = time.perf_counter(), mlp()
    if way == "named":
        exporter.start(second)
        assert agent.snapshot().mfu is None
    train(second, 6)
    last = agent.snapshot()
    assert flops_in_window(last) == pytest.approx(2 * MLP_SAMPLE)
    assert last.wall_seconds - before < time.perf_counter() - began


@pytest.mark.slow
@pytest.mark.parametrize("same_model", [False, True])
def test_a_second_trainer_logs_its_own_mfu(tmp_path, same_model):
    model, billed = llama(), 0
    for width in (32, 8):
        time.sleep(GAP)
        model, data = model if same_model else llama(), [{"input_ids": x, "labels": x} for x in tokens(16, width)]
        quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "use_cpu": True}
        arguments = TrainingArguments(tmp_path, per_device_train_batch_size=4, num_train_epochs=1, **quiet)
        trainer = Trainer(model, arguments, train_dataset=data, callbacks=[MFUCallback(peak_flops=PEAK)])
        began = time.perf_counter()
        trainer.train()
        took, last = time.perf_counter() - began, exporter.start().snapshot()
        assert trainer.state.log_history[-1]["mfu"] == pytest.approx(t_flops(*[width] * 4) / last.step_seconds / PEAK)
        assert last.wall_seconds - billed < took
        billed = last.wall_seconds
    assert last.steps == 8


def test_the_time_between_two_fits_of_lightning_is_not_billed():
    agent, billed = exporter.start(module := LightningMLP(), peak_flops=PEAK), 0
    for rows in (8, 2):
        time.sleep(GAP)
        began = time.perf_counter()
        batches = torch.utils.data.DataLoader(torch.ones(4 * rows, 16), batch_size=rows)
        lightning.Trainer(max_epochs=1, barebones=True).fit(module, batches)
        assert agent.snapshot().wall_seconds - billed < time.perf_counter() - began
        billed = agent.snapshot().wall_seconds
    assert flops_in_window(agent.snapshot()) == pytest.approx(2 * MLP_SAMPLE)
    assert agent.snapshot().steps == 8


def test_an_error_that_the_program_outlived_is_no_failure(monkeypatch):
    agent = exporter.start()
    monkeypatch.setattr(sys, "last_value", ZeroDivisionError(), raising=False)
    exporter.stop()
    assert agent.snapshot().state == "finished"
