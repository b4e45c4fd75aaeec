"""The work of the step in progress."""

from collections.abc import Callable

from ...core.records import ForwardCall, Loss, Reading, RunInfo, StepKind, StepRecord, UserStepCounts
from ...runtime.errors import ErrorReporter
from ..timing.sampling import Sampler

MAX_STEP_BYTES = 16 * 2**20
CALL_BYTES = 500  # of the records of one forward, its lengths apart
MAX_EVAL_MODE_CALLS = 256
TOO_LARGE = "forwards go by with no optimizer update; mark steps with exporter.step()"


class OpenStep:
    """The forwards and losses since the last step ended. `close` makes them a record, and begins the next."""

    def __init__(self, sampler: Sampler, errors: ErrorReporter) -> None:
        self.calls: list[ForwardCall] = []
        self.eval_mode_calls: list[ForwardCall] = []  # made with gradients on, so training only if backward follows
        self.ran_backward = False
        self.has_plain_forward = False  # one that did not run inside backward
        self.sees_model_call = False  # and not only that of a compiled function around it
        self.saw_model_call = False  # in the step before
        self.incomplete = False
        self.warms_up = False  # it does something that later steps will not
        self.is_profiled = False
        self.trainer_gives_loss = False  # so the model's own is not needed
        self._sampler = sampler
        self._errors = errors
        self._model_losses: list[Loss] = []
        self._trainer_losses: list[Loss] = []
        self._has_fresh_loss = False
        self._auxiliary_losses: tuple[Loss, ...] = ()
        self.skipped: Reading | None = None
        self._after_backward: list[Callable[[], None]] = []
        self._bytes_read_before = 0

    def add_call(self, call: ForwardCall, bytes_read: int) -> None:
        """`bytes_read` is the timeline's count."""
        if not self.calls:
            self._bytes_read_before = bytes_read
        self.calls.append(call)
        self._has_fresh_loss = False
        if CALL_BYTES * len(self.calls) + bytes_read - self._bytes_read_before > MAX_STEP_BYTES:
            self.calls = []
            self.incomplete = True
            self.discard_losses()
            self._errors.warn("no step", TOO_LARGE)

    def add_eval_mode_call(self, call: ForwardCall) -> None:
        self.eval_mode_calls = [*self.eval_mode_calls[-MAX_EVAL_MODE_CALLS:], call]

    def drop_eval_mode_calls(self, model: int) -> None:
        """The model is back in training mode with no backward in between, so they were an evaluation."""
        self.eval_mode_calls = [call for call in self.eval_mode_calls if call.call_cost.model != model]

    def confirm_eval_mode_calls(self) -> None:
        self.calls = self.calls + self.eval_mode_calls
        self.eval_mode_calls = []

    def note_backward(self) -> None:
        self.ran_backward = True
        self._has_fresh_loss = False
        if self.eval_mode_calls:
            self.confirm_eval_mode_calls()

    def add_model_loss(self, loss: Loss) -> None:
        self._model_losses.append(loss)

    @property
    def has_model_loss(self) -> bool:
        return bool(self._model_losses)

    @property
    def takes_trainer_loss(self) -> bool:
        """It has one for each forward. That of a cached loss comes before its forwards, which run within backward."""
        return len(self._trainer_losses) <= len(self.calls) if self.saw_model_call else bool(self.calls)

    def add_trainer_loss(self, loss: Loss) -> None:
        """One that follows another with no forward or backward between them is the same loss, and replaces it."""
        if self._has_fresh_loss and self._trainer_losses:
            self._trainer_losses.pop()
        self.trainer_gives_loss = self._has_fresh_loss = True
        self._trainer_losses.append(loss)

    def add_auxiliary_loss(self, loss: Loss) -> None:
        self._auxiliary_losses += (loss,)

    def discard_losses(self) -> None:
        self._model_losses = []
        self._trainer_losses = []
        self._auxiliary_losses = ()

    def mark_incomplete(self) -> None:
        """Some of the step's work was missed, so none of it is counted."""
        self.incomplete = True

    def after_backward(self, complete_cost: Callable[[], None]) -> None:
        """Runs `complete_cost` as the step ends, when gradients show which weights were used."""
        self._after_backward.append(complete_cost)

    def close(self, run_info: RunInfo, user_counts: UserStepCounts | None, warm_up: bool) -> StepRecord:
        while self._after_backward:
            with self._errors.guard("audit"):
                self._after_backward.pop(0)()
        if self.incomplete and user_counts is None:
            kind = StepKind.INCOMPLETE
        elif warm_up or self.warms_up:
            kind = StepKind.WARM_UP
        else:
            kind = StepKind.PROFILED if self.is_profiled else StepKind.STEADY
        losses = self._trainer_losses or self._model_losses
        record = StepRecord(self.calls, losses, user_counts, run_info, kind, self._sampler.compute.on)
        record.auxiliary_losses = self._auxiliary_losses
        record.skipped = self.skipped
        self.calls = []
        self.eval_mode_calls = []
        self._model_losses = []
        self._trainer_losses = []
        self._auxiliary_losses = ()
        self.skipped = None
        self.saw_model_call = self.sees_model_call
        self.sees_model_call = False
        self.has_plain_forward = False
        self.ran_backward = False
        self.incomplete = False
        self.warms_up = False
        self.is_profiled = False
        return record
