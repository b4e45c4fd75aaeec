"""Writing a run's record."""

import errno
import json
import math
import os
import resource
import shutil
import threading
import time
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pandas
import pytest
import torch

import exporter
from exporter.cli.explain import _recorded
from exporter.cli.summary import read, summary_of
from exporter.core.ledger import by_part
from exporter.core.phases import LOSS_OF_PEAK_PHASES
from exporter.core.run_record import COUNTERS, TIME_PARTS
from exporter.diagnosis.run_samples import MAX_COMPARED_STEPS, STORED_SIGHTINGS
from exporter.history.launches import launches_of
from exporter.history.ledgers import outside_ledger
from exporter.history.rank_history import RankHistory
from exporter.runtime.errors import ErrorReporter
from exporter.runtime.identity import identify
from exporter.settings import Settings
from exporter.sinks.interface import Source
from exporter.sinks.record import rank_file, sink
from tests.support.models import MLP_SAMPLE, Loop, mlp
from tests.support.processes import eventually
from tests.support.records import BEGAN, DIVERGENCE, INFO, slowdown

BATCH = torch.ones(2, 16)


@pytest.fixture(autouse=True)
def quick_ticks(monkeypatch):
    monkeypatch.setattr(sink, "TICK_SECONDS", 0.05)


def train(loop, steps):
    for _ in range(steps):
        loop.step(BATCH)
    return loop


def recorded_steps(folder):
    try:
        return summary_of(read(folder))["steps"]
    except ValueError:
        return 0


def test_pandas_reads_it_in_one_call_and_it_ends_with_the_agents_own_totals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    loop = train(Loop(mlp(), record="runs/é x", run="sft"), 3)
    monkeypatch.chdir("/")
    eventually(lambda: recorded_steps(tmp_path / "runs/é x") == 3)
    train(loop, 2)
    exporter.stop()
    (path,) = tmp_path.glob("runs/é x/*")
    rows, last = pandas.read_json(path, lines=True), loop.agent.snapshot()
    setup, final = rows.iloc[0], rows[rows.kind == "interval"].iloc[-1]
    assert (setup.kind, setup.version, setup.run, setup.versions["torch"]) == ("setup", 1, "sft", torch.__version__)
    assert (final.steps, final.samples, final.model_flops) == (5, 10, 10 * MLP_SAMPLE)
    assert (final.seconds, final.promised_flops) == pytest.approx((last.wall_seconds, last.promised_flops), rel=1e-3)
    assert rows.kind.iloc[-1] == "end"
    assert rows[rows.kind == "warm_up"].steps.tolist() == [1]
    assert set(LOSS_OF_PEAK_PHASES) < set(TIME_PARTS)


def test_named_runs_have_a_folder_each_whatever_they_are_called(tmp_path):
    loop = Loop(mlp(), record=tmp_path / "sweep")
    for steps, name in enumerate(("plain", "../up", ".._up", "界" * 256, "plain"), 1):
        with exporter.run(name):
            train(loop, steps)
        time.sleep(0.01)  # the latest is told by the millisecond
    exporter.stop()
    jobs = [summary_of(read(folder)) for folder in tmp_path.glob("sweep/*")]
    assert {job["run"]: job["steps"] for job in jobs} == {"plain": 6, "../up": 2, ".._up": 3, "界" * 256: 4}
    assert {job["state"] for job in jobs} == {"finished"}
    assert os.listdir(tmp_path) == ["sweep"]
    latest = summary_of(read(tmp_path / "sweep"))
    assert latest["run"] == "plain"
    assert "the latest of 4 named runs" in latest["notes"][0]


def test_a_profile_is_kept_with_its_trace(tmp_path):
    loop = train(Loop(mlp(), record=tmp_path), 3)
    exporter.profile(2)
    train(loop, 4)
    eventually(lambda: "profile" in loop.agent.snapshot().evidence)
    exporter.stop()
    explained = _recorded(tmp_path)
    assert explained["device_seconds"]["matmul"] > 0
    assert Path(explained["traces"][0]).parent == tmp_path / "traces"


def test_a_folder_that_cannot_be_made_costs_one_warning(tmp_path, said):
    (tmp_path / "file").touch()
    loop = train(Loop(mlp(), record=tmp_path / "file/record"), 3)
    eventually(said)
    train(loop, 3)
    exporter.stop()
    assert len(said()) == 1
    assert os.strerror(errno.ENOTDIR) in said()[0]
    assert loop.agent.snapshot().steps == 6


