"""What torch's caching allocator says of the memory that training needs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..runtime.signals import ignoring


class Holdings(NamedTuple):
    """Of one device's allocator."""

    device: Any
    tensor_bytes: int
    peak_bytes: int  # since the program last reset it
    reserved_bytes: int
    retries: int | None


class Capacity(NamedTuple):
    """Of one device, as its driver sees it."""

    free_bytes: int
    total_bytes: int
    allowed_bytes: int  # by set_per_process_memory_fraction()


def _backend(device: Any) -> Any:
    import torch

    return getattr(torch, device.type, None)


def holdings_of(device: Any) -> Holdings | None:
    """Only the training thread may ask, since it can hold the allocator's lock for as long as the device is busy."""
    ask = getattr(_backend(device), "memory_stats_as_nested_dict", None)
    with ignoring(RuntimeError):  # a pluggable allocator, such as RMM's, keeps no figures
        if stats := ask and ask(device):
            tensors, reserved = stats["allocated_bytes"]["all"], stats["reserved_bytes"]["all"]["current"]
            return Holdings(device, tensors["current"], tensors["peak"], reserved, stats.get("num_alloc_retries"))
    return None


def capacity_of(holdings: Holdings) -> Capacity | None:
    """It calls the driver, which does not wait for the device. With nothing reserved, that could make a context."""
    backend = _backend(holdings.device)
    with ignoring(RuntimeError, AttributeError):
        if holdings.reserved_bytes:
            free, total = backend.mem_get_info(holdings.device)
            fraction = getattr(backend, "get_per_process_memory_fraction", lambda _: 1)(holdings.device)
            return Capacity(free, total, int(fraction * total))
    return None


class AllocatorWatch:
    """The allocator's peak and its retries. They never fall, though trainers reset torch's own."""

    def __init__(self) -> None:
        self.peak_bytes: int | None = None  # of the fullest device
        self.retries: int | None = None
        self._retries_seen: dict[object, int] = {}

    def read(self, devices: Sequence[Any]) -> Holdings | None:
        """Returns those of the fullest device."""
        found = [holdings for holdings in map(holdings_of, devices) if holdings is not None]
        for device, _, peak_bytes, _, now in found:
            self.peak_bytes = max(self.peak_bytes or 0, peak_bytes)
            if now is not None:
                before, self._retries_seen[device] = self._retries_seen.get(device, 0), now
                self.retries = (self.retries or 0) + (now - before if now >= before else now)
        return max(found, key=lambda holdings: holdings.peak_bytes, default=None)
