"""The sizes of the batches, and of the memory that is in use between steps."""

from collections import deque
from typing import NamedTuple

from ...core.records import BatchInput
from ...devices.allocator import Holdings, capacity_of
from ...runtime.memory import Footprint, footprint

MAX_LOOKS = 512  # that wait for the watcher
EARLY_LOOKS = 32  # each of so many first steps gets a look, and later ones ever more seldom


class Look(NamedTuple):
    """The memory as a step ended."""

    step: int
    seconds: float
    batch_size: int
    host: Footprint
    device: Holdings | None
    device_limit_bytes: int | None  # that the allocator could reserve


class MemoryTrail:
    """The training thread writes it. Memory is compared between steps, since no activation is alive then."""

    def __init__(self) -> None:
        self.looks: deque[Look] = deque(maxlen=MAX_LOOKS)
        self.next_step = 0  # that is due a look however quick it is, since a leak can fill a device in a moment
        self.latest: tuple[BatchInput, ...] = ()  # of the latest forward with gradients
        self.latest_step = -1
        self.in_eval_mode = False  # that forward was
        self._largest: tuple[BatchInput, ...] = ()
        self._largest_size = self._size_before = 0  # the second is that of the steps before the largest one's
        self._largest_step = -1
        self._reserved_bytes = 0
        self._limit_bytes: int | None = None

    def note_batch(self, inputs: tuple[BatchInput, ...], step: int, in_eval_mode: bool) -> None:
        self.latest, self.latest_step, self.in_eval_mode = inputs, step, in_eval_mode
        size = 0
        for each in inputs:
            size += each.rows * each.width
        if size > self._largest_size and not in_eval_mode:
            if step != self._largest_step:
                self._size_before = self._largest_size
            self._largest, self._largest_size, self._largest_step = inputs, size, step

    def batch_of(self, step: int) -> tuple[tuple[BatchInput, ...], int]:
        """The inputs of that step, which is the open one, and the largest size before it."""
        if step == self._largest_step:
            return self._largest, self._size_before
        return self.latest if step == self.latest_step else (), self._largest_size

    def look(self, steps_ended: int, now: float, device: Holdings | None, may_call_driver: bool) -> None:
        self.next_step = steps_ended + 1 + steps_ended // EARLY_LOOKS
        # The driver is asked only after the allocator has called it too, so never in a steady job.
        if device is not None and device.reserved_bytes > self._reserved_bytes and may_call_driver:
            self._reserved_bytes = device.reserved_bytes
            if (capacity := capacity_of(device)) is not None:
                self._limit_bytes = min(capacity.free_bytes + device.reserved_bytes, capacity.allowed_bytes)
        self.looks.append(Look(steps_ended, now, size_of(self.latest), footprint(), device, self._limit_bytes))


def size_of(inputs: tuple[BatchInput, ...]) -> int:
    return sum(each.rows * each.width for each in inputs)
