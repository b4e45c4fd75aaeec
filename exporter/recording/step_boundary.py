"""Gathering a step's calls and losses, and deciding when it ends."""

from collections.abc import Callable
from dataclasses import replace
from time import perf_counter
from typing import Any

from exporter.accounting.accountant import Accountant
from exporter.core.records import LEAN, PARTIAL, STEADY, WARM_UP, Call, UserStepCounts
from exporter.counting.resolver import UNKNOWN_MODEL, CostResolver, PendingTrace
from exporter.flops.cost import TEXT, ZERO_COST
from exporter.recording.lead_optimizer import LeadOptimizer
from exporter.recording.model_registry import ModelRegistry, TrackedModule
from exporter.recording.phase_tracker import PhaseTracker
from exporter.runtime.errors import ErrorReporter
from exporter.torch_compat import private_api

SETTLE_MARKS = 512
# Timing the phases of a very short step costs a noticeable part of it, so only some such steps are timed in full.
SHORT_STEP_SECONDS = 0.02
TIMED_EVERY = 16
TINY_STEP_SECONDS = 0.002  # below this, the model's loss too is read only in the steps that are timed in full
CHECKED_STEP = 2  # by which every model has had its turn
COMPILING_STEPS = 10  # a step among the first few is also warm-up if it compiled
NOTHING_SEEN = {
    "model_not_found": "no module owns the optimizer's parameters, so MFU is absent. Name the model: start(model).",
    "no_forward_seen": (
        "the model's forward is not visible, so MFU is absent. If it runs inside a compiled function or a checkpoint, "
        "or as model.forward(), wrap each step in `with exporter.step(seq_lens=...)`."
    ),
}


