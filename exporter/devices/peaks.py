"""The peak table: dense TFLOP/s of one torch device by precision, with fp32 accumulation.

In `peaks.csv`, `names` is a pattern for the whole of a normalised name, and `mig_sm_counts` gives the
SMs of the 1g, 2g, 3g, 4g and 7g slices, with 0 for a size that the card lacks.
"""

import csv
import math
import re
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

DTYPES = ("bf16", "fp16", "fp32", "tf32", "fp8", "fp4")
_LONG_DTYPES = {"bfloat16": "bf16", "float16": "fp16", "float32": "fp32", "float8_e4m3fn": "fp8", "float8_e5m2": "fp8"}
_BRANDS = re.compile(r"^((NVIDIA|TESLA|GEFORCE|AMD|INSTINCT|INTEL(\(R\))?) )+")
_MIG = re.compile(r" MIG (?:(\d)C\.)?(\d)G\.(\d+)GB.*")
_MIG_SIZES = (1, 2, 3, 4, 7)
# From Hopper on, a 1g slice has a larger form with more SMs. By the SMs of the smaller: the least GB of the larger.
_LARGER_1G_GIGABYTES = {16: 20, 18: 40}
# A vGPU's name gives its board, the size of its MIG slice if it has one, and its memory: GRID A100D-3-40C.
_VGPU = re.compile(r"(?:GRID )?(?P<board>\w+) (?:(?P<size>\d) )?(?P<gigabytes>\d+)[ABCQ](?:ME)?(?P<mig> MIG .*)?")
# For each board: its card, and the GB in the name of a vGPU that has all of its memory.
_VGPU_BOARDS = {
    "T4": ("T4", 16),
    "A10": ("A10", 24),
    "A16": ("A16", 16),
    "A30": ("A30", 24),
    "A40": ("A40", 48),
    "A100": ("A100 PCIE 40GB", 40),
    "A100X": ("A100 SXM4 40GB", 40),
    "A100D": ("A100 PCIE 80GB", 80),
    "A100DX": ("A100 SXM4 80GB", 80),
    "L4": ("L4", 24),
    "L20": ("L20", 48),
    "L40": ("L40", 48),
    "L40S": ("L40S", 48),
    "H20": ("H20", 96),
    "H100": ("H100 PCIE", 80),
    "H100L": ("H100 NVL", 94),
    "H100XM": ("H100 SXM", 80),
    "H200": ("H200 NVL", 141),
    "H200X": ("H200 SXM", 141),
    "H800": ("H800 PCIE", 80),
    "H800XM": ("H800 SXM", 80),
}
# One name for two cards, told apart by their compute units.
_BY_SM_COUNT = {("MI250X/MI250", 110): "MI250X", ("MI250X/MI250", 104): "MI250"}
# ROCm may give a card one of these names. Its architecture and compute units then tell which has the same peak.
_GENERIC_NAMES = ("", "RADEON GRAPHICS")
_BY_ARCHITECTURE = {
    ("gfx90a", 104): "MI210",
    ("gfx90a", 110): "MI250X",
    ("gfx942", 228): "MI300A",
    ("gfx942", 304): "MI300X",
    ("gfx950", 256): "GFX950",
}


@dataclass(frozen=True)
class Peak:
    """The most FLOP/s that a device can do in one precision, and where that figure is from."""

    flops_per_second: float
    dtype: str
    source: str  # "table", "unconfirmed", "measured" or "user"
    was_busy: bool = field(default=False, compare=False)  # other work took the CPU's cores while it was measured


def short_dtype(dtype: object) -> str:
    name = str(dtype).lower().removeprefix("torch.")
    return _LONG_DTYPES.get(name, name)


def checked_dtype(name: str, dtype: object) -> str:
    if short_dtype(dtype) not in DTYPES:
        raise ValueError(f"{name} must be one of {', '.join(DTYPES)}, not {dtype!r}")
    return short_dtype(dtype)


def _normalised(name: str) -> str:
    return _BRANDS.sub("", " ".join(re.split(r"[\s_-]+", name.strip().upper()))).replace(" / ", "/")


