"""From the torch devices that a process computes on to their names and their summed peak."""

import platform
import re
import threading
import time
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..runtime.errors import ErrorReporter
from ..runtime.signals import ignoring
from . import calibration
from .cpu_speeds import cpu_speeds
from .peaks import Peak, table_peak
from .speeds import Speeds, speeds_of

if TYPE_CHECKING:
    from .nvml import Gpu

NVML_ANSWER_SECONDS = 1.0


@dataclass(frozen=True)
class Device:
    """One CPU or accelerator."""

    kind: str  # torch's device type
    name: str
    sm_count: int | None = None
    nvidia_uuid: str | None = None
    gpu: "Gpu | None" = None
    architecture: str = ""  # of an AMD GPU, such as "gfx942"

    def peak(self, dtype: str | None = None) -> Peak | None:
        if self.kind == "cpu":
            return calibration.cpu_peak(self.name, dtype)
        measured = (
            calibration.load(self.name, precision) for precision in ([dtype] if dtype else calibration.MEASURABLE)
        )
        return table_peak(self.name, dtype, self.sm_count, self.architecture) or next(filter(None, measured), None)


@dataclass(frozen=True)
class Hardware:
    """The devices that one process computes on."""

    cards: tuple[Device, ...] = ()
    peak: Peak | None = None  # of all the cards together
    cpu_speeds: Speeds | None = field(default=None, compare=False)

    def speeds(self, dtype: str) -> Speeds | None:
        """Of one card, in the precision of the peak, or in a model's `dtype` if that has fewer bits."""
        if self.peak is None or self.cpu_speeds is not None or len({card.name for card in self.cards}) != 1:
            return self.cpu_speeds
        precision = dtype if dtype in ("fp8", "fp4") else self.peak.dtype or "bf16"
        return speeds_of(self.cards[0].name, self.cards[0].sm_count, precision)

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(card.name for card in self.cards))


def _cpu_name() -> str:
    with ignoring(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as file:
        if match := re.search(r"model name\s*: (.+)", file.read(4096)):
            return f"CPU {match[1]}"
    return f"CPU {platform.processor() or platform.machine()}"


def as_torch_sees(device: Any) -> Device:
    """`device` already holds tensors, so asking about it initialises nothing."""
    import torch

    if device.type == "cpu":
        return Device("cpu", _cpu_name())
    backend = getattr(torch, device.type, None)
    if backend is None or not hasattr(backend, "get_device_properties"):
        return Device(device.type, device.type)
    properties = backend.get_device_properties(device)
    name = str(properties.name)
    sm_count = getattr(properties, "gpu_eu_count", None) or getattr(properties, "multi_processor_count", None)
    if device.type == "cuda" and torch.version.hip:
        return Device(device.type, name, sm_count, architecture=str(properties.gcnArchName).partition(":")[0])
    return Device(device.type, name, sm_count, str(properties.uuid) if device.type == "cuda" else None)


def _as_nvml_sees(card: Device, errors: ErrorReporter) -> Device:
    if card.nvidia_uuid is None:
        return card
    try:
        from .nvml import Gpu

        gpu = Gpu.by_uuid(card.nvidia_uuid)
    except Exception as error:
        errors.warn(
            "nvml",
            f"NVML cannot see this GPU ({error}), so training_gpu_* is absent and torch's name for it is used. "
            "Install the driver's libnvidia-ml, or in a container add 'utility' to NVIDIA_DRIVER_CAPABILITIES.",
        )
        return card
    # Under MIG the UUID can be the parent's, whose name would claim the whole card.
    return replace(card, name=card.name if "MIG" in card.name else gpu.name, gpu=gpu)


def describe_device(device: Any, errors: ErrorReporter) -> Device:
    """Not for a training thread, since NVML can block."""
    return _as_nvml_sees(as_torch_sees(device), errors)


def default_device() -> Any:
    """Where a process with no known model computes. It never initialises an accelerator."""
    import torch

    for kind in ("cuda", "xpu", "npu"):
        backend = getattr(torch, kind, None)
        if backend is not None and backend.is_initialized():
            return torch.device(kind, backend.current_device())
    return torch.device("cpu")


class HardwareLookup:
    """The hardware of a process, as torch names it unless NVML, which another thread asks, answers in time."""

    def __init__(
        self, devices: Sequence[Any], given_peak: float | None, dtype: str | None, errors: ErrorReporter
    ) -> None:
        """`given_peak` is the user's figure for one device."""
        self._cards = tuple(as_torch_sees(device) for device in devices)
        self._given_peak, self._dtype, self._errors = given_peak, dtype, errors
        self._deadline = time.monotonic() + NVML_ANSWER_SECONDS
        self._answered = threading.Event()
        self._hardware: Hardware | None = None
        if not any(card.nvidia_uuid for card in self._cards):
            self._answered.set()
            self.result()  # a CPU is measured now, while training is not using it

    def ask_nvml(self) -> "list[Gpu]":
        """The GPUs that it can read. This can block for good."""
        self._cards = tuple(_as_nvml_sees(card, self._errors) for card in self._cards)
        self._answered.set()
        return [card.gpu for card in self._cards if card.gpu is not None]

    def is_ready(self) -> bool:
        return self._answered.is_set() or time.monotonic() >= self._deadline

    def result(self) -> Hardware:
        """It waits until `is_ready`, and gives the same answer from then on."""
        if self._hardware is None:
            self._answered.wait(self._deadline - time.monotonic())
            self._hardware = _with_speeds(_with_peak(self._cards, self._given_peak, self._dtype, self._errors))
        return self._hardware


def _with_speeds(hardware: Hardware) -> Hardware:
    """A CPU's are measured, also if the user has given its peak."""
    peak = hardware.peak
    if peak is None or [card.kind for card in hardware.cards] != ["cpu"]:
        return hardware
    if peak.source == "user" and (peak := hardware.cards[0].peak(peak.dtype or None)) is None:
        return hardware
    return replace(hardware, cpu_speeds=cpu_speeds(peak))


def _with_peak(
    cards: tuple[Device, ...], given_peak: float | None, dtype: str | None, errors: ErrorReporter
) -> Hardware:
    if given_peak is not None:
        return Hardware(cards, Peak(given_peak * len(cards), dtype or "", "user"))
    peaks = []
    for card in cards:
        if (peak := card.peak(dtype)) is None:
            problem = f"no {dtype or 'bf16'} peak is known for {card.name!r}"
            if card.kind == "cpu" and dtype in (None, *calibration.MEASURABLE):
                problem = "this machine was too busy for its CPU's peak to be measured"
            errors.warn(
                "unknown_device",
                f"{problem}, so MFU is absent. Give it in FLOP/s with "
                "start(peak_flops=...) or MFU_EXPORTER_PEAK_FLOPS, or measure it with `mfu-exporter calibrate`.",
            )
            return Hardware(cards, None)
        peaks.append(peak)
    least_certain = max((peak.source for peak in peaks), key=("table", "measured", "unconfirmed").index)
    return Hardware(cards, Peak(sum(peak.flops_per_second for peak in peaks), peaks[0].dtype, least_certain))


def available_devices() -> list[Any]:
    """Every accelerator that torch can use, or else the CPU. Not for a training process: it initialises them."""
    import torch

    for kind in ("cuda", "xpu", "npu", "hpu", "mps"):
        backend = getattr(torch, kind, None)
        if backend is not None and hasattr(backend, "is_available") and backend.is_available():
            return [torch.device(kind, index) for index in range(backend.device_count())]
    return [torch.device("cpu")]
