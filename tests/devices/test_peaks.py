from types import SimpleNamespace

import pytest
import torch

from exporter import peak_flops
from exporter.devices.hardware import as_torch_sees
from exporter.devices.peaks import DTYPES, table_peak
from tests.support.shared import rows_of


@pytest.mark.parametrize("row", rows_of("device-names.csv", "name"))
def test_names_as_drivers_print_them(row):
    if row["bf16_tflops"] == "unknown":
        assert table_peak(row["name"]) is None
    elif row["bf16_tflops"] == "none":
        assert peak_flops(row["name"]) is None
        assert table_peak(row["name"]).dtype == "fp16"
    else:
        assert peak_flops(row["name"]) == pytest.approx(float(row["bf16_tflops"]) * 1e12, rel=2e-3)


@pytest.mark.parametrize("row", rows_of("device-peaks.csv", "device"))
def test_every_precision_of_every_card(row):
    for dtype in DTYPES:
        figure = row[f"{dtype}_tflops"]
        assert peak_flops(row["device"], dtype) == (pytest.approx(float(figure) * 1e12) if figure else None)
    assert (table_peak(row["device"]).source == "unconfirmed") == (row["confidence"] == "low")


@pytest.mark.parametrize(
    ("name", "sm_count", "teraflops"),
    [
        ("NVIDIA RTX PRO 6000 Blackwell Server Edition MIG 2g.48gb", 94, 250),
        ("NVIDIA H100 80GB HBM3 MIG 1g.20gb", 26, 989.4 * 26 / 132),
        ("AMD Instinct MI250X/MI250", 110, 191.5),
        ("AMD Instinct MI250X/MI250", 104, 181),
        ("AMD Instinct MI300X", 38, 1307.4 / 8),
    ],
)
def test_the_sm_count_settles_slices_and_shared_names(name, sm_count, teraflops):
    assert table_peak(name, sm_count=sm_count).flops_per_second == pytest.approx(teraflops * 1e12)


@pytest.mark.parametrize(
    ("name", "architecture", "units", "teraflops"),
    [
        ("AMD Radeon Graphics", "gfx942:sramecc+:xnack-", 304, 1307.4),
        ("", "gfx942", 228, 980.6),
        ("AMD Instinct MI300X OAM", "gfx942", 304, 1307.4),
        ("AMD Radeon Graphics", "gfx90a:sramecc+:xnack-", 110, 191.5),
        ("AMD Instinct MI300X OAM", "gfx942", 80, None),  # an MI308X
        ("AMD Radeon Graphics", "gfx950", 256, None),  # an MI350X or an MI355X, whose peaks differ
        ("AMD Radeon Graphics", "gfx1103", 6, None),
    ],
)
def test_an_amd_card_with_no_name_of_its_own(monkeypatch, name, architecture, units, teraflops):
    card = SimpleNamespace(name=name, gcnArchName=architecture, multi_processor_count=units)
    monkeypatch.setattr(torch.version, "hip", "7.0")
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda _: card)
    peak = as_torch_sees(torch.device("cuda", 0)).peak()
    assert (peak and peak.flops_per_second / 1e12) == pytest.approx(teraflops)


def test_the_v100_of_a_dgx_station():
    assert peak_flops("Tesla V100-DGXS-32GB", "fp16") == 125e12


def test_a_wrong_precision_is_named():
    with pytest.raises(ValueError, match="dtype"):
        peak_flops("NVIDIA H200", dtype="int3")
