"""Telling memory that grows steadily from a warm-up, a jump, a sawtooth and noise."""

from collections import deque
from collections.abc import Iterator
from itertools import pairwise
from statistics import median
from typing import NamedTuple

LEVELS, COARSENING, KEPT = 8, 4, 96  # with ten points a second, the coarsest level holds two days
# The points of a window, the parts that it is cut into, and the share of the usual rate that each part must reach.
SHORT_WINDOWS = ((5, 5, 0.9), (12, 6, 0.8))  # only of the finest level, since a coarse point is old
WINDOWS = ((24, 8, 0.5), (48, 8, 0.5), (KEPT, 8, 0.5))
LEVELLING = 0.7  # of its first rate, below which growth is coming to an end
LEAST_BYTES = 32 * 2**20


class Point(NamedTuple):
    """The memory in use as a step ended."""

    used_bytes: int
    step: int
    seconds: float
    batch_size: int = 0
    highest_before: int = 0  # of its level


class Rise(NamedTuple):
    """Steady growth that lasts until now."""

    bytes_per_step: float
    first_step: int
    steps: int
    seconds: float

    @property
    def grown_bytes(self) -> float:
        return self.bytes_per_step * self.steps


def _rise_in(points: list[Point], parts: int, evenness: float) -> Rise | None:
    """A leak lifts the floor, so each part stands for its lowest point."""
    size = len(points) // parts
    floors = [min(points[start : start + size]) for start in range(0, len(points), size)]
    first, last = floors[0], floors[-1]
    if last.used_bytes <= floors[parts // 2].highest_before:  # the job has been there before, and came back
        return None
    if all(before.batch_size < after.batch_size for before, after in pairwise(floors)):  # sorted by length
        return None
    rates = [(after.used_bytes - before.used_bytes) / (after.step - before.step) for before, after in pairwise(floors)]
    if median(rates[-3:]) < LEVELLING * median(rates[:3]):
        return None
    rise = Rise(median(rates), first.step, last.step - first.step, last.seconds - first.seconds)
    return rise if rise.grown_bytes >= LEAST_BYTES and min(rates) >= evenness * rise.bytes_per_step else None


class Series:
    """One kind of memory over the whole run. Each level keeps the lowest of every few points of the one before."""

    def __init__(self) -> None:
        self._step = -1
        self._levels = [deque[Point](maxlen=KEPT) for _ in range(LEVELS)]
        self._count = 0

    def add(self, point: Point) -> None:
        if point.step <= self._step:
            return
        self._step = point.step
        self._count += 1
        for index, level in enumerate(self._levels):
            highest = max(level[-1].highest_before, level[-1].used_bytes) if level else 0
            level.append(point._replace(highest_before=highest))
            if self._count % COARSENING ** (index + 1):
                break
            point = min(level[-back] for back in range(1, COARSENING + 1))

    def _rises(self) -> Iterator[Rise | None]:
        for index, level in enumerate(map(list, self._levels)):
            for count, parts, evenness in WINDOWS if index else SHORT_WINDOWS + WINDOWS:
                if len(level) >= count:
                    yield _rise_in(level[-count:], parts, evenness)

    def rise(self) -> Rise | None:
        """The largest."""
        return max(filter(None, self._rises()), key=lambda rise: rise.grown_bytes, default=None)
