"""`log_to`, with the real clients, offline."""

import fcntl
import json
import os
import re
import struct
import subprocess
import sys

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

import exporter
from exporter.core.logged import logged_values
from exporter.sinks import logger
from tests.support.models import Loop, mlp
from tests.support.processes import cli, environment, eventually, python, run

OFFLINE = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "WANDB_SILENT": "true", "WANDB_CONSOLE": "off"}
OFFLINE |= {"MLFLOW_DISABLE_TELEMETRY": "true", "DO_NOT_TRACK": "true", "MLFLOW_ALLOW_FILE_STORE": "true"}
PHASES = ("data", "forward", "backward", "optimizer", "other")
NAMES = {"mfu", "tflops_per_sec_per_gpu", "tokens_per_sec_per_gpu", "padding_share", *(f"{p}_share" for p in PHASES)}
TRAINER = """
import json, sys, time, torch, transformers
from tests.support.models import llama, mask_of, tokens

def collate(_):
    time.sleep(0.05)
    return {"input_ids": (ids := tokens(2, 16)), "attention_mask": mask_of([16, 5], 16), "labels": ids}

class Resumed(transformers.TrainerCallback):
    def on_train_begin(self, args, state, control, **_):
        state.global_step = 1000

arguments = transformers.TrainingArguments(
    "out", max_steps=1060, logging_steps=10, save_strategy="no", use_cpu=True, disable_tqdm=True,
    report_to=["wandb", "tensorboard", "mlflow"],
)
transformers.Trainer(llama(), arguments, collate, list(range(9999)), callbacks=[Resumed()]).train()
"""
LOOP = """
import time, torch, exporter.sinks.logger
from tests.support.models import mlp

def train(steps, after_step=lambda step: None):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step in range(steps):
        model(torch.ones(2, 16)).sum().backward()
        optimizer.step()
        after_step(step)
        time.sleep(0.05)

exporter.sinks.logger.TICK_SECONDS = 0.1
"""


