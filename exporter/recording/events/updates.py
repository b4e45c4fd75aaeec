"""Recording the updates of optimizers, and those that a library makes out of several."""

import weakref
from collections.abc import Callable
from functools import partial
from threading import get_ident
from typing import Any

from torch import Tensor

from ...adapters.interface import Updates
from ...runtime.errors import ErrorReporter
from ...torch_compat.private_api import dynamo_skip_recursive
from ..models.lead_optimizer import ListParameters, in_groups
from ..steps.captured_graphs import CapturedGraphs
from ..steps.open_step import OpenStep
from ..steps.step_boundary import Mode, StepBoundary
from ..timing.phase_tracker import PhaseTracker
from . import compiled_update
from .forward import ForwardRecorder
from .loss_checks import LossChecker

_BY_USER = (Mode.BY_USER_BLOCK, Mode.BY_USER_MARK)


class UpdateRecorder:
    """Times each update, and tells the step boundary of those that were made. It catches its own errors."""

    def __init__(
        self,
        step: OpenStep,
        phases: PhaseTracker,
        forward: ForwardRecorder,
        boundary: StepBoundary,
        checks: LossChecker,
        graphs: CapturedGraphs,
        errors: ErrorReporter,
    ) -> None:
        self._step = step
        self._phases = phases
        self._forward = forward
        self._boundary = boundary
        self._checks = checks
        self._graphs = graphs
        self._errors = errors
        self.in_whole = False  # a library's own update is running, so the optimizers that it steps end nothing
        self._marked_update = False  # one since a scaler's last update, whose step is ended by the user's mark
        self.compiled = compiled_update.CompiledUpdateTimer(step, phases, self.see_compiled)

    @dynamo_skip_recursive
    def enter(self) -> None:
        try:
            if self._phases.current == "other":
                self._phases.switch("optimizer")
        except Exception as error:
            self._errors.report("capture", error)

    @dynamo_skip_recursive
    def leave(self, optimizer: Any, parameters: ListParameters = in_groups) -> None:
        try:
            phases, boundary = self._phases, self._boundary
            if compiled_update.began:
                compiled_update.began = False
                self.compiled.note_update()
            if self.in_whole:
                boundary.on_part_of_update(optimizer)
            if self.in_whole or get_ident() in self._forward.threads:
                return
            if self._graphs.capture is not None:
                self._graphs.defer(partial(self._replay, weakref.ref(optimizer), parameters), "optimizer")
            elif not phases.timeline.capturing():
                if phases.current == "optimizer" and not boundary.is_lead(optimizer):
                    phases.switch("other")  # before any search for its models
                if "found_inf" in optimizer.__dict__:
                    self._note_overflow(optimizer)
                losses, steps_ended, mode = self._step.losses.gathered, boundary.steps_ended, boundary.mode
                boundary.on_update(optimizer, parameters)
                if boundary.steps_ended == steps_ended:
                    self._marked_update = mode is Mode.BY_USER_MARK or self._marked_update
                    self._checks.on_update_within_step(losses, boundary.is_lead(optimizer), mode is Mode.BY_USER_BLOCK)
            if phases.current == "optimizer":
                phases.switch("other")
        except Exception as error:
            self._errors.report("capture", error)

    @dynamo_skip_recursive
    def enter_whole(self) -> None:
        self.in_whole = True
        self.enter()

    @dynamo_skip_recursive
    def leave_whole(self, role: Updates, updater: Any, result: Any, returned: bool) -> None:
        self.in_whole = False
        with self._errors.guard("capture"):
            if returned and not role.was_skipped(updater, result):
                self.leave(updater, role.parameters)
            elif self._phases.current == "optimizer":
                self._discard_losses(was_skipped=returned)
                self._phases.switch("other")

    def _note_overflow(self, optimizer: Any) -> None:
        """The gradient scaler calls a fused optimizer even to skip an update, and the device decides."""
        if (
            self._boundary.mode is Mode.BY_OPTIMIZER
            and self._boundary.is_lead(optimizer)
            and isinstance(optimizer.found_inf, Tensor)
        ):
            self._step.skipped = self._phases.timeline.read(bool, optimizer.found_inf)

    def see_compiled(self) -> None:
        reference = compiled_update.optimizer
        compiled_update.optimizer = None
        if reference is not None and (optimizer := reference()) is not None:
            self.leave(optimizer)

    def _replay(self, optimizer: Callable[[], Any], parameters: ListParameters) -> None:
        if (living := optimizer()) is not None:
            self.leave(living, parameters)

    @dynamo_skip_recursive
    def on_scaler_update(self, scaler: Any) -> None:
        try:
            is_enabled = scaler.is_enabled()
            if is_enabled:
                self._checks.note_scaler()
            was_marked, self._marked_update = self._marked_update, False
            if not (self.in_whole or was_marked):
                self._discard_losses(is_enabled and compiled_update.optimizer is None and self._graphs.capture is None)
        except Exception as error:
            self._errors.report("capture", error)

    def _discard_losses(self, was_skipped: bool) -> None:
        """Those of an update that was skipped must not be added to the next one's, unless the user ends the steps."""
        if self._boundary.mode not in _BY_USER:
            if was_skipped:
                self._checks.on_possible_skip()
            self._step.losses.discard()
