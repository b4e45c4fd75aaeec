"""What the training thread is doing now."""

from collections import deque
from threading import get_ident
from time import perf_counter
from typing import Any

import torch

from exporter.core.phases import COMPUTE_PHASES, STATE_PHASES
from exporter.core.records import WAIT_BEGINS, WAIT_ENDS, Mark
from exporter.recording.timeline import DeviceTimeline, EventBackend, HostTimeline
from exporter.torch_compat import private_api


class PhaseTracker:
    __slots__ = [
        "_device",
        "_marks",
        "_waits",
        "current",
        "fetched",
        "last_unlearning",
        "lean",
        "named",
        "put",
        "resting_state",
        "state",
        "thread",
        "timeline",
    ]

    def __init__(self, marks: deque[Mark]) -> None:
        self._marks = marks
        self._device: torch.device | None = None
        self.timeline = HostTimeline(marks)
        self.put = self.timeline.put
        self.thread = get_ident()
        self.current = "other"
        self.named: str | None = None  # the outermost phase that claims what happens inside it
        self.state = self.resting_state = "starting"
        self.last_unlearning = ""  # the phase of the latest forward, if it was not a training one
        self.fetched = False  # since the latest forward
        self.lean = False  # this step's forward, backward and update go unmarked
        self._waits = 0

    def time_with(self, device: torch.device | None) -> None:
        if device is not None and device != self._device:
            self._device = device
            self.timeline.poll()
            self.use(
                DeviceTimeline(self._marks, EventBackend(device))
                if EventBackend.supports(device)
                else HostTimeline(self._marks)
            )

    def use(self, timeline: HostTimeline) -> None:
        self.timeline, self.put = timeline, timeline.put

    def mark(self, phase: str) -> None:
        self.put((perf_counter(), phase, None))

    def switch(self, phase: str) -> str:
        """Returns the phase to switch back to."""
        previous, self.current = self.current, phase
        self.put((perf_counter(), phase, None))
        return previous

    def enter_named(self, phase: str) -> tuple[str, str] | None:
        """Returns what `leave_named` needs, or None where the time already has a name."""
        if self.named is not None or self.current in ("forward", "backward") or get_ident() != self.thread:
            return None
        token = self.switch(phase), self.state
        if phase not in COMPUTE_PHASES:
            self.named = phase
        if phase in STATE_PHASES:
            self.state = phase
        return token

    def leave_named(self, token: tuple[str, str]) -> None:
        if self.named in STATE_PHASES:
            self.state = self.resting_state if token[1] == "starting" else token[1]
        self.named = None
        self.switch(token[0])

    def of_unlearning_forward(self, training: bool, kwargs: dict[str, Any], may_be_reference: bool) -> str:
        """The phase of a forward that needs no gradient. It sets the state, which lasts until training resumes."""
        if self.named is not None:
            return self.named
        if kwargs.get("past_key_values") is not None or kwargs.get("cache") is not None:
            phase = "generate"
        elif training and may_be_reference and not (self.fetched and self.last_unlearning):
            phase = "reference"  # unless batch after batch goes by without training
        else:
            phase = "eval"
        if phase != "reference":
            self.state = phase
        self.last_unlearning, self.fetched = phase, False
        return phase

    @property
    def waiting(self) -> bool:
        return self._waits > 0

    def begin_wait(self) -> bool:
        # On a device, backward runs on autograd's thread while the training thread waits for it.
        if get_ident() != self.thread and private_api.graph_task_id() == -1:
            return False
        self._waits += 1
        if self._waits == 1:
            self.mark(WAIT_BEGINS)
        return True

    def end_wait(self) -> None:
        self._waits -= 1
        if self._waits == 0:
            self.mark(WAIT_ENDS)
