import dataclasses
import socket
import sys
from types import SimpleNamespace

import pytest

import exporter
from exporter.runtime.errors import ErrorReporter
from exporter.runtime.identity import identify
from exporter.settings import read_settings
from tests.support.processes import python


def test_importing_and_counting_need_neither_torch_nor_transformers():
    done = python("""
        import sys, exporter
        from exporter import *
        count_flops({"model_type": "gpt2", "n_embd": 8, "n_layer": 1, "n_head": 2, "vocab_size": 9}, [4])
        with step(tokens=1), phase("eval"):
            stop()
        print({"torch", "transformers", "numpy", "prometheus_client"} & set(sys.modules))
    """)
    assert done.stdout == "set()\n"


@pytest.mark.parametrize(
    "wrong",
    [
        {"peak_flops": 989},
        {"peak_flops": float("nan")},
        {"port": 70_000},
        {"port": "80"},
        {"port": True},
        {"address": "every interface"},
        {"convention": "palm"},
        {"peak_dtype": "int3"},
        {"run": ""},
        {"run": "x" * 1000},
        {"model": "gpt2"},
        {"parallelism": {"tensors": 2}},
        {"parallelism": {"tensor": 0}},
        {"linger_seconds": -1},
        {"labels": "team"},
        {"labels": {"team": 3}},
        {"labels": {"my team": "nlp"}},
        {"labels": "rank=3"},
        {"labels": {"team": "x" * 300}},
        {"labels": {f"label_{number}": "x" for number in range(17)}},
        {"muted_alerts": "TrainingStaled"},
        {"mfu_floor": 30},
        {"targets_dir": ""},
        {"trace": "no"},
        {"meter_provider": object()},
    ],
)
def test_a_wrong_argument_raises_at_once_and_is_named(wrong):
    with pytest.raises((TypeError, ValueError), match=next(iter(wrong))):
        exporter.start(**wrong)


def test_the_argument_wins_and_a_bad_variable_warns_once(monkeypatch, said):
    variables = {"RUN": "from-env", "CONVENTION": "full", "PEAK_FLOPS": "989", "PARALLELISM": "tensor=8, pipeline=2"}
    for name, value in variables.items():
        monkeypatch.setenv(f"MFU_EXPORTER_{name}", value)
    agent = exporter.start(convention="6n")
    assert exporter.start() is agent
    assert agent.settings.parallelism == {"tensor": 8, "pipeline": 2}
    assert (agent.snapshot().run, agent.snapshot().info["convention"]) == ("from-env", "6n")
    assert len(said()) == 1
    assert "MFU_EXPORTER_PEAK_FLOPS" in said()[0]


def test_one_line_gives_the_url_and_a_second_start_is_harmless(capsys, said):
    agent = exporter.start()
    assert exporter.start(run="late") is agent
    assert "run" in said()[0]
    assert capsys.readouterr().err == f"mfu-exporter: serving http://127.0.0.1:{agent.port}/metrics\n"
    with pytest.raises(dataclasses.FrozenInstanceError):
        agent.snapshot().mfu = 1


def test_disabled_gives_an_inert_agent(monkeypatch):
    monkeypatch.setenv("MFU_EXPORTER_DISABLED", "1")
    agent = exporter.start()
    with exporter.step(tokens=5):
        pass
    assert (agent.port, agent.snapshot().steps, agent.snapshot().unavailable) == (None, 0, "disabled")


def test_defaults_outside_and_inside_a_pod(monkeypatch):
    monkeypatch.delenv("MFU_EXPORTER_PORT")
    outside, listed = (read_settings(given, ErrorReporter()) for given in ({}, {"targets_dir": "targets"}))
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "x")
    inside = read_settings({}, ErrorReporter())
    monkeypatch.setenv("MFU_EXPORTER_POD_UID", "a0b4c7d1-9f2e-4c11-8a55-0123456789ab")
    on_host = read_settings({}, ErrorReporter())
    everywhere = "::" if socket.has_dualstack_ipv6() else "0.0.0.0"
    assert [(s.port, s.address, s.linger_seconds) for s in (outside, listed, inside, on_host)] == [
        (21400, "127.0.0.1", None),
        (21400, "127.0.0.1", 20),
        (21400, everywhere, 20),
        (22047, everywhere, 20),
    ]


def test_slurm_names_the_run_and_the_rank(monkeypatch):
    for name, value in {"JOB_NAME": "sft-\udcff", "PROCID": "3", "STEP_NUM_TASKS": "8"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert dataclasses.astuple(identify(None))[:3] == ("sft-?", 3, 8)


STEP = {"SLURM_STEP_ID": 2, "SLURM_PROCID": 0, "SLURM_STEP_NUM_TASKS": 1}
UNDER_TORCHRUN = STEP | {"RANK": 3, "LOCAL_WORLD_SIZE": 8}


@pytest.mark.parametrize(
    ("variables", "run", "slurm_job"),
    [
        ({"SLURM_PROCID": 0}, "sft", "41"),
        (STEP, "sft", "41.2"),
        (STEP | {"SLURM_STEP_ID": 4294967290}, "sft", "41"),
        (STEP | {"SLURM_ARRAY_JOB_ID": 40, "SLURM_ARRAY_TASK_ID": 0}, "sft_0", "40_0.2"),
        (UNDER_TORCHRUN | {"WORLD_SIZE": 8}, "sft", "41.2"),
        (UNDER_TORCHRUN | {"WORLD_SIZE": 16, "SLURM_STEP_NUM_TASKS": 2}, "sft", "41.2"),
        (UNDER_TORCHRUN | {"WORLD_SIZE": 16}, "sft", "41"),  # a step for each node
        (UNDER_TORCHRUN | {"WORLD_SIZE": 20, "SLURM_STEP_NUM_TASKS": 2, "GROUP_WORLD_SIZE": 2}, "sft", "41.2"),
        (STEP | {"RANK": 1, "WORLD_SIZE": 2}, "sft", "41.2"),  # spawned
        (STEP | {"RANK": 1, "WORLD_SIZE": 2, "SLURM_STEP_NODELIST": "b", "SLURM_JOB_NODELIST": "a,b"}, "sft", "41"),
    ],
)
def test_slurms_tasks_and_steps_stay_apart_unless_they_are_one_job(monkeypatch, variables, run, slurm_job):
    for name, value in ({"SLURM_JOB_NAME": "sft", "SLURM_JOB_ID": 41} | variables).items():
        monkeypatch.setenv(name, str(value))
    assert (identify(None).run, identify(None).slurm_job) == (run, slurm_job)


def test_a_payload_that_is_too_old_to_know_the_agent_is_named(monkeypatch, said):
    monkeypatch.setitem(sys.modules, "_mfu_exporter_hooks", SimpleNamespace(_is_the_agent=lambda spec: False))
    exporter.start()
    assert "payload is older" in said()[0]
