"""The payload in Pythons that have not installed the agent."""

import json
import sys

import pytest

from tests.support.payload import TRAINS
from tests.support.processes import free_port, run
from tests.support.shared import ROOT

pytestmark = [pytest.mark.servers, pytest.mark.network]

LIBRARIES = ("psutil", "wrapt", "pynvml", "platformdirs", "prometheus_client")


@pytest.fixture
def injected(payload, tmp_path):
    def injected(python, code, **variables):
        return run("sh", payload / "run", python, "-c", code, cwd=tmp_path, **{"PYTHONPATH": ""} | variables)

    return injected


def other_python(version):
    found = ROOT / f".tools/python{version}/bin/python"
    return found if found.exists() else pytest.skip(f"needs Python {version}: make tools")


def test_it_is_small(payload):
    assert sum(each.stat().st_size for each in payload.rglob("*") if "__pycache__" not in each.parts) < 8e6


def test_with_only_torch_and_numpy_it_counts_keeps_a_record_and_lends_the_job_no_library(
    injected, bare_python, tmp_path
):
    looks = (
        f"import importlib.util; print([each for each in {(*LIBRARIES, 'exporter')} if importlib.util.find_spec(each)])"
    )
    done = injected(bare_python, TRAINS + looks, MFU_EXPORTER_PEAK_FLOPS=1e9, MFU_EXPORTER_RECORD=tmp_path / "record")
    assert done.stdout == "[]\n"
    assert "error" not in done.stderr
    assert "3 steps" in done.stderr
    summary = json.loads(run(sys.executable, "-m", "exporter", "summary", tmp_path / "record", "--json").stdout)
    assert summary["model_flops"] == 3 * 2 * (2 * 2 * 4 * 4)  # the input needs no gradient


def test_the_jobs_own_libraries_of_those_names_are_neither_shadowed_nor_used(injected, bare_python, tmp_path):
    (own := tmp_path / "own").mkdir()
    for name in (*LIBRARIES, "exporter"):
        (own / f"{name}.py").write_text("WHOSE = 'own'")
    (own / "sitecustomize.py").write_text("print('customised')")
    looks = f"print({{__import__(each).WHOSE for each in {(*LIBRARIES, 'exporter')}}})"
    done = injected(bare_python, TRAINS + looks, PYTHONPATH=own)
    assert done.stdout == "customised\n{'own'}\n"
    assert "error" not in done.stderr
    assert "3 steps" in done.stderr


def test_a_job_that_has_installed_the_agent_keeps_its_own(injected):
    done = injected(
        sys.executable, TRAINS + "import exporter; print(exporter.__file__, exporter.start().snapshot().steps)"
    )
    assert done.stdout == f"{ROOT}/exporter/__init__.py 3\n"
    assert done.stderr.count("serving") == 1


def test_its_hooks_are_where_every_released_chart_looks_for_them(payload):
    released = "exporter/cli/bootstrap"
    assert (payload / released / "sitecustomize.py").is_file()
    assert f"/{released}'" in (ROOT / "helm/mfu-exporter/templates/inject.yaml").read_text()


def test_an_installed_agent_of_another_release_is_started_by_its_own_hooks(injected, bare_python, tmp_path):
    (bootstrap := tmp_path / "site/exporter/cli/bootstrap").mkdir(parents=True)
    (bootstrap.parents[1] / "__init__.py").touch()
    (bootstrap / "sitecustomize.py").touch()
    (bootstrap / "_mfu_exporter_hooks.py").write_text("def _start_with_first_optimizer(module): print('its own')")
    done = injected(bare_python, TRAINS, PYTHONPATH=tmp_path / "site")
    assert (done.stdout, done.stderr) == ("its own\n", "")


def test_it_is_inert_in_a_process_that_does_not_train(injected, bare_python):
    code = """
import os, sys, threading, torch
torch.nn.Linear(2, 2)(torch.ones(2))
print(sys.path, threading.active_count(), len(os.listdir("/proc/self/fd")))
print([m for m in sys.modules if "_exporter." in m])
"""
    done = injected(bare_python, code)
    plain = run(bare_python, "-c", code, PYTHONPATH="")
    assert (done.stdout, done.stderr) == (plain.stdout, plain.stderr)


@pytest.mark.parametrize("version", ["3.10", "3.14"])
def test_its_native_libraries_load_in_the_oldest_and_the_newest_python(injected, version):
    """These have no torch, so this is all of the agent that needs none."""
    port = free_port()
    code = f"""
import urllib.request
import _mfu_exporter.autostart.standby, _mfu_exporter.sinks.record.sink
import _mfu_exporter.sinks.logger, _mfu_exporter.devices.nvml
_mfu_exporter.autostart.standby.begin_in_rank()
print(urllib.request.build_opener(urllib.request.ProxyHandler({{}})).open("http://127.0.0.1:{port}").read().decode())
"""
    done = injected(other_python(version), code, RANK=1, WORLD_SIZE=2, MFU_EXPORTER_PORT=port)
    assert 'training_state{rank="1",run="default",state="starting"} 1.0' in done.stdout
    assert not done.stderr


def test_a_python_that_is_too_old_runs_as_it_did(injected, tmp_path):
    (tmp_path / "sitecustomize.py").write_text("print('customised')")
    code = "import sys; print([name for name in sys.modules if 'exporter' in name])"
    done = injected(other_python("3.8"), code, PYTHONPATH=tmp_path)
    assert (done.stdout, done.stderr) == ("customised\n[]\n", "")


def test_a_torch_that_is_too_old_is_left_alone_with_one_line(injected, bare_python):
    done = injected(bare_python, "import torch; torch.__version__ = '2.4.0a0+nv'" + TRAINS)
    assert done.stderr == f"mfu-exporter: not started in {bare_python}: it needs torch 2.8 or later\n"