def offline(folder):
    return OFFLINE | {"HOME": folder, "MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri(), "cwd": folder}


def scalars(folder):
    events = EventAccumulator(str(folder), size_guidance={"scalars": 0}).Reload()
    return {tag: {each.step: each.value for each in events.Scalars(tag)} for tag in events.Tags()["scalars"]}


def mlflow_runs(folder):
    """Its file store has a file for each metric, with a line of time, value and step for each point."""
    return [
        {
            str(path.relative_to(each)): {int(line.split()[2]): float(line.split()[1]) for line in lines}
            for path in each.rglob("*")
            if path.is_file() and (lines := path.read_text().splitlines())
        }
        for each in folder.glob("mlruns/*/*/metrics")
    ]


def wandb_rows(path):
    """The history in an offline run's log, which is LevelDB's: blocks of 32 KiB that hold pieces of records."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, pieces, rows = path.read_bytes(), 7, b"", []
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
            continue
        _, size, kind = struct.unpack_from("<IHB", data, at)
        pieces, at = pieces + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            record, pieces = Record.FromString(pieces), b""
            items = record.history.item
            rows += [{each.key or each.nested_key[0]: json.loads(each.value_json) for each in items}] * bool(items)
    return rows


@pytest.mark.slow
def test_one_variable_reaches_every_logger_of_a_trainer_at_its_own_steps(tmp_path):
    (tmp_path / "train.py").write_text(TRAINER)
    done = cli("run", "train.py", MFU_EXPORTER_LOG_TO="auto, stdout", MFU_EXPORTER_PEAK_FLOPS=1e9, **offline(tmp_path))
    assert len(re.findall("mfu-exporter: ", done.stderr)) == 2, done.stderr  # its address and its summary

    (events,), (mlflow,) = tmp_path.glob("out/**/events.out.*"), mlflow_runs(tmp_path)
    rows = wandb_rows(*tmp_path.glob("wandb/offline-run-*/*.wandb"))
    ours = [row for row in rows if "efficiency/step" in row]
    wandb = {name: {row["efficiency/step"]: row[name] for row in ours} for name in ours[0] if name in ours[-1]}
    lines = [dict(re.findall(r"(\w+)=(\S+)", line)) for line in re.findall("mfu-exporter: step=.*", done.stdout)]
    stdout = {f"efficiency/{name}": {int(each["step"]): float(each[name]) for each in lines} for name in lines[0]}
    for logged in (scalars(events.parent), mlflow, wandb, stdout):
        assert {name.removeprefix("efficiency/") for name in logged if "efficiency/" in name} - {"step"} == NAMES
        mfu = logged["efficiency/mfu"]
        assert len(mfu) > 1
        assert 1000 < min(mfu) < max(mfu) == 1060
        assert mfu[1060] == pytest.approx(1000 * logged["efficiency/tflops_per_sec_per_gpu"][1060], rel=0.002)
        assert sum(logged[f"efficiency/{phase}_share"][1060] for phase in PHASES) == pytest.approx(1, abs=0.002)
    assert [row["_step"] for row in rows if "train/loss" in row] == list(range(6))


@pytest.mark.slow
def test_wandbs_counter_is_untouched_and_each_trial_gets_its_own_figures(tmp_path):
    code = """
import wandb
exporter.start(log_to="wandb", peak_flops=1e9)
for steps in (12, 8):
    with wandb.init() as theirs, exporter.run(f"{steps} steps"):
        wandb.init(reinit="create_new", dir="aside").finish()
        train(steps, lambda step: theirs.log({"loss": 1}, step=step, commit=True))
        print(theirs.step)
"""
    assert python(LOOP + code, **offline(tmp_path)).stdout.split() == ["12", "8"]
    runs = sorted(map(wandb_rows, tmp_path.glob("wandb/offline-run-*/*.wandb")), key=len)
    for rows, steps in zip(runs, (8, 12), strict=True):
        assert [row["_step"] for row in rows if "loss" in row] == list(range(steps))
        assert [row["efficiency/step"] for row in rows if "efficiency/mfu" in row][-1] == steps


@pytest.mark.slow
def test_lightnings_mlflow_run_is_found_though_none_is_active(tmp_path):
    code = """
import lightning
from lightning.pytorch.loggers import MLFlowLogger
from tests.support.lightning_mlp import LightningMLP

exporter.start(log_to=["mlflow"], peak_flops=1e9)
trainer = lightning.Trainer(max_epochs=1, logger=MLFlowLogger(), enable_checkpointing=False, accelerator="cpu")
trainer.fit(LightningMLP(), torch.utils.data.DataLoader(torch.ones(7, 16)))
"""
    python(LOOP + code, **offline(tmp_path))
    (logged,) = mlflow_runs(tmp_path)
    assert max(logged["efficiency/mfu"]) == 7


@pytest.mark.slow
def test_mlflows_figures_go_to_the_run_in_which_the_steps_are_made(tmp_path):
    code = """
import json, threading, mlflow
client = mlflow.MlflowClient()

def new_run(name, **tags):
    return client.create_run("0", run_name=name, tags=tags).info.run_id

def distract(step):
    client.log_metric(ended, "rival", 1, step=step)
    client.log_metric(foreign, "rival", 1, step=step)
    if step <= 2:
        mlflow.log_metric("loss", 1, step=step)
    if step == 2:
        thread = threading.Thread(target=lambda: mlflow.start_run(run_name="of a thread"))
        thread.start()
        thread.join()
        client.log_metric(new_run("aside"), "score", 1)
    if step == 4:
        with mlflow.start_run(run_name="evaluation", nested=True):
            time.sleep(0.3)

ended, foreign, resumed = map(new_run, ("ended", "foreign", "resumed"))
client.set_terminated(ended), client.set_terminated(resumed)
exporter.start(log_to="mlflow", peak_flops=1e9)
with mlflow.start_run(run_name="plain"):
    train(10, distract)
client.set_terminated(foreign), client.set_terminated(ended)
with mlflow.start_run(run_name="sweep") as sweep:
    with mlflow.start_run(run_name="trial", nested=True):
        train(5)
    mlflow.log_metric("score", 1)
    child = new_run("child", **{"mlflow.parentRunId": sweep.info.run_id})
    train(6)
    client.set_terminated(child)
for run in client.search_runs(["0"], "attributes.run_name = 'aside'"):
    client.set_terminated(run.info.run_id)
train(7, lambda step: client.log_metric(resumed, "loss", 1, step=step))
exporter.stop()
ids = {run.info.run_name: run.info.run_id for run in client.search_runs(["0"])}
runs = {name: client.get_metric_history(each, "efficiency/mfu") for name, each in ids.items()}
print(json.dumps({name: max(each.step for each in points) for name, points in runs.items() if points}))
"""
    done = python(LOOP + code, **offline(tmp_path))
    assert json.loads(done.stdout.splitlines()[-1]) == {"plain": 10, "trial": 5, "child": 6, "resumed": 7}, done.stderr


def train(loop, steps):
    for _ in range(steps):
        loop.model(torch.ones(2, 16)).sum().backward()
        loop.optimizer.step()
    return loop


def test_of_two_writers_the_one_in_use_gets_it_and_is_not_opened_again(tmp_path):
    writers = [SummaryWriter(tmp_path / name) for name in ("train", "validation")]
    loop = train(Loop(mlp(), log_to="tensorboard"), 3)
    for writer in writers:
        writer.add_scalar("loss", 1, 3)
    expected = loop.agent.snapshot().mfu
    writers[1].close()
    writers[0].close()
    train(loop, 2)
    exporter.stop()
    assert scalars(tmp_path / "train")["efficiency/mfu"] == {3: pytest.approx(expected, rel=0.5)}
    assert list(scalars(tmp_path / "validation")) == ["loss"]
    assert len(list(tmp_path.glob("*/*"))) == 2
    assert not hasattr(SummaryWriter.close, "__wrapped__")


@pytest.mark.parametrize("trouble", ["not installed", "no run of it open", "OSError"])
def test_a_client_in_trouble_costs_one_warning(tmp_path, monkeypatch, said, trouble):
    monkeypatch.setattr(logger, "TICK_SECONDS", 0.05)
    if trouble == "not installed":
        monkeypatch.setitem(sys.modules, "wandb", None)
    loop = Loop(mlp(), log_to="wandb" if trouble == "not installed" else "tensorboard")
    if trouble == "OSError":
        writer = SummaryWriter(tmp_path)
        writer.file_writer.event_writer.close()
        train(loop, 3)
        eventually(said)
    train(loop, 3)
    exporter.stop()
    assert len(said()) == 1
    assert trouble in said()[0]
    assert loop.agent.snapshot().mfu


def test_auto_is_silent_where_nothing_is_open(said):
    train(Loop(mlp(), log_to="auto"), 3)
    exporter.stop()
    assert not said()


@pytest.mark.slow
def test_a_full_standard_output_does_not_change_the_exit_code():
    code = LOOP + "exporter.start(log_to='stdout', peak_flops=1e9); train(6)"
    done = run("sh", "-c", '"$0" -c "$1" > /dev/full', sys.executable, code, PYTHONUNBUFFERED="")
    assert "Exception ignored" not in done.stderr
    assert "5 steps" in done.stderr


@pytest.mark.parametrize("options", [{"log_to": "wnadb"}, {"log_to": 3}, {"record": ""}, {"record": True}])
def test_a_wrong_option_raises_at_once(options):
    with pytest.raises((TypeError, ValueError), match=next(iter(options))):
        exporter.start(**options)


@pytest.mark.slow
def test_a_pipe_that_nobody_reads_does_not_keep_the_process_alive():
    code = LOOP + "exporter.start(log_to='stdout', peak_flops=1e9); train(6)"
    reading, writing = os.pipe()
    with open(reading), open(writing, "wb", buffering=0) as pipe:
        pipe.write(bytes(fcntl.fcntl(pipe, fcntl.F_GETPIPE_SZ)))
        done = subprocess.run(
            [sys.executable, "-c", code], stdout=pipe, env=environment(PYTHONUNBUFFERED=""), timeout=90
        )
    assert done.returncode == 0


def test_each_trial_of_a_sweep_ends_in_its_own_writer_though_none_is_closed(tmp_path):
    loop, writers = Loop(mlp(), log_to="tensorboard"), []
    for steps in (3, 4, 5):
        with exporter.run(str(steps)):
            writers += [SummaryWriter(tmp_path / f"{steps} {use}") for use in ("train", "validation")]
            train(loop, steps)
            writers[-2].add_hparams({"steps": steps}, {"loss": 1})
    exporter.stop()
    logged = {folder.name: max(scalars(folder).get("efficiency/mfu", [0])) for folder in tmp_path.iterdir()}
    assert {name: step for name, step in logged.items() if step} == {"3 train": 3, "4 train": 4, "5 train": 5}
    for writer in writers:
        writer.close()


def test_the_last_point_leaves_out_the_time_since_its_step():
    loop = train(Loop(mlp()), 5)
    at_the_step = loop.agent.snapshot().mfu
    idle = eventually(lambda: (now := loop.agent.snapshot()).mfu < at_the_step / 2 and now)
    assert logged_values(idle)["mfu"] == pytest.approx(at_the_step)