@pytest.mark.parametrize("trouble", ["full", "emptied"])
def test_after_trouble_with_the_disk_it_catches_up_and_no_line_is_damaged(tmp_path, said, trouble):
    loop, limits = train(Loop(mlp(), record=tmp_path), 3), resource.getrlimit(resource.RLIMIT_FSIZE)
    eventually(lambda: recorded_steps(tmp_path) == 3)
    (path,) = tmp_path.iterdir()
    try:
        if trouble == "full":
            resource.setrlimit(resource.RLIMIT_FSIZE, (path.stat().st_size + 30, limits[1]))
        else:
            shutil.rmtree(tmp_path)
        train(loop, 3)
        eventually(said)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    exporter.stop()
    job = summary_of(read(tmp_path))
    assert (job["steps"], job["restarts"], job["notes"], len(said())) == (6, 0, [], 1)
    assert pandas.read_json(path, lines=True).kind.iloc[-1] == "end"


def test_a_disk_that_never_answers_holds_up_neither_steps_nor_the_end(tmp_path, said, monkeypatch):
    asked, answers = threading.Event(), threading.Event()
    monkeypatch.setattr(rank_file.RankFile, "_append", lambda *_: asked.set() or answers.wait())
    try:
        loop = train(Loop(mlp(), record=tmp_path), 2)
        assert asked.wait(60)
        train(loop, 3)
        exporter.stop()
    finally:
        answers.set()
    assert loop.agent.snapshot().steps == 5
    assert len(said()) == 1
    assert "its disk is slow" in said()[0]


