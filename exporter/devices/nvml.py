"""NVIDIA's management library. Any of its calls can fail, so each reading stands alone."""

import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import pynvml

# Bits of nvmlClocksEventReasons that slow a busy GPU. Idle and user-set clocks are no fault.
THROTTLE_BITS = {"power_cap": 0x4, "hardware": 0x8, "thermal": 0x20 | 0x40, "power_brake": 0x80}
_TENSOR_ACTIVITY = 5  # NVML_GPM_METRIC_ANY_TENSOR_UTIL

_UNANSWERED = (pynvml.NVMLError, AttributeError)  # the second where this version of pynvml lacks the function

_READINGS: dict[str, Callable[[Any], float]] = {
    "power_watts": lambda handle: pynvml.nvmlDeviceGetPowerUsage(handle) / 1e3,
    "power_limit_watts": lambda handle: pynvml.nvmlDeviceGetEnforcedPowerLimit(handle) / 1e3,
    "energy_joules": lambda handle: pynvml.nvmlDeviceGetTotalEnergyConsumption(handle) / 1e3,
    "clock_hertz": lambda handle: pynvml.nvmlDeviceGetClockInfo(handle, pynvml.NVML_CLOCK_SM) * 1e6,
    "max_clock_hertz": lambda handle: pynvml.nvmlDeviceGetMaxClockInfo(handle, pynvml.NVML_CLOCK_SM) * 1e6,
    "temperature_celsius": lambda handle: pynvml.nvmlDeviceGetTemperature(handle, pynvml.NVML_TEMPERATURE_GPU),
    # The first version of this call counts what the driver reserves as used, which nvidia-smi does not.
    "memory_used_bytes": lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle, pynvml.nvmlMemory_v2).used,
    "memory_capacity_bytes": lambda handle: pynvml.nvmlDeviceGetMemoryInfo(handle).total,
}

_initialised_in: int | None = None


def initialise() -> None:
    """Once in each process, since NVML's state does not survive a fork."""
    global _initialised_in
    if _initialised_in != os.getpid():
        pynvml.nvmlInit()
        _initialised_in = os.getpid()


@dataclass(frozen=True)
class GpuReading:
    """What one GPU reported at one moment."""

    uuid: str
    values: dict[str, float] = field(default_factory=dict)  # only what the GPU answered
    throttled: dict[str, float] = field(default_factory=dict)


class Gpu:
    """One GPU or MIG slice, as NVML sees it."""

    def __init__(self, handle: Any) -> None:
        self._handle = handle
        self.name: str = pynvml.nvmlDeviceGetName(handle)
        self.uuid: str = pynvml.nvmlDeviceGetUUID(handle)
        self._gpm_samples: list[Any] = []
        self._gpm_primed = False
        with suppress(*_UNANSWERED):
            if pynvml.nvmlGpmQueryDeviceSupport(handle).isSupportedDevice:
                self._gpm_samples = [pynvml.nvmlGpmSampleAlloc(), pynvml.nvmlGpmSampleAlloc()]

    @classmethod
    def by_uuid(cls, uuid: str) -> "Gpu":
        """`uuid` as torch gives it, with no prefix. Indices will not do: CUDA and NVML number GPUs differently."""
        initialise()
        bare = uuid.removeprefix("GPU-").removeprefix("MIG-")
        try:
            return cls(pynvml.nvmlDeviceGetHandleByUUID(f"GPU-{bare}"))
        except pynvml.NVMLError:
            return cls(pynvml.nvmlDeviceGetHandleByUUID(f"MIG-{bare}"))

    def read(self) -> GpuReading:
        reading = GpuReading(self.uuid)
        for name, read in _READINGS.items():
            with suppress(*_UNANSWERED):
                reading.values[name] = float(read(self._handle))
        with suppress(*_UNANSWERED):
            reasons = pynvml.nvmlDeviceGetCurrentClocksEventReasons(self._handle)
            reading.throttled.update({name: float(bool(reasons & bits)) for name, bits in THROTTLE_BITS.items()})
        with suppress(*_UNANSWERED):
            if (activity := self._tensor_activity()) is not None:
                reading.values["tensor_active_ratio"] = activity
        return reading

    def _tensor_activity(self) -> float | None:
        """The share of time since the last call in which the tensor pipes were busy."""
        if not self._gpm_samples:
            return None
        primed, self._gpm_primed = self._gpm_primed, False
        self._gpm_samples.reverse()
        pynvml.nvmlGpmSampleGet(self._handle, self._gpm_samples[1])
        self._gpm_primed = True
        if not primed:
            return None
        query = pynvml.c_nvmlGpmMetricsGet_t()
        query.version, query.numMetrics = pynvml.NVML_GPM_METRICS_GET_VERSION, 1
        query.sample1, query.sample2 = self._gpm_samples
        query.metrics[0].metricId = _TENSOR_ACTIVITY
        pynvml.nvmlGpmMetricsGet(query)
        return float(query.metrics[0].value) / 100 if query.metrics[0].nvmlReturn == 0 else None


def all_gpus() -> list[Gpu]:
    initialise()
    return [Gpu(pynvml.nvmlDeviceGetHandleByIndex(index)) for index in range(pynvml.nvmlDeviceGetCount())]


def driver_version() -> str:
    initialise()
    return str(pynvml.nvmlSystemGetDriverVersion())
