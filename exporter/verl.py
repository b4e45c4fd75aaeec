"""verl's FLOP counter interface, on this project's formula and peak tables."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from .devices.hardware import Device, as_torch_sees, default_device
from .flops.conventions import convention_named
from .flops.cost import CostModel, text_batch
from .flops.formula import UnknownModelError, checked_lengths, cost_model_of
from .runtime.errors import ErrorReporter

# In verl "B" is the base unit, whatever its name suggests.
_UNITS = {"B": 1.0, "K": 1e3, "M": 1e6, "G": 1e9, "T": 1e12, "P": 1e15}
_errors = ErrorReporter()


def get_device_flops(unit: str = "T", device_name: str | None = None) -> float:
    """The peak of the named device, or of the one in use. Infinity, with one warning, where it is unknown."""
    if unit not in _UNITS:
        raise ValueError(f"unit must be one of {', '.join(_UNITS)}, not {unit!r}")
    if device_name is not None and not isinstance(device_name, str):
        raise TypeError(f"device_name must be a name such as 'NVIDIA H200', not {device_name!r}")
    card = _device_in_use() if device_name is None else Device("accelerator", device_name)
    if (peak := card.peak()) is None:
        _errors.warn(card.name, f"no peak is known for {card.name!r}; measure it with `mfu-exporter calibrate`")
        return math.inf
    return peak.flops_per_second / _UNITS[unit]


def _device_in_use() -> Device:
    import torch

    device = default_device()
    # A caller that asks before its first CUDA call still means the GPU, as it does in verl.
    if device.type == "cpu" and torch.cuda.is_available():
        device = torch.device("cuda", torch.cuda.current_device())
    return as_torch_sees(device)


class FlopsCounter:
    """Drops in for `verl.utils.flops_counter.FlopsCounter`."""

    def __init__(self, config: object, convention: str = "verl-2025") -> None:
        self.config = config
        self._convention = convention_named(convention)
        self._promised: float | None = None
        self._cost: CostModel | None = None
        try:
            self._cost = cost_model_of(config)
        except UnknownModelError as error:
            _errors.warn(str(error), f"{error}; until then FlopsCounter answers 0")

    def estimate_flops(self, batch_seqlens: Iterable[int], delta_time: float, **kwargs: Any) -> tuple[float, float]:
        """(achieved, promised) in TFLOP/s. Keywords are accepted as verl's are, and change no count."""
        batch = text_batch(checked_lengths("batch_seqlens", batch_seqlens))
        if not isinstance(delta_time, Real) or not 0 < delta_time < math.inf:
            raise ValueError(f"delta_time must be a positive number of seconds, not {delta_time!r}")
        if kwargs.get("images_seqlens") is not None:
            _errors.warn("images", "FlopsCounter counts the text model only; exporter.start() also counts the tower")
        if self._promised is None:
            self._promised = get_device_flops()
        flops = self._cost.flops(batch, self._convention) if self._cost else 0
        return flops / delta_time / 1e12, self._promised