@cache
def _rows() -> list[dict[str, str]]:
    with Path(__file__).with_name("peaks.csv").open(encoding="utf-8", newline="") as file:
        return list(csv.DictReader(file))


def _share(row: dict[str, str], mig: re.Match[str] | None, sm_count: int | None) -> float | None:
    """How much of the table's card this device is: a MIG slice, or a partition with fewer compute units."""
    whole = int(row["sm_count"] or 0)
    if sm_count and whole:
        # Intel's two tiles can be shown as one device; elsewhere more units than the table's prove nothing.
        return sm_count / whole if sm_count < whole or row["device"].startswith("Intel") else 1.0
    if mig is None:
        return 1.0
    slices = dict(zip(_MIG_SIZES, map(int, row["mig_sm_counts"].split()), strict=False))
    size = int(mig[2])
    if mig[1] or not slices.get(size):
        return None
    is_larger_1g = size == 1 and int(mig[3]) >= _LARGER_1G_GIGABYTES.get(slices[1], math.inf)
    return None if is_larger_1g else slices[size] / whole


def _behind_vgpu(model: str) -> str:
    """The card or the MIG slice that a vGPU has to itself. Any other name is left as it is.

    A time-sliced vGPU shows all the card's SMs, but has them for a share of the time that the host decides.
    Only one that has all the memory is sure to have no neighbour.
    """
    vgpu = _VGPU.fullmatch(model)
    if vgpu is None or vgpu["board"] not in _VGPU_BOARDS:
        return model
    card, gigabytes = _VGPU_BOARDS[vgpu["board"]]
    if vgpu["size"]:
        return card + (vgpu["mig"] or f" MIG {vgpu['size']}G.{vgpu['gigabytes']}GB")
    return card if int(vgpu["gigabytes"]) == gigabytes and not vgpu["mig"] else model


def _look_up(name: str, sm_count: int | None, architecture: str) -> tuple[dict[str, str], float] | None:
    """The device's row, and how much of that card it is."""
    model = _behind_vgpu(_normalised(name))
    if model in _GENERIC_NAMES or model.startswith("MI300X "):  # the longer names are also given to an MI308X
        model = _BY_ARCHITECTURE.get((architecture, sm_count or 0), model)
    mig = _MIG.search(model)
    model = model[: mig.start()] if mig else _BY_SM_COUNT.get((model, sm_count or 0), model)
    row = next(
        (row for row in _rows() if re.fullmatch(row["names"], model) or _normalised(row["device"]) == model), None
    )
    if row is None or (share := _share(row, mig, sm_count)) is None:
        return None
    return row, share


def whole_card(name: str, sm_count: int | None = None) -> str | None:
    """The table's own name for a device. None for a slice of a card."""
    found = _look_up(name, sm_count, "")
    return found[0]["device"] if found is not None and found[1] == 1 else None


def table_peak(name: str, dtype: str | None = None, sm_count: int | None = None, architecture: str = "") -> Peak | None:
    """Without `dtype`, the bf16 figure, or fp16 where the card has none."""
    if (found := _look_up(name, sm_count, architecture)) is None:
        return None
    row, share = found
    dtype = dtype or ("bf16" if row["bf16"] else "fp16")
    if not row[dtype]:
        return None
    return Peak(float(row[dtype] + "e12") * share, dtype, "unconfirmed" if row["confidence"] == "low" else "table")


def highest_peak() -> float:
    """The bf16 peak, in FLOP/s, of the fastest card in the table."""
    return max(float(row["bf16"] or 0) for row in _rows()) * 1e12


def peak_flops(device_name: str, dtype: str = "bf16") -> float | None:
    """The dense peak, in FLOP/s, of the device that a driver calls `device_name`; None where none is established."""
    if not isinstance(device_name, str):
        raise TypeError(f"device_name must be a name such as 'NVIDIA H200', not {device_name!r}")
    peak = table_peak(device_name, checked_dtype("dtype", dtype))
    return peak.flops_per_second if peak else None
