"""From the torch devices that a process computes on to their names and their summed peak."""

import platform
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from exporter.devices import calibration
from exporter.devices.peaks import Peak, table_peak
from exporter.runtime.errors import ErrorReporter

if TYPE_CHECKING:
    from exporter.devices.nvml import Gpu


@dataclass(frozen=True)
class Device:
    kind: str  # torch's device type
    name: str
    sm_count: int | None = None
    gpu: "Gpu | None" = None

    def peak(self, dtype: str | None = None) -> Peak | None:
        if self.kind == "cpu":
            return calibration.cpu_peak(self.name, dtype)
        measured = (
            calibration.load(self.name, precision) for precision in ([dtype] if dtype else calibration.MEASURABLE)
        )
        return table_peak(self.name, dtype, self.sm_count) or next(filter(None, measured), None)


@dataclass(frozen=True)
class Hardware:
    cards: tuple[Device, ...]
    peak: Peak | None  # of all the cards together

    @property
    def name(self) -> str:
        return ", ".join(dict.fromkeys(card.name for card in self.cards))


def _cpu_name() -> str:
    with suppress(OSError), Path("/proc/cpuinfo").open(encoding="utf-8") as file:
        if match := re.search(r"model name\s*: (.+)", file.read(4096)):
            return f"CPU {match[1]}"
    return f"CPU {platform.processor() or platform.machine()}"


def describe_device(device: Any, errors: ErrorReporter) -> Device:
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
    gpu = None
    if device.type == "cuda" and not torch.version.hip:
        try:
            from exporter.devices.nvml import Gpu

            gpu = Gpu.by_uuid(str(properties.uuid))
            # Under MIG the UUID can be the parent's, whose name would claim the whole card.
            name = name if "MIG" in name else gpu.name
        except Exception as error:
            errors.warn(
                "nvml",
                f"NVML cannot see this GPU ({error}), so training_gpu_* is absent and torch's name for it is used. "
                "Install the driver's libnvidia-ml, or in a container add 'utility' to NVIDIA_DRIVER_CAPABILITIES.",
            )
    return Device(device.type, name, sm_count, gpu)


def default_device() -> Any:
    """Where a process with no known model computes. It never initialises an accelerator."""
    import torch

    for kind in ("cuda", "xpu", "npu"):
        backend = getattr(torch, kind, None)
        if backend is not None and backend.is_initialized():
            return torch.device(kind, backend.current_device())
    return torch.device("cpu")


def hardware_of(devices: Sequence[Any], given_peak: float | None, dtype: str | None, errors: ErrorReporter) -> Hardware:
    """`given_peak` is the user's figure for one device."""
    cards = tuple(describe_device(device, errors) for device in devices)
    if given_peak is not None:
        return Hardware(cards, Peak(given_peak * len(cards), dtype or "", "user"))
    peaks = []
    for card in cards:
        if (peak := card.peak(dtype)) is None:
            errors.warn(
                "unknown_device",
                f"no {dtype or 'bf16'} peak is known for {card.name!r}, so MFU is absent. Give it in FLOP/s with "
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