@pytest.mark.slow
def test_the_worst_day_has_a_row_every_ten_seconds_and_is_under_8_mb(tmp_path, monkeypatch):
    """Every column is in use, with long numbers, and the findings never stop changing."""
    now = BEGAN
    monkeypatch.setattr(rank_file, "time", SimpleNamespace(**vars(rank_file.time) | {"monotonic": lambda: now}))
    rank_file.time.time = lambda: now
    rates = dict.fromkeys(COUNTERS, 0.0912345678) | {"seconds": 1.0000123456}
    rates |= {name: 4.0123456789e14 for name in COUNTERS if name.endswith("flops")}
    sighting = "checkpoint", "awaiting_ranks", "a_rather_long_name_of_a_file.py:1234 and_of_a_function", 12345.678
    step = 1234567, 0.12345, 0.12345, 4.01e14
    sampled = {"sightings": [sighting] * 2 * STORED_SIGHTINGS, "compared_steps": [step] * MAX_COMPARED_STEPS}
    file, blank = None, exporter.Snapshot("sft", 0, 1, "training", info=INFO)
    for tick in range(1, 86400 * 2 // 3):
        now += 1.501
        tally = {name: rate * (now - BEGAN) for name, rate in rates.items()}
        tally |= {"steps": 3 * tick, "tokens": 32771.0 * tick, "padding_tokens": 9001.0 * tick, "samples": 24.0 * tick}
        tally["new_trainings"] = 9
        evidence = {"slowdown": slowdown(location=f"some/long/path/to/train.py:{tick} upload"), "sampled": sampled}
        snapshot = replace(blank, steps=3 * tick, tallies={"all": tally}, tallied_at=now, evidence=evidence)
        memory = {"used_bytes": 10**12 - tick % 7 * 10**10, "limit_bytes": 10**12}
        snapshot = replace(snapshot, loss=-1.23456789e-5, host_memory=memory, divergence=DIVERGENCE | {"step": tick})
        file = file or rank_file.RankFile(tmp_path, snapshot, Settings())
        file.update(snapshot)
    (path,) = tmp_path.iterdir()
    rows = pandas.read_json(path, lines=True)
    assert rows[rows.kind == "interval"].timestamp.diff().max().total_seconds() < 10
    assert path.stat().st_size < 8e6


def test_an_outer_run_is_kept_up_to_date_and_a_name_used_twice_is_no_restart(tmp_path):
    loop = train(Loop(mlp(), record=tmp_path), 4)
    with exporter.run("inner"):
        train(loop, 1)
    with exporter.run("inner"):
        train(loop, 2)
        eventually(lambda: recorded_steps(tmp_path) == 4)
        exporter.stop()
    jobs = [summary_of(read(folder)) for folder in (tmp_path, tmp_path / "run-inner")]
    assert [(job["state"], job["steps"], job["restart_seconds"]) for job in jobs] == [
        ("finished", n, 0) for n in (4, 3)
    ]


@pytest.mark.parametrize("second", ["one", "two"])
def test_training_before_a_stop_is_not_the_start_up_of_the_next_agent(tmp_path, second):
    train(Loop(mlp(), record=tmp_path / "one"), 3)
    stopping = time.time()
    exporter.stop()
    loop = train(Loop(mlp(), record=tmp_path / second), 3)
    exporter.stop()
    seconds = time.time() - stopping
    latest = max(read(tmp_path / second).histories, key=lambda history: history.began)
    for history in (latest, RankHistory.of_snapshot(loop.agent.snapshot())):
        assert 0 < by_part(outside_ledger(launches_of([history])))["startup"] < seconds
    assert sum(row[-1] for row in loop.agent.snapshot().evidence["startup"]) < seconds + 1
    assert summary_of(read(tmp_path / second))["restarts"] == 0


def rows_in(folder):
    def refuse(constant):
        raise ValueError(f"{constant} is no JSON")

    return [json.loads(line, parse_constant=refuse) for path in folder.glob("*.jsonl") for line in path.open()]


def stepped(steps, **fields):
    tallies = {"all": {"steps": steps, "seconds": 1.0 * steps}}
    return exporter.Snapshot("sft", 0, 1, "training", steps=steps, tallies=tallies, **fields)


def test_the_loss_is_kept_even_if_it_is_not_finite(tmp_path):
    losses, file = [2.5, math.inf, -math.inf, math.nan], rank_file.RankFile(tmp_path, stepped(1), Settings())
    for steps, loss in enumerate(losses, 1):
        file.update(stepped(steps, loss=loss))
    assert [row["loss"] for row in rows_in(tmp_path) if row["kind"] == "interval"] == [2.5, "inf", "-inf", "nan"]
    rows = pandas.read_json(next(tmp_path.iterdir()), lines=True)
    assert rows[rows.kind == "interval"].loss.tolist() == pytest.approx(losses, nan_ok=True)


def test_a_divergence_and_memory_near_its_limit_are_written_at_once_whatever_else_keeps_changing(tmp_path):
    file = rank_file.RankFile(tmp_path, stepped(1), Settings())

    def latest_after(**fields):
        file.update(stepped(1, **fields))
        return read(tmp_path).histories[0].findings

    def memory(used):
        return {"used_bytes": used, "limit_bytes": 1000}

    for line in range(300):
        file.update(stepped(1, evidence={"slowdown": slowdown(location=f"train.py:{line} upload")}))
    for used in (600, 900, 850, 950, 300):
        assert latest_after(host_memory=memory(used)).host_memory == memory(used)
    for tick in range(1000):
        file.update(stepped(1, host_memory=memory(900 + tick % 2 * 50)))
    assert latest_after(divergence=DIVERGENCE).divergence == DIVERGENCE
    assert latest_after().divergence is None
    assert latest_after(host_memory=memory(990)).host_memory == memory(990)


def pushed(folder, current, others=(), message=None):
    source = Source(
        Settings(),
        ErrorReporter(),
        lambda: identify("sft"),
        lambda: current,
        print,
        lambda: list(others),
        failure_message=lambda: message,
    )
    record = sink.RecordSink(source, folder)
    for is_last in (False, False, True):  # a rank that has crashed may live on
        record.push(current, [], is_last)


def test_a_rank_that_fails_before_any_step_leaves_one_end_with_its_message(tmp_path):
    blank = exporter.Snapshot("sft", 0, 1, "finished")
    failed = replace(
        blank, state="failed", failure="OutOfMemoryError", failure_timestamp=time.time(), ending={"step": 1}
    )
    pushed(tmp_path, blank)
    assert not os.listdir(tmp_path)
    pushed(tmp_path, failed, message="no \udcff room")
    (end,) = [row for row in rows_in(tmp_path) if row["kind"] == "end"]
    assert (end["ending"], end["message"]) == ({"step": 1}, "no ? room")
    assert summary_of(read(tmp_path))["launches"][0]["failure"] == "OutOfMemoryError"


def test_a_failure_after_named_runs_neither_hides_them_nor_lends_them_its_message(tmp_path):
    failed = exporter.Snapshot("sft", 0, 1, "failed", failure="KeyError")
    pushed(tmp_path, failed, [replace(stepped(3), run="a", run_number=1, state="failed", failure="OSError")], "key")
    (history,) = read(tmp_path).histories
    assert (history.last.steps, history.end.failure, history.end.message) == (3, "OSError", None)
