"""What the training thread is doing now."""

from collections import deque
from dataclasses import dataclass
from threading import get_ident
from time import perf_counter
from typing import Any

import torch

from ...core.phases import COMPUTE_PHASES, PHASES, STATE_PHASES
from ...core.records import Change, Mark, StepRecord, WaitEdge
from ...torch_compat import private_api
from .sampling import Sampler
from .timeline import DeviceTimeline, HostTimeline
from .untimed_timeline import UntimedTimeline

SLOW_FETCH_SECONDS = 0.0002  # where compute is not timed, a quicker fetch is not either
_SHORT_PHASES = (*COMPUTE_PHASES, "data")
_UNTIMED = {phase: "other" if phase in COMPUTE_PHASES else phase for phase in PHASES}  # as they are marked then


@dataclass(slots=True)
class PhaseToken:
    """The phase and state to go back to."""

    phase: str
    state: str


class PhaseTracker:
    """The one writer of the current phase and state, and of the marks that record them on the timeline."""

    def __init__(self, marks: deque[Mark], sampler: Sampler) -> None:
        self.timeline = HostTimeline(marks)
        self.thread = get_ident()  # the one that trains
        self.current = "other"
        self.enclosing: str | None = None  # the outermost phase that claims all that happens inside it
        self.state = self._default_state = "starting"
        self.has_loader = False  # that it has fetched from
        self._marks = marks
        self._compute = sampler.compute
        self._device: torch.device | None = None
        self._marked, self.marked_at = "other", 0.0  # the phase of the latest mark, and its time
        self._last_no_grad_phase = ""  # of the latest forward, if it did not train
        self._fetched = False  # since the latest forward
        self._fetch_was_slow = False
        self._is_lasting = False  # the current phase, which nothing will leave

    def time_with(self, device: torch.device) -> None:
        if device != self._device:
            self._device = device
            earlier = self.timeline
            earlier.poll()
            earlier.close()
            if device.type in DeviceTimeline.DEVICE_TYPES:
                self.timeline = DeviceTimeline(self._marks, device, earlier.bytes_read)
            elif device.type in UntimedTimeline.DEVICE_TYPES:
                self.timeline = UntimedTimeline(self._marks, device, earlier.bytes_read)
            else:
                self.timeline = HostTimeline(self._marks, earlier.bytes_read)

    def read_from(self, tensor: torch.Tensor) -> None:
        """Until a model is found, the device of a loss is taken for the step's, so that the loss can be read."""
        if self._device is None and not (tensor.is_cpu or tensor.is_meta):
            self.time_with(tensor.device)

    def collect_readings(self) -> None:
        """Where no step ends. A reading is collected once the device has passed a mark that follows it."""
        if get_ident() == self.thread:
            self._mark(self._marked)
            self.timeline.poll()

    def mark_change(self, change: Change) -> None:
        """Only the training thread may give the device an event."""
        put = self.timeline.put if get_ident() == self.thread else self.timeline.put_late
        self.marked_at = perf_counter()
        put((self.marked_at, change, None))

    def pause(self, state: str) -> None:
        """`state` lasts until the model next runs. That step's phases are timed, so that a mark shows when it began."""
        self._compute.on = True
        self._marked = "other"
        if self._is_lasting:
            self.current = "other"
            self._is_lasting = False
        self.state = state
        self._default_state = "starting"

    def claim_thread(self) -> None:
        self.thread = get_ident()

    def _mark(self, phase: str, step: StepRecord | None = None) -> float:
        self._marked, self.marked_at = phase, (now := perf_counter())
        self.timeline.put((now, phase, step))
        return now

    def switch(self, phase: str) -> str:
        """Returns the phase to switch back to."""
        previous = self.current
        self.current = phase
        if self._compute.on:
            began = self._mark(phase)
            if phase in COMPUTE_PHASES or previous in COMPUTE_PHASES:
                self._compute.charge(perf_counter() - began)
        elif _UNTIMED[phase] != self._marked:
            self._mark(_UNTIMED[phase])
        return previous

    def enter_training_forward(self, phase: str) -> str:
        """`phase` is "eval" for one that may turn out to train nothing. Returns the phase to switch back to."""
        self.thread = get_ident()
        self._last_no_grad_phase = ""
        if self._is_lasting:
            self._end_lasting()
        if self.enclosing is None:
            self.state = phase if phase == "eval" else self._default_state
        return self.switch(phase)

    def enter_no_grad_forward(self, likely_phase: str, kwargs: dict[str, Any], known_phase: str | None) -> str:
        """The state that it sets lasts until training resumes. Returns the phase to switch back to."""
        if self.enclosing is not None or self.current == "forward":
            return self.switch(self.enclosing or self.current)
        if kwargs.get("past_key_values") is not None or kwargs.get("cache") is not None:
            phase = "generate"
        elif known_phase is not None:
            return self.switch(known_phase)
        elif self._fetched and self._last_no_grad_phase:  # batch after batch goes by without training
            phase = "eval"
        else:
            phase = likely_phase
        if phase != "reference":  # which is part of every step of some trainers
            self.state = phase
        self._last_no_grad_phase = phase
        self._fetched = False
        return self.switch(phase)

    def enter_named(self, phase: str) -> PhaseToken | None:
        """For a phase that the user or an adapter names. None where the time already has a name."""
        if self.enclosing is not None or self.current in ("forward", "backward") or get_ident() != self.thread:
            return None
        if self._is_lasting:
            self._end_lasting()
        token = PhaseToken(self.switch(phase), self.state)
        if phase not in COMPUTE_PHASES:
            self.enclosing = phase
        if phase in STATE_PHASES:
            self.state = phase
        return token

    def leave_named(self, token: PhaseToken) -> None:
        if self.enclosing in STATE_PHASES:
            self.state = self._default_state if token.state == "starting" else token.state
        self.enclosing = None
        self.switch(token.phase)

    def begin_lasting(self, phase: str) -> None:
        """It is the phase and the state until another is named, or the model trains."""
        if self.current == "other" and get_ident() == self.thread:
            self.switch(phase)
            self.state = phase
            self._is_lasting = True

    def _end_lasting(self) -> None:
        self.state = self._default_state
        self._is_lasting = False
        self.switch("other")

    def enter_fetch(self) -> float | None:
        """Returns when it began, or None where the time already has a name."""
        if self.current != "other" or self.enclosing is not None or get_ident() != self.thread:
            return None
        self.current = self.enclosing = "data"
        self._fetched = self.has_loader = True
        if not (self._compute.on or self._fetch_was_slow):
            return perf_counter()
        began = self._mark("data")
        if self._compute.on:
            self._compute.charge(2 * (perf_counter() - began))  # the mark at its end costs the same
        return perf_counter()

    def leave_fetch(self, began: float) -> bool:
        """Returns whether the fetch was marked."""
        self.current = "other"
        self.enclosing = None
        self._fetch_was_slow = perf_counter() - began > SLOW_FETCH_SECONDS
        if self._marked != "data":
            if not (self._fetch_was_slow and self.timeline.idle()):  # a device that is still busy lost no time
                return False
            self.timeline.put_late((max(began, self.marked_at), "data", None))
        self._mark("other")
        return True

    def mark_exactly(self, now: float, edge: WaitEdge) -> bool:
        """Of a wait. Returns False if the mark could not get a time of its own from the device."""
        self.marked_at = now
        return self.timeline.put_exactly((now, edge, None))

    def end_step(self, step: StepRecord) -> float:
        """Returns when it ended, on the host's clock."""
        # A signal handler's exception can land between entering a phase and the code that would leave it.
        if self.current in _SHORT_PHASES and not private_api.in_backward():
            self.current = "other"
            self.enclosing = None
        if self._is_lasting:
            self._end_lasting()
        self._default_state = "training"
        if self.enclosing is None:
            self.state = "training"
        return self._mark("other" if self.current == "optimizer" else self.current, step)
