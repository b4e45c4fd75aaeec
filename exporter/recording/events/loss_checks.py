"""Bringing each loss to the judge: those of steps, of skipped updates, and of loops that have stopped updating."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch import Tensor

from ...accounting.loss_judge import LossJudge
from ...accounting.step_work import loss_of
from ...core.records import Reading, StepLosses
from ...runtime.errors import ErrorReporter
from ...torch_compat import private_api
from ...torch_compat.private_api import dynamo_skip_recursive
from ..models.run_info import RunInfoBuilder
from ..steps.captured_graphs import CapturedGraphs
from ..steps.open_step import OpenStep
from ..timing.phase_tracker import PhaseTracker
from .losses import LossRecorder
from .trainings import TrainingRecorder

FIRST_PASSES = 2  # that the first step is expected to have
_SAME = 1e-3  # the relative difference of two sums of one loss

_value_on_host: Callable[[Tensor], Any] = private_api.unobserved(Tensor.tolist)


@dataclass(slots=True)
class _Try:
    """What was seen of the losses that led to one update."""

    step: int
    losses: StepLosses | None
    glanced: float | None
    latest: Reading | None
    was_overdue: bool
    ended_step: bool
    has_scaler: bool
    skipped: int  # updates so far


class LossChecker:
    """Each loss is judged on the training thread, as soon as it has reached the host.

    A pass is one micro-batch's forward and backward. A try is the passes that lead to one update, made or skipped. A
    loop that skips its own update says nothing, so a try is also taken to be over when it is overdue: when it has more
    passes than the step before. Only its latest pass is judged then, since it may instead be a longer step.

    On a CPU it also glances at what each backward is given, which costs too little to be sampled.
    """

    def __init__(
        self,
        step: OpenStep,
        phases: PhaseTracker,
        losses: LossRecorder,
        trainings: TrainingRecorder,
        run: RunInfoBuilder,
        graphs: CapturedGraphs,
        errors: ErrorReporter,
    ) -> None:
        self.overdue_after = FIRST_PASSES  # of the open step's passes
        self._step = step
        self._phases = phases
        self._losses = losses
        self._trainings = trainings
        self._run = run
        self._graphs = graphs
        self._errors = errors
        self._usual_passes = FIRST_PASSES
        self._passes_skipped = 0  # of the open step, in tries that are known to be over
        self._was_overdue = False  # the open try
        self._glanced: float | None = None  # the sum over its backwards
        self._glance_is_loss = False  # as it was when the loss was last read too
        self._has_others = False  # optimizers than the lead
        self._has_updated = False  # since a scaler last did
        self._has_ended_step = False  # the same
        self._has_unseen_steps = False  # it may have, so no number can be named: good passes went by before any update
        # These are of one training.
        self._judge: LossJudge | None = None
        self._has_scaler = False  # which skips the update of any loss that is not finite
        self._skipped = 0  # updates that the step numbers leave out
        self._other_bad_step = -math.inf  # the latest in which another optimizer's loss was not finite

    def _current_judge(self) -> LossJudge:
        judge = self._trainings.judge
        if judge is not self._judge:
            self._judge, self._has_scaler, self._skipped, self._other_bad_step = judge, False, 0, -math.inf
            self._trainings.ranks()
        return judge

    def _number(self, is_over: bool) -> int:
        """Of the latest step that has ended, or of the open one."""
        number = self._trainings.trainer_step()
        if number is not None:
            return number
        return self._trainings.step_number() + (0 if is_over else 1)

    def _when_read(self, check: Callable[..., None], *arguments: Any) -> None:
        self._phases.timeline.after_readings(partial(self._run_check, check, self._current_judge(), *arguments))

    def _run_check(self, check: Callable[..., None], *arguments: Any) -> None:
        try:
            check(*arguments)
        except Exception as error:
            self._errors.report("capture", error)

    def _end_try(self, losses: StepLosses | None, ended_step: bool) -> None:
        self._current_judge()
        if not ended_step and self._trainings.trainer_step() is None:
            self._skipped += 1
        seen = losses, self._glanced, self._step.losses.latest, self._was_overdue
        self._when_read(
            self._check_try, _Try(self._number(ended_step), *seen, ended_step, self._has_scaler, self._skipped)
        )
        self._step.losses.latest = self._glanced = None

    # Events

    @dynamo_skip_recursive
    def on_backward(self, roots: Any) -> None:
        try:
            if self._step.backwards > self.overdue_after:
                self.on_overdue()
            root = roots[0] if roots else None
            if type(root) is Tensor and root.is_cpu and not root.ndim:
                self._glance(root)
        except Exception as error:
            self._errors.report("capture", error)

    def _glance(self, root: Tensor) -> None:
        loss = _value_on_host(root)
        if type(loss) is float:
            if (scale := self._losses.scale()) is not None and scale.is_cpu:
                loss /= _value_on_host(scale) or 1.0
            self._glanced = (self._glanced or 0.0) + loss
            if not self._losses.detail.on:
                self._step.losses.latest = Reading(loss)

    def end_step(self, losses: StepLosses | None) -> None:
        if self._trainings.doubt is not None:
            self._trainings.settle_doubt(self._trainings.doubt)
        if losses is not None or self._step.losses.latest is not None:
            self._end_try(losses, True)
        self._glanced = None
        self.overdue_after = self._usual_passes = max(1, self._step.passes_before - self._passes_skipped)
        self._passes_skipped = 0
        self._was_overdue = False
        self._has_updated = self._has_ended_step = True

    def note_scaler(self) -> None:
        self._current_judge()
        self._has_scaler = True

    def on_update_within_step(self, losses: StepLosses | None, is_lead: bool, in_block: bool) -> None:
        """The step's loss is that of one optimizer, so those of several are checked as each updates."""
        if not is_lead:
            self._has_others = True
            self._trainings.on_other_update()
        if not is_lead or (in_block and self._has_others):
            self._end_other(losses, in_block)

    def _end_other(self, losses: StepLosses | None, in_block: bool = False) -> None:
        """The lead is the first to update, so outside a block another's update belongs to the step that has ended."""
        if losses is not None or self._glanced is not None:
            step = self._number(self._has_ended_step and not in_block)
            self._when_read(self._check_other, step, losses, self._glanced)
            self._step.losses.latest = self._glanced = None
        self._has_updated = True

    def on_possible_skip(self) -> None:
        """A scaler has updated its scale, or a library's update has come to nothing."""
        step, losses = self._step, self._step.losses
        passes = max(step.forwards, step.backwards)
        if passes > self._passes_skipped:
            if self._has_updated and self._has_scaler:
                self._end_other(losses.gathered)  # whose own update may have been skipped
            else:
                self._end_try(None if losses.has_gaps else losses.gathered, False)
                self._usual_passes = passes - self._passes_skipped
                self._passes_skipped = passes
                self.overdue_after = passes + self._usual_passes
                self._was_overdue = False
                self._losses.detail.on = True  # which is otherwise planned only as a step ends
                self._phases.collect_readings()
        self._has_updated = self._has_ended_step = False

    def on_overdue(self) -> None:
        """Before the loss of the pass that is one too many is read."""
        losses, detail = self._step.losses, self._losses.detail
        if self._graphs.any_capture:
            return
        passes = max(self._step.forwards, self._step.backwards - 1)
        patience = passes // 4 if self._trainings.judge.streak is None else 0  # so a long step has few checks
        self.overdue_after = passes + max(self._usual_passes, patience)
        self._was_overdue = self._step.number > 0
        if not detail.on:
            detail.on = losses.has_gaps = True
        if losses.latest is not None:
            self._when_read(self._check_pass, self._number(False), losses.latest, self._step.number == 0)
            losses.latest = None
            self._phases.collect_readings()

    def close(self) -> None:
        """The open try has had no update, as when the loop raises on its loss."""
        judge, latest = self._current_judge(), self._step.losses.latest
        is_bad = latest is not None and latest.value is not None and not math.isfinite(latest.value)
        if latest is not None and is_bad:
            self._check_pass(judge, self._number(False), latest, self._step.number == 0)
        judge.end(was_cut_short=is_bad)

    def explains_missing_updates(self) -> bool:
        return self._has_scaler or self._trainings.judge.streak is not None

    # Checks, which run once the readings are filled in

    def _check_try(self, judge: LossJudge, seen: _Try) -> None:
        loss = None if seen.losses is None else loss_of(seen.losses)
        is_whole = loss is not None or self._glance_is_loss
        if loss is None:
            loss = seen.glanced
        elif seen.glanced is not None and math.isfinite(loss):
            self._glance_is_loss = math.isclose(seen.glanced, loss, rel_tol=_SAME)
        last = None if seen.latest is None else seen.latest.value
        was_applied = seen.ended_step and not seen.has_scaler
        # Either no backward reached the model's loss, or only the last passes were read, or the loop may have left a
        # bad pass out of its update.
        is_in_doubt = loss is None or (seen.was_overdue and last is not None and not math.isfinite(loss))
        if is_in_doubt:
            loss, is_whole, was_applied = last, False, False
        if loss is None:
            return
        if not math.isfinite(loss):
            judge.add_bad(seen.step, loss, was_applied, self._dtype())
        elif seen.step > self._other_bad_step + 1:
            judge.add_good(seen.step, loss if is_whole else None, seen.ended_step and not is_in_doubt, seen.skipped)

    def _check_other(self, judge: LossJudge, step: int, losses: StepLosses | None, glanced: float | None) -> None:
        loss = glanced if losses is None else loss_of(losses)
        if loss is not None and not math.isfinite(loss):
            self._other_bad_step = step
            if not judge.has_bad(step):
                judge.add_bad(step, loss, not self._has_scaler, self._dtype())

    def _check_pass(self, judge: LossJudge, step: int, latest: Reading, is_first_step: bool) -> None:
        if latest.value is None:
            return
        if math.isfinite(latest.value):
            if judge.streak is not None and step > self._other_bad_step + 1:
                judge.add_good(step, None, False, self._skipped)
            self._has_unseen_steps |= is_first_step
        elif not (is_first_step and self._has_unseen_steps):
            judge.add_bad(step, latest.value, False, self._dtype())

    def _dtype(self) -> str:
        """A model that has never been updated may not have been found, and a scaler is there for fp16."""
        return self._run.info.dtype or ("fp16" if self._has_scaler else "")