class Steps:
    def __init__(
        self, accountant: Accountant, models: ModelRegistry, phases: PhaseTracker, errors: ErrorReporter
    ) -> None:
        self._accountant, self._models, self._phases, self._errors = accountant, models, phases, errors
        self.optimizers = LeadOptimizer()
        self.calls: list[Call] = []
        # Made in evaluation mode with gradients on: training only if backward follows.
        self.unconfirmed: list[Call] = []
        self.model_losses: list[tuple[Any, float | None]] = []
        self.trainer_losses: list[tuple[Any, float | None]] = []
        self.trainer_gives_loss = self.skips_loss = False
        self.traces: list[tuple[CostResolver, PendingTrace, TrackedModule, bool]] = []
        self.checks: list[Callable[[], None]] = []  # of prices, for when this step's backward has run
        self.ran_backward = False
        self.ended = 0
        self.ended_at: float | None = None
        self.in_block = False  # of exporter.step()
        self._calls_before_block = 0
        self._kind = WARM_UP
        self._counts_work = False  # steps so far had forwards or a block, so an update with neither is no step
        self._block_was_used = self._block_only_marks = self._looked_again = False
        self._compilations = private_api.compilations()[0]

    def overflow(self) -> None:
        self.calls, self.model_losses, self.trainer_losses, self._kind = [], [], [], PARTIAL
        self._errors.warn("no step", "forwards go by with no optimizer update; mark steps with exporter.step()")

    def spoil(self) -> None:
        """Some of this step's work was missed, so none of it is counted."""
        self._kind = PARTIAL

    def updated(self, optimizer: Any) -> None:
        optimizers = self.optimizers
        if not self.calls and self.unconfirmed and optimizer is optimizers.first():
            self.calls, self.unconfirmed = self.unconfirmed, []
        plain = self.calls and self.ended and not self.in_block and not self._block_only_marks
        if plain and optimizer is optimizers.first():
            self.end()
            return
        self._phases.lean &= optimizer is not optimizers.first()
        is_new = optimizers.is_new(optimizer)
        is_first = optimizer is optimizers.first()
        lost_sight = is_first and self.ran_backward and not self.calls and self._counts_work and not self._looked_again
        if is_new or (lost_sight and not self.in_block):
            self._looked_again = not is_new
            self._discover(optimizer, look_again=is_first)
        if self.in_block:
            self._block_was_used = True
        elif self._block_only_marks:
            self._block_only_marks = not is_first
        elif is_first and (self.calls or self.ran_backward or not self._counts_work):
            if not self.calls and not self.ended:
                self._kind = PARTIAL
            elif not self.calls and self._kind != PARTIAL:
                self._warn_nothing_seen()
            self.end()
        elif self.calls and optimizers.takes_over(optimizer, self._models.parameters_called(self.calls)):
            self.end()

    def _warn_nothing_seen(self) -> None:
        reason = self._models.setup.no_calls_reason
        self._errors.warn(reason, NOTHING_SEEN[reason])

    def _discover(self, optimizer: Any, look_again: bool) -> None:
        self._phases.mark("other")
        with self._errors.guard("discovery"):
            found = self._models.find(optimizer, look_again)
            if found and not self.optimizers.trains_any(optimizer, self._models.parameters_called(self.calls)):
                self._kind = PARTIAL
        self._phases.time_with(self._models.device)

    def begin_block(self) -> None:
        self.in_block, self._block_was_used = True, False
        self._calls_before_block = len(self.calls)
        self._phases.mark(self._phases.current)

    def end_block(self, given: UserStepCounts | None) -> None:
        """A block with nothing in it marks the step before it, whose update must then not end another."""
        self._block_only_marks = not self._block_was_used and len(self.calls) == self._calls_before_block
        self._models.describe_once()
        self._phases.time_with(self._models.device)
        if given is not None:
            of_text = (
                price for price, inputs in self.calls if inputs and inputs[0][0] == TEXT and price.cost is not ZERO_COST
            )
            price = next(of_text, self.calls[0][0] if self.calls else None)
            given = replace(given, price=price or (self._models.static_price() if given.flops is None else None))
            if given.flops is None and given.price is None:
                self._warn_nothing_seen()
            if self._kind == PARTIAL:
                self._kind = STEADY if self.ended else WARM_UP
        self._counts_work = True
        self.end(given)

    def end(self, given: UserStepCounts | None = None) -> None:
        calls, kind, phases, ended = self.calls, self._kind, self._phases, self.ended
        if self.traces or self.checks or ended < COMPILING_STEPS:
            kind = self._conclude_early_work(kind)
        if kind == STEADY and phases.lean:
            kind = LEAN
        if calls:
            self._counts_work, self._looked_again = True, False
        step = calls, self.trainer_losses or self.model_losses, given, self._models.setup, kind
        self.calls, self.model_losses = [], []
        if self.trainer_losses or self.unconfirmed:
            self.trainer_losses, self.unconfirmed = [], []
        self.ran_backward, self._kind, self.optimizers.misses = False, STEADY, 0
        self.skips_loss, phases.resting_state = False, "training"
        if phases.named is None:
            phases.state = "training"
        began, now, asynchronous = self.ended_at, perf_counter(), phases.timeline.asynchronous
        phases.put((now, phases.current, step))
        self.ended, self.ended_at = ended + 1, now
        short = began is not None and now - began < SHORT_STEP_SECONDS and ended > TIMED_EVERY
        phases.lean = short and ended % TIMED_EVERY > 0 and not (asynchronous or given or not calls)
        phases.lean &= self._models.world_size == 1
        if asynchronous or len(self._accountant.marks) > SETTLE_MARKS:
            self.settle()

    def end_lean(self) -> None:
        """`end`, for a short step in which nothing has happened but training."""
        phases = self._phases
        if self._kind != STEADY or self.traces or self.checks or self.unconfirmed or phases.state != "training":
            self.end()
            return
        began, now = self.ended_at or 0, perf_counter()
        phases.put(
            (
                now,
                phases.current,
                (self.calls, self.trainer_losses or self.model_losses, None, self._models.setup, LEAN),
            )
        )
        phases.lean = now - began < SHORT_STEP_SECONDS and self.ended % TIMED_EVERY > 0
        self.skips_loss = phases.lean and now - began < TINY_STEP_SECONDS
        self.calls, self.model_losses, self.trainer_losses, self.optimizers.misses = [], [], [], 0
        self.ended, self.ended_at = self.ended + 1, now

    def _conclude_early_work(self, kind: int) -> int:
        """Prices what was traced in this step. Returns the step's kind, which is warm-up if it compiled."""
        while self.traces:
            pricer, watching, watch, completed = self.traces.pop(0)
            with self._errors.guard("trace"):
                pricer.conclude(watching, watch.whole(), completed)
        with self._errors.guard("capture"):
            while self.checks:
                self.checks.pop()()
            if self.ended == CHECKED_STEP:
                self._models.check_all_seen()
        if self.calls and all(price.cost is ZERO_COST for price, _ in self.calls):
            self._errors.warn("unknown_model", UNKNOWN_MODEL.format(self._models.setup.model))
        before, self._compilations = self._compilations, private_api.compilations()[0]
        compiled = self.ended < COMPILING_STEPS and self._compilations > before
        return WARM_UP if kind == STEADY and compiled else kind

    def settle(self) -> None:
        self._phases.timeline.poll()
        if len(self._accountant.marks) > SETTLE_MARKS:
            self._accountant.settle()
