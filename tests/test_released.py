"""What has been released keeps working. The files in tests/released were written by the released code."""

import json
import shutil

import pytest
import torch

from tests.support.models import Loop, mlp, t_flops
from tests.support.nvml import pretend_gpu
from tests.support.processes import Scrape, cli, get
from tests.support.shared import ROOT
from tests.support.surface import surface

RELEASED = ROOT / "tests/released"


def test_every_released_name_argument_flag_metric_label_and_chart_value_is_still_there():
    assert set((RELEASED / "surface.txt").read_text().splitlines()) - surface(ROOT) == set()


def test_a_released_peak_file_gives_its_device_a_peak(monkeypatch, tmp_path):
    monkeypatch.setenv("MFU_EXPORTER_CACHE_DIR", str(shutil.copytree(RELEASED, tmp_path / "cache")))
    monkeypatch.setattr(torch.version, "hip", "6.4")
    pretend_gpu(name="Acme Z1", replace=monkeypatch.setattr)
    last = Loop(mlp(), peak_flops=None).step(torch.ones(2, 16)).now
    assert (last.peak_flops_per_second, last.info["peak_source"]) == (123e12, "measured")


@pytest.mark.parametrize("route", ["/", "/metrics"])
def test_the_released_routes_serve_series_labelled_by_run_and_rank(route):
    loop = Loop(mlp())
    loop.step(torch.ones(2, 16))
    assert "training_steps_total" in get(f"http://127.0.0.1:{loop.agent.port}{route}")
    assert all({"run", "rank"} <= set(sample.labels) for sample in Scrape(loop.agent.port).samples)


def test_a_record_of_version_1_opens_whole():
    """Two ranks, of which one slowed and then hung. The next launch took a profile, and failed."""
    job, explained = (json.loads(cli(each, RELEASED / "record-1", "--json").stdout) for each in ("summary", "explain"))
    assert (job["steps"], job["tokens"], job["ranks"], job["restarts"]) == (401 + 30, 431 * 2 * 178, 2, 1)
    assert job["model_flops"] == 431 * 2 * t_flops(64, 64, 30, 20)
    assert not job["notes"]
    assert [(each["state"], each["failure"]) for each in job["launches"]] == [
        ("killed", None),
        ("failed", "MemoryError"),
    ]
    located = {each["cause"]: (each["ranks"], each["location"]) for each in job["findings"] if each["location"]}
    assert located == {"hang": ([1], "train.py:6 read"), "slowdown": ([1], "train.py:5 upload")}
    shares = {each["cause"]: each["lost_ratio"] for each in job["findings"]}
    assert shares["hang"] + shares["restarts"] == pytest.approx(job["restart_seconds"] / job["wall_seconds"])
    assert explained["device_seconds"]["matmul"] > 0
