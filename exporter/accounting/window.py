"""Sums over the last minute's steps, in bounded memory."""

from collections import deque
from dataclasses import dataclass

from .step_work import StepWork

WINDOW_SECONDS = 60.0
MIN_GRACE_SECONDS = 1.0


@dataclass(slots=True)
class WindowBucket:
    """The sums of the steps that ended within one second, or of several such buckets."""

    end: float = 0.0
    longest: float = 0.0
    steps: int = 0
    seconds: float = 0.0
    compute_seconds: float = 0.0
    flops: float = 0.0
    padding_flops: float = 0.0
    recomputed_flops: float = 0.0
    tokens: float = 0.0
    samples: float = 0.0


_ADDED = ("steps", "seconds", "compute_seconds", "flops", "padding_flops", "recomputed_flops", "tokens", "samples")


class Window:
    """The steps of the last minute, from which the gauges are worked out."""

    def __init__(self) -> None:
        self._seconds: deque[WindowBucket] = deque()

    def clear(self) -> None:
        self._seconds.clear()

    def add(self, end: float, durations: list[float], compute_seconds: float, work: StepWork) -> None:
        if not self._seconds or end // 1 != self._seconds[-1].end // 1:
            self._seconds.append(WindowBucket(end))
            while self._seconds[0].end <= end - WINDOW_SECONDS:
                self._seconds.popleft()
        sums = self._seconds[-1]
        sums.end = end
        sums.longest = max(sums.longest, *durations)
        sums.steps += len(durations)
        sums.seconds += sum(durations)
        sums.compute_seconds += compute_seconds
        sums.flops += work.flops or 0
        sums.padding_flops += work.padding_flops or 0
        sums.recomputed_flops += work.recomputed_flops or 0
        sums.tokens += work.tokens or 0
        sums.samples += work.samples or 0

    def total(self, idle_seconds: float, steps_in_flight: int) -> tuple[WindowBucket, float] | None:
        """The sums, and by how long the next step is overdue, `idle_seconds` after the host ended the last one."""
        if not self._seconds:
            return None
        grace = max(MIN_GRACE_SECONDS, (2 + steps_in_flight) * max(sums.longest for sums in self._seconds))
        overdue = max(0.0, idle_seconds - grace)
        last = self._seconds[-1]
        kept = [sums for sums in self._seconds if sums.end > last.end + overdue - WINDOW_SECONDS] or [last]
        total = WindowBucket()
        for name in _ADDED:
            setattr(total, name, sum(getattr(sums, name) for sums in kept))
        return (total, overdue) if total.seconds > 0 else None
