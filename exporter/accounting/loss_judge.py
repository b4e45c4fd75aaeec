"""Telling a loss that has diverged from a bad step."""

import math
from collections import deque
from collections.abc import Callable
from statistics import median

from ..core.divergence import Divergence, divergence_advice, divergence_sentence, last_good_clause, on_ranks, value_name
from ..runtime.errors import ErrorReporter, log_warning
from .totals import RunTotals

BAD_UPDATES = 2  # in a row, that make a divergence
BAD_STEPS = 5  # the same, of steps whose updates may have been skipped, or that have unread ones between them
MOST_PATIENCE = 32  # steps, for a loss that has come back before
RECENT_LOSSES = 64
SPREADS = "If other ranks say so too, it began on the one with the earliest step."


class LossJudge:
    """Is given the losses of one training in their order, and alone writes its run's divergence."""

    def __init__(self, totals: RunTotals, errors: ErrorReporter, ranks: Callable[[], list[int]]) -> None:
        self.totals = totals
        self.streak: Divergence | None = None  # of bad steps, however short
        self._errors = errors
        self._ranks = ranks  # this one, or none in a job of one
        self._recent: deque[float] = deque(maxlen=RECENT_LOSSES)  # the good losses
        self._good_step: int | None = None  # of the latest of those
        self._earliest = 1  # step that is not known to be good
        self._skipped = 0  # updates before then
        self._bad_step = 0  # the latest
        self._applied_step = 0  # the latest bad one whose update was made
        self._bad_updates = 0  # in a row, up to that
        self._is_worth_saying = False  # the streak, even if it stays short
        self._has_diverged = False
        self._patience = 0

    def add_good(self, step: int, loss: float | None, is_over: bool, skipped: int) -> None:
        """`loss` is None if it is only known to be finite. Unless the step `is_over`, its number will come again."""
        if self.streak is not None:
            self._recover(self.streak, step)
        self.totals.divergence = None
        self._earliest = step + 1 if is_over else step
        self._skipped = skipped
        if loss is not None:
            self._recent.append(loss)
            self._good_step = step

    def add_bad(self, step: int, loss: float, was_applied: bool, dtype: str) -> None:
        streak = (self.streak or self._new_streak(step, loss)).copy()  # other threads may hold the one before
        if not (was_applied and self.has_bad(step)):
            streak["bad_steps"] += 1
        streak["latest_value"] = str(loss)
        streak["dtype"] = dtype
        self.streak = streak
        if was_applied and step != self._applied_step:
            self._bad_updates = self._bad_updates + 1 if step == self._applied_step + 1 else 1
            self._applied_step = step
            self._is_worth_saying = True
        self._bad_step = step
        is_long = self._bad_updates >= BAD_UPDATES or streak["bad_steps"] >= BAD_STEPS
        if self._has_diverged:
            self.totals.divergence = streak
        elif is_long and streak["bad_steps"] >= self._patience:
            self._has_diverged = True
            self.totals.divergence = streak
            ranks = self._ranks()
            spread = f" {SPREADS}" if ranks else ""
            log_warning(f"{divergence_sentence(streak, ranks)}.{spread} {divergence_advice(streak)}")

    def has_bad(self, step: int) -> bool:
        return self.streak is not None and self._bad_step == step

    def end(self, was_cut_short: bool = False) -> None:
        """No more losses will come. With `was_cut_short`, the latest had no update, as when the loop raises on it."""
        if self.streak is not None and not self._has_diverged and (self._is_worth_saying or was_cut_short):
            log_warning(f"{self._was(self.streak)}, as training ended{last_good_clause(self.streak)}")
            self.streak = None

    def _new_streak(self, step: int, loss: float) -> Divergence:
        return Divergence(
            step=step,
            value=str(loss),
            last_good_loss=self._recent[-1] if self._recent else None,
            bad_steps=0,
            earliest_step=min(self._earliest, step),
            last_good_step=self._good_step,
            skipped_before=self._skipped,
            rose_from=_risen_from(list(self._recent)),
        )

    def _recover(self, streak: Divergence, step: int) -> None:
        if self._has_diverged:
            self._patience = min(2 * streak["bad_steps"], MOST_PATIENCE)
            log_warning(f"the loss{on_ranks(self._ranks())} is finite again at step {step}")
        elif self._is_worth_saying:
            self._errors.warn("bad step", f"{self._was(streak)}, and then came back. This is said only once.")
        self.streak = None
        self._bad_updates = 0
        self._has_diverged = self._is_worth_saying = False

    def _was(self, streak: Divergence) -> str:
        more = streak["bad_steps"] - 1
        steps = f"step {streak['step']}" + (f" and {more} more" if more else "")
        return f"the loss was {value_name(streak['value'])}{on_ranks(self._ranks())} at {steps}"


def _risen_from(losses: list[float]) -> float | None:
    """The usual one of the earlier half, if the last is over twice their highest, which noise seldom makes it."""
    earlier = losses[: len(losses) // 2]
    highest = max(earlier, default=math.inf)
    return median(earlier) if earlier and losses[-1] - highest > max(map(abs, earlier)) else None
