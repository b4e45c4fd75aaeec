"""The timeline of a device whose events cannot be timed without waiting for it, such as Apple's GPUs."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ...core.records import Mark, Reading
from ...torch_compat import private_api
from .host_buffers import HostBuffer, copy_on_host
from .timeline import MAX_COPIED_BYTES, MAX_EVENTS, MAX_STAGED_MARKS, Convert, HostTimeline


class UntimedTimeline(HostTimeline):
    """Marks have the host's times, and are held back until the copies that were begun before them have arrived."""

    DEVICE_TYPES = ("mps",)

    def __init__(self, marks: deque[Mark], device: torch.device, bytes_read: int = 0) -> None:
        super().__init__(marks, bytes_read)
        self._hand_on = marks.append
        self._device = device
        self.put = self.put_late = lambda mark: self.after_readings(partial(self._hand_on, mark))
        self._queue: deque[tuple[Any, int, Callable[[], None]]] = deque()  # (event or None, bytes, what follows it)
        self._overdue: list[object] = []  # copies that may yet write to their buffers
        self._copied_bytes = 0

    @private_api.unobserved
    def read(self, convert: Convert, *tensors: torch.Tensor | None) -> Reading:
        on_device = [each for each in tensors if type(each) is torch.Tensor and each.device.type == self._device.type]
        if not on_device or private_api.in_function_transform():
            return super().read(convert, *tensors)
        reading = Reading()
        nbytes = sum(each.nbytes for each in on_device) + MAX_COPIED_BYTES // MAX_EVENTS
        if self._copied_bytes < MAX_COPIED_BYTES:
            buffers = [None if each is None else _begin_copy(each) for each in tensors]
            event = getattr(torch, self._device.type).Event()
            event.record()
            self._copied_bytes += nbytes
            self._queue.append((event, nbytes, partial(self._complete, reading, convert, buffers)))
        return reading

    def _complete(self, reading: Reading, convert: Convert, buffers: list[HostBuffer | None]) -> None:
        self._fill(reading, convert, [buffer and buffer.values() for buffer in buffers])

    def after_readings(self, action: Callable[[], None]) -> None:
        if len(self._queue) >= MAX_STAGED_MARKS:  # the device is not answering, so its readings stay unknown
            self._overdue += [entry for entry in self._queue if entry[0] is not None]
            self._queue = deque(entry for entry in self._queue if entry[0] is None)
        self._queue.append((None, 0, action))
        self.poll()

    @private_api.unobserved
    def poll(self) -> None:
        while self._queue and ((event := self._queue[0][0]) is None or event.query()):
            _, nbytes, action = self._queue.popleft()
            self._copied_bytes -= nbytes
            action()

    def close(self) -> None:
        if self._copied_bytes:
            self.abandon()  # since the device would write to freed memory


def _begin_copy(tensor: torch.Tensor) -> HostBuffer:
    return copy_on_host(tensor) if tensor.is_cpu else HostBuffer(tensor.detach().to("cpu", non_blocking=True))
