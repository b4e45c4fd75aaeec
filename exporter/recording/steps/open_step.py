"""The work of the step in progress."""

from collections.abc import Callable

from ...core.records import ForwardCall, Reading, RunInfo, StepKind, StepRecord, UserStepCounts
from ...runtime.errors import ErrorReporter
from ...torch_compat.autograd_graph import Node
from ..timing.sampling import Sampler
from .open_losses import OpenLosses
from .waiting_calls import WaitingCalls

MAX_STEP_BYTES = 16 * 2**20
CALL_BYTES = 500  # of the records of one forward, its lengths apart
TOO_LARGE = "forwards go by with no optimizer update; mark steps with exporter.step()"

_STEADY = StepKind.STEADY  # an enumeration is slow to give a member


class OpenStep:
    """The forwards and losses since the last step ended. `close` makes them a record, and begins the next."""

    def __init__(self, sampler: Sampler, errors: ErrorReporter) -> None:
        self.number = 0
        self.calls: list[ForwardCall] = []  # that a backward has reached
        self.waiting = WaitingCalls()
        self.losses = OpenLosses()
        self.forwards = 0  # with gradients, whether or not they have been reached
        self.backwards = 0
        self.passes_before = 0  # of the step before: its forwards or its backwards, whichever were more
        self.has_plain_forward = False  # one that did not run inside backward
        self.sees_model_call = False  # and not only that of a compiled function around it
        self.saw_model_call = False  # in the step before
        self.incomplete = False
        self.warms_up = False  # it does something that later steps will not
        self.is_profiled = False
        self.skipped: Reading | None = None
        self.on_backward: list[Callable[[list[Node]], None]] = []  # each is given the roots of this step's backwards
        self._sampler = sampler
        self._errors = errors
        self._after_backward: list[Callable[[], None]] = []
        self._bytes_read_before = 0

    def add_forward(self, call: ForwardCall, bytes_read: int, is_reached: bool) -> None:
        """It is billed when a backward reaches it, if none has yet. `bytes_read` is the timeline's count."""
        if not self.forwards:
            self._bytes_read_before = bytes_read
        self.forwards += 1
        call.step = self.number
        if is_reached:
            self._bill(call)
        else:
            self.waiting.add(call)
        self.losses.is_fresh = False
        if CALL_BYTES * self.forwards + bytes_read - self._bytes_read_before > MAX_STEP_BYTES:
            self.calls = []
            self.waiting.clear()
            self.forwards = 0
            self.incomplete = True
            self.losses.discard()
            self._errors.warn("no step", TOO_LARGE)

    def bill_reached(self, roots: list[Node] | None) -> None:
        """As a backward begins. With None, its roots are not known, and it is taken to reach every forward."""
        self.losses.is_fresh = False
        if self.waiting.by_thread:
            for call in self.waiting.take_reached(roots):
                self._bill(call)
        if self.on_backward:
            self.show_roots(roots)

    def _bill(self, call: ForwardCall) -> None:
        call.is_billed = True
        self.calls.append(call)
        if call.loss is not None:
            self.losses.add_of_model(call.loss)

    def show_roots(self, roots: list[Node] | None) -> None:
        for look in self.on_backward if roots else ():
            look(roots or [])

    def latest_waiting_call(self) -> ForwardCall | None:
        """This thread's, if it ran in this step or the one before."""
        latest = self.waiting.latest()
        return latest if latest is not None and latest.step >= self.number - 1 else None

    def note_replayed_backward(self) -> None:
        self.backwards += 1
        self.losses.is_fresh = False

    def mark_incomplete(self) -> None:
        """Some of the step's work was missed, so none of it is counted."""
        self.incomplete = True

    def after_backward(self, complete_cost: Callable[[], None]) -> None:
        """Runs `complete_cost` as the step ends, when gradients show which weights were used."""
        self._after_backward.append(complete_cost)

    def close(self, run_info: RunInfo, user_counts: UserStepCounts | None, warm_up: bool) -> StepRecord:
        while self._after_backward:
            self.on_backward = []
            with self._errors.guard("audit"):
                self._after_backward.pop(0)()
        if self.incomplete and user_counts is None:
            kind = StepKind.INCOMPLETE
        elif warm_up or self.warms_up:
            kind = StepKind.WARM_UP
        else:
            kind = StepKind.PROFILED if self.is_profiled else _STEADY
        record = StepRecord(self.calls, self.losses.close(), user_counts, run_info, kind, self._sampler.compute.on)
        record.skipped = self.skipped
        self.calls = []
        self.number += 1
        self.passes_before = self.forwards if self.forwards > self.backwards else self.backwards
        self.forwards = self.backwards = 0
        self.skipped = None
        self.saw_model_call = self.sees_model_call
        self.sees_model_call = False
        self.has_plain_forward = False
        self.incomplete = False
        self.warms_up = False
        self.is_profiled = False
        return record
