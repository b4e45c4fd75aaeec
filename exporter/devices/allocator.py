"""What torch's caching allocator says of the memory that training needs."""

from collections.abc import Sequence
from typing import Any


class AllocatorWatch:
    """The allocator's peak and its retries. They never fall, though trainers reset torch's own.

    Only the training thread asks, since that thread can hold the allocator's lock for as long as the device is busy.
    """

    def __init__(self) -> None:
        self.peak_bytes: int | None = None  # of the fullest device
        self.retries: int | None = None
        self._retries_seen: dict[object, int] = {}

    def read(self, devices: Sequence[Any]) -> None:
        import torch

        for device in devices:
            ask = getattr(getattr(torch, device.type, None), "memory_stats_as_nested_dict", None)
            try:
                stats = ask and ask(device)
            except RuntimeError:  # a pluggable allocator, such as RMM's, keeps none
                return
            if not stats:
                continue
            self.peak_bytes = max(self.peak_bytes or 0, stats["allocated_bytes"]["all"]["peak"])
            if (now := stats.get("num_alloc_retries")) is not None:
                before, self._retries_seen[device] = self._retries_seen.get(device, 0), now
                self.retries = (self.retries or 0) + (now - before if now >= before else now)
