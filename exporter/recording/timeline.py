"""Stamping marks with the clock of the device that does the work, and reading tensors without waiting for it."""

from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from exporter.core.records import PARTIAL, Mark, Pending, Step

LISTED_VALUES = 2048  # up to here a nested list is quicker to make and count than an array
MAX_EVENTS = 2048
MAX_STAGED_MARKS = 65_536
MAX_COPIED_BYTES = 64 * 2**20
_PLAIN = (torch.Tensor, torch.nn.Parameter)


def _values(tensor: torch.Tensor) -> Any:
    if tensor.numel() <= LISTED_VALUES:
        return tensor.tolist()
    # Through a copy, because numpy() forbids resizing the storage that it shares.
    return tensor.detach().to(torch.float32 if tensor.is_floating_point() else tensor.dtype, copy=True).numpy()


class HostTimeline:
    """For work that is done when its call returns."""

    asynchronous = False

    def __init__(self, marks: deque[Mark]) -> None:
        self._append = marks.append
        self.put: Callable[[Mark], None] = marks.append  # takes a mark that is stamped with the host's clock

    def read(self, tensor: torch.Tensor) -> Any:
        """The values, now or as a `Pending` that is filled before the next mark is handed on."""
        if type(tensor) not in _PLAIN or not tensor.is_cpu:
            return Pending()
        return tensor.tolist() if tensor.numel() <= LISTED_VALUES else _values(tensor)

    def poll(self) -> None:
        """Hands on whatever the device has finished."""

    def capturing(self) -> bool:
        return False


class EventBackend:
    """The few device calls that the timeline makes: CUDA's, or those of a back end shaped like it."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._api = getattr(torch, device.type)
        self.capturing: Callable[[], bool] = getattr(self._api, "is_current_stream_capturing", lambda: False)

    @staticmethod
    def supports(device: torch.device) -> bool:
        return device.type in ("cuda", "xpu", "npu")

    def holds(self, tensor: torch.Tensor) -> bool:
        return tensor.device.type == self._device.type

    def record(self, spare: Any = None) -> Any:
        event = spare or self._api.Event(enable_timing=True)
        event.record(self._api.current_stream(self._device))
        return event

    def copy_to_host(self, tensor: torch.Tensor) -> tuple[torch.Tensor, Any]:
        """The copy, and an event on its own stream that says when it has arrived."""
        copy = tensor.detach().to("cpu", non_blocking=True)  # into pinned memory, so it does not wait
        event = self._api.Event()
        event.record(self._api.current_stream(tensor.device))
        return copy, event


class DeviceTimeline(HostTimeline):
    """For an asynchronous device. Only the training thread may use it: a query from another can abort a capture."""

    asynchronous = True

    def __init__(self, marks: deque[Mark], backend: EventBackend) -> None:
        super().__init__(marks)
        self.put = self._stage
        self._backend = backend
        self._copies: list[tuple[Pending, torch.Tensor, Any]] = []
        self._copied_bytes = 0
        # (event or None, host seconds, phase, step, copies made since the mark before)
        self._staged: deque[tuple[Any, float, str, Step | None, list[tuple[Pending, torch.Tensor, Any]]]] = deque()
        self._untimed: list[Mark] = []  # on the host's clock, until an event after them completes
        self._spare_events: list[Any] = []
        self._last: tuple[Any, float, float] | None = None  # the newest completed event, its seconds, the host's
        self._dropping = False
        self.pending_events = 0

    def capturing(self) -> bool:
        return self._backend.capturing()

    def _stage(self, mark: Mark) -> None:
        host_seconds, phase, step = mark
        if len(self._staged) + len(self._untimed) >= MAX_STAGED_MARKS:
            self._dropping = True
            self._take_copies(self._copies, arrived=False)
            self._copies = []
            return
        if step is not None and self._dropping:
            step, self._dropping = (*step[:4], PARTIAL), False
        event = None
        # The last half of the events is kept for the ends of steps, which matter more than their phases.
        if self.pending_events < (MAX_EVENTS if step else MAX_EVENTS // 2) and not self._backend.capturing():
            event = self._backend.record(self._spare_events.pop() if self._spare_events else None)
            self.pending_events += 1
        self._staged.append((event, host_seconds, phase, step, self._copies))
        self._copies = []

    def read(self, tensor: torch.Tensor) -> Any:
        if not self._backend.holds(tensor):
            return super().read(tensor)
        pending = Pending()
        if type(tensor) in _PLAIN and self._copied_bytes < MAX_COPIED_BYTES and not self._backend.capturing():
            copy, event = self._backend.copy_to_host(tensor)
            self._copied_bytes += max(copy.nbytes, MAX_COPIED_BYTES // MAX_EVENTS)  # which bounds their events too
            self._copies.append((pending, copy, event))
        return pending

    def _take_copies(self, copies: list[tuple[Pending, torch.Tensor, Any]], arrived: bool) -> None:
        for pending, copy, _ in copies:
            pending.value = _values(copy) if arrived else None
            self._copied_bytes -= max(copy.nbytes, MAX_COPIED_BYTES // MAX_EVENTS)

    def poll(self) -> None:
        if self._backend.capturing():
            return
        staged = self._staged
        while staged:
            event, host_seconds, phase, step, copies = staged[0]
            if (event is not None and not event.query()) or not all(done.query() for _, _, done in copies):
                return
            staged.popleft()
            self._take_copies(copies, arrived=True)
            self._untimed.append((host_seconds, phase, step))
            if event is not None:
                self.pending_events -= 1
                self._hand_on(event, host_seconds)

    def _hand_on(self, event: Any, host_seconds: float) -> None:
        """Marks that had no event of their own share the device's time as they shared the host's."""
        marks, self._untimed = self._untimed, []
        if self._last is None:
            began = host_began = marks[0][0]
            elapsed = host_seconds - host_began
        else:
            previous, began, host_began = self._last
            elapsed = previous.elapsed_time(event) / 1000
            if elapsed < 0:  # it was on another stream, which ran ahead
                event, previous, elapsed = previous, event, 0.0
            self._spare_events.append(previous)
        self._last = event, began + elapsed, host_seconds
        host_span = host_seconds - host_began
        for seconds, phase, step in marks:
            self._append((began + elapsed * ((seconds - host_began) / host_span if host_span else 1), phase, step))
