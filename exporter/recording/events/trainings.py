"""Where one training of a process ends and the next begins."""

import math
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from threading import get_ident
from time import perf_counter
from typing import Any

from ...accounting.accountant import Accountant
from ...accounting.loss_judge import LossJudge
from ...accounting.totals import RunTotals
from ...accounting.window import WINDOW_SECONDS
from ...adapters.interface import Args, GivesStep, Kwargs
from ...runtime.errors import ErrorReporter
from ...runtime.identity import Identity, identify
from ...torch_compat.private_api import dynamo_skip_recursive
from ..steps.open_step import OpenStep
from ..steps.step_boundary import StepBoundary
from ..timing.phase_tracker import PhaseTracker


@dataclass
class _Doubt:
    """A new model has been found. It begins another training, unless it joins this one, as a GAN's second does."""

    lead: int  # the id of the optimizer that led then
    step_offset: int
    judge: LossJudge
    saw_other_update: bool = False


class TrainingRecorder:
    """Keeps the time between two trainings out of the numbers, and knows the trainer. It catches its own errors."""

    def __init__(
        self,
        accountant: Accountant,
        step: OpenStep,
        phases: PhaseTracker,
        boundary: StepBoundary,
        errors: ErrorReporter,
    ) -> None:
        self._accountant = accountant
        self._step = step
        self._phases = phases
        self._boundary = boundary
        self._errors = errors
        self._paused_after = -1  # this many steps
        self._trainer: Callable[[], Any] = lambda: None  # or the part of it that counts its steps
        self._step_attribute = ""
        self._planned: Callable[[Any], int | None] = lambda _: None
        self._step_offset = 0  # of its step number from the steps that have ended, for when it is gone
        self._counts_open_step = False
        self.doubt: _Doubt | None = None  # until the next step ends
        self._identity: Identity | None = None
        self.judge = LossJudge(accountant.totals, errors, self.ranks)  # of this training's losses

    @dynamo_skip_recursive
    def begin(self) -> None:
        """A trainer is about to train, or a new model has been named."""
        with self._errors.guard("capture"):
            if self._boundary.steps_ended:
                self._boundary.begin_training()
                self._pause("starting", new_window=True)

    def switch_run(self, totals: RunTotals, state: str) -> None:
        with self._errors.guard("capture"):
            self._boundary.begin_training()
            self._pause(state, totals, new_window=True)

    def on_new_model(self) -> None:
        """It was found at its first update, so the step that holds the time before it is incomplete."""
        self.doubt = self.doubt or _Doubt(id(self._boundary.lead), self._step_offset, self.judge)
        self._count_anew(None)
        self._phases.mark_change(self._accountant.change(new_window=True))

    def on_other_update(self) -> None:
        """A new training's optimizer makes a few before it takes the lead from one that is still alive."""
        if self.doubt is not None:
            self.doubt.saw_other_update = True
            self._step_offset += 1

    def settle_doubt(self, doubt: _Doubt) -> None:
        """As a step ends."""
        self.doubt = None
        if doubt.saw_other_update and doubt.lead == id(self._boundary.lead):
            self._step_offset = doubt.step_offset
            if doubt.judge.streak is not None or self.judge.streak is None:
                self.judge = doubt.judge
        else:
            self._phases.timeline.after_readings(doubt.judge.end)

    def _count_anew(self, totals: RunTotals | None) -> None:
        self._step_offset = -self._boundary.steps_ended
        self.judge = LossJudge(totals or self.judge.totals, self._errors, self.ranks)

    def ranks(self) -> list[int]:
        """This one, or none in a job of one. What it has found stays known once the process group has gone."""
        self._identity = identity = identify(None, self._identity)
        return [identity.rank] if identity.world_size > 1 else []

    @dynamo_skip_recursive
    def rest(self) -> None:
        """A notebook's cell has ended. A training in another thread goes on."""
        with self._errors.guard("capture"):
            if get_ident() == self._phases.thread:
                self._pause("idle")
                self._phases.timeline.poll()

    def _pause(self, state: str, totals: RunTotals | None = None, new_window: bool = False) -> None:
        if self._step.forwards or self._step.backwards:
            self._step.mark_incomplete()  # since its time so far is dropped
        self._paused_after = self._boundary.steps_ended
        if new_window:
            self._trainer = lambda: None
            self.doubt = None
            self._phases.timeline.after_readings(self.judge.end)
            self._count_anew(totals)
        self._phases.pause(state)
        self._phases.mark_change(self._accountant.change(totals, pause=True, new_window=new_window))

    def billed_seconds(self, last_step_ended_at: float) -> float:
        """Of those since the last step. A pause costs none, until that step is too old to be shown at all."""
        seconds = perf_counter() - last_step_ended_at
        if self._paused_after != self._boundary.steps_ended:
            return seconds
        return 0.0 if seconds < WINDOW_SECONDS else math.inf

    @dynamo_skip_recursive
    def note_trainer(self, role: GivesStep, args: Args, kwargs: Kwargs) -> None:
        with self._errors.guard("capture"):
            self._trainer = weakref.ref(role.find(args, kwargs))
            self._step_attribute = role.attribute
            self._planned = role.planned
            self._counts_open_step = role.counts_open_step
            self.step_number()

    def step_number(self) -> int:
        """The trainer's own, or else the steps that this training has been seen to end. Any thread may ask."""
        ended = self._boundary.steps_ended
        number = getattr(self._trainer(), self._step_attribute, None)
        if isinstance(number, int):
            self._step_offset = number - ended
        return ended + self._step_offset

    def trainer_step(self) -> int | None:
        """The trainer's number for the step that it is making, up to and with its update."""
        number = getattr(self._trainer(), self._step_attribute, None)
        if not isinstance(number, int):
            return None
        return number if self._counts_open_step else number + 1

    def planned_steps(self) -> int | None:
        """The step number at which the trainer means to end, if it knows. Any thread may ask."""
        try:
            planned = self._planned(self._trainer())
        except AttributeError:  # it is gone, or of a version that keeps this elsewhere
            return None
        return planned if isinstance(planned, int) and planned > 0 else None
