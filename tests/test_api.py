import dataclasses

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
    assert exporter.start() is agent and agent.settings.parallelism == {"tensor": 8, "pipeline": 2}
    assert (agent.snapshot().run, agent.snapshot().info["convention"]) == ("from-env", "6n")
    assert len(said()) == 1 and "MFU_EXPORTER_PEAK_FLOPS" in said()[0]


def test_one_line_gives_the_url_and_a_second_start_is_harmless(capsys, said):
    agent = exporter.start()
    assert exporter.start(run="late") is agent and "run" in said()[0]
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
    outside = read_settings({}, ErrorReporter())
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "x")
    inside = read_settings({}, ErrorReporter())
    assert [(s.port, s.address, s.linger_seconds) for s in (outside, inside)] == [
        (21400, "127.0.0.1", 0),
        (21400, "0.0.0.0", 20),
    ]


def test_slurm_names_the_run_and_the_rank(monkeypatch):
    for name, value in {"JOB_NAME": "sft-\udcff", "PROCID": "3", "STEP_NUM_TASKS": "8"}.items():
        monkeypatch.setenv(f"SLURM_{name}", value)
    assert dataclasses.astuple(identify(None))[:3] == ("sft-?", 3, 8)
