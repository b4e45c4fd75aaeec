"""How long a thread has stood still, and the stall that this comes to. It needs no torch, so the standby has it too."""

from collections.abc import Callable
from time import perf_counter

from ..core.stall import Stall
from ..runtime.frames import handled_in
from .signs_of_life import Look, SignsOfLife
from .stacks import StackSample, error_and_line

LOOKS = 6  # in the grace. No one review counts for longer than such a part of it, and none looks before that is over


def _own_line(sample: StackSample) -> str | None:
    return sample.own or sample.library


class Stillness:
    """Two clocks that stop while the process is suspended: since the last progress, and since the last sign of life."""

    def __init__(
        self, grace_seconds: float, names_lines: bool, location_of: Callable[[StackSample], str | None] = _own_line
    ) -> None:
        self._location_of = location_of
        self._grace_seconds, self._names_lines = grace_seconds, names_lines
        self._reviewed_at = perf_counter()
        self._quiet_seconds = self._still_seconds = 0.0
        self._signs: SignsOfLife | None = None

    @property
    def seconds(self) -> float:
        """Without a sign of life. It is 0 until the thread has been quiet for long enough to be looked at."""
        return 0.0 if self._signs is None else self._still_seconds

    def restart(self) -> None:
        """There has been progress."""
        self._reviewed_at = perf_counter()
        self._quiet_seconds = self._still_seconds = 0.0
        self._signs = None

    def review(self, usual_seconds: float, look: Callable[[], Look | None]) -> Stall | None:
        """For every few seconds without progress. `look` gives None for a thread that has nothing to do."""
        now, part_seconds = perf_counter(), self._grace_seconds / LOOKS
        passed_seconds, self._reviewed_at = min(now - self._reviewed_at, part_seconds), now
        self._quiet_seconds += passed_seconds
        self._still_seconds += passed_seconds
        if self._quiet_seconds < usual_seconds + part_seconds:
            return None
        if (seen := look()) is not None and self._signs is None:
            self._signs = SignsOfLife(self._grace_seconds, self._quiet_seconds)
        if seen is None or self._signs is None or self._signs.show_life(self._quiet_seconds, seen):
            self._still_seconds = 0.0
            return None
        return self._stall(seen) if self._still_seconds >= self._grace_seconds + usual_seconds else None

    def _stall(self, look: Look) -> Stall:
        sample = look.sample
        # Under a trainer, the user's own line is only the call that began all of training.
        location = (sample.library or sample.own) if look.loader else self._location_of(sample)
        stall = Stall(
            seconds=self._still_seconds,
            location=location if self._names_lines else None,
            activity=sample.activity,
            collectives=look.collectives,
        )
        if look.is_in_model or location != sample.own:
            stall["is_routine"] = True
        if (error := handled_in(look.thread)) is not None:
            stall["handling"] = error_and_line(error, self._names_lines)
        if look.loader is not None:
            stall["loader"] = look.loader
        return stall
