"""What has been released keeps working. The files in tests/released were written by the released code."""

import shutil

import pytest
import torch

from tests.support.models import Loop, mlp
from tests.support.nvml import pretend_gpu
from tests.support.processes import Scrape, get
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
