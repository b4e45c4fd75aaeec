"""Telling when steps have become slower than they were, and when they have recovered."""

import math
from collections.abc import Sequence
from operator import attrgetter

from .blocks import Block, total, typical

BLOCK_SECONDS = 3.0
HEALTHY_BLOCKS = 200  # ten minutes, where steps are short
RECENT_BLOCKS = 20
STEADY_BLOCKS = 9  # about half a minute
LEAST_HEALTHY_SECONDS, LEAST_SLOW_SECONDS = 20.0, 15.0
SLOW_RATIO, RECOVERED_RATIO = 1.17, 1.08  # the first leaves room for noise in a slowdown by a fifth
LEAST_ERRORS = 2.5  # standard errors, for a run whose pace always varies
NEW_NORMAL_SECONDS = 7200.0
_seconds, _steps, _flops = map(attrgetter, ("seconds", "steps", "flops"))


def _pace(blocks: Sequence[Block]) -> tuple[float, float]:
    """Seconds a step, and seconds a FLOP, or 0 where those are unknown."""
    seconds = sum(map(_seconds, blocks))
    return seconds / sum(map(_steps, blocks)), seconds / sum(map(_flops, blocks)) if all(map(_flops, blocks)) else 0


def _ratio(before: tuple[float, float], after: Sequence[Block]) -> float:
    return min((now / then for then, now in zip(before, _pace(after), strict=True) if then and now), default=1)


def slowness(before: Sequence[Block], after: Sequence[Block]) -> float:
    """Larger batches make steps slower, and smaller ones make FLOPs slower. A slowdown makes both so."""
    return _ratio(_pace(before), after)


def _is_slowdown(before: Sequence[Block], after: Sequence[Block]) -> bool:
    seconds = sum(map(_seconds, after))
    least_blocks = 2 if len(after) == 2 and seconds >= 2 * LEAST_SLOW_SECONDS else 3
    if seconds < LEAST_SLOW_SECONDS or len(before) < 2 or sum(map(_seconds, before)) < LEAST_HEALTHY_SECONDS:
        return False
    usual = _pace(typical(before))
    slow_blocks = sum(_ratio(usual, [block]) > RECOVERED_RATIO for block in after)
    # Where the time goes in hitches, an earlier one may be the first of a habit, so it is not left out.
    usual = _pace(before := typical(before) if 2 * slow_blocks > len(after) else before)
    if slow_blocks < least_blocks or (ratio := _ratio(usual, typical(after))) < SLOW_RATIO:
        return False
    variance = sum((_ratio(usual, [block]) - 1) ** 2 for block in before) / len(before)
    return ratio - 1 > LEAST_ERRORS * math.sqrt(variance / len(after))


class PaceHistory:
    """The blocks of the run while it was healthy, and the latest of those since it became slow."""

    def __init__(self) -> None:
        self.healthy: list[Block] = []
        self.slow: list[Block] = []
        self.open = Block()
        self.is_steady = False  # it has been healthy for a while, and the latest block was too
        self.slow_seconds = 0.0
        self._noticed_after = 0.0  # this many of those

    def add(self, part: Block) -> bool:
        """Returns whether it completed a block."""
        self.open.add(part)
        if self.open.seconds < BLOCK_SECONDS:
            return False
        block, self.open = self.open, Block()
        if self.slow:
            self.slow = [*self.slow[1 - RECENT_BLOCKS :], block]
            self.slow_seconds += block.seconds
            self._look_for_recovery()
        else:
            self.healthy = [*self.healthy[1 - HEALTHY_BLOCKS :], block]
            self._look_for_onset()
        return True

    def _look_for_onset(self) -> None:
        blocks = self.healthy
        if len(blocks) < 4:
            return
        # The search is spared where the latest block is as quick as most.
        usual = _pace(sorted(blocks[:-1], key=attrgetter("step_seconds"))[: len(blocks) // 2])
        latest = _ratio(usual, blocks[-1:])
        self.is_steady = latest < SLOW_RATIO and len(blocks) >= STEADY_BLOCKS
        if latest < RECOVERED_RATIO:
            return
        for count in range(2, min(RECENT_BLOCKS, len(blocks) - 2) + 1):
            if _is_slowdown(blocks[:-count], blocks[-count:]):
                self._begin(len(blocks) - count)
                return

    def _begin(self, split: int) -> None:
        """The search found a stretch that is slow on the whole, whose edge may be off either way."""
        blocks = self.healthy
        usual = _pace(typical(blocks[:split]))
        while _ratio(usual, [blocks[split]]) < RECOVERED_RATIO:
            split += 1
        while split > max(2, len(blocks) - RECENT_BLOCKS) and _ratio(usual, [blocks[split - 1]]) > RECOVERED_RATIO:
            split -= 1
        self.healthy, self.slow = blocks[:split], blocks[split:]
        self.slow_seconds = self._noticed_after = sum(map(_seconds, self.slow))
        self.is_steady = False

    def _look_for_recovery(self) -> None:
        slow = self.slow
        counts = (n for n in range(2, len(slow)) if sum(map(_seconds, slow[-n:])) >= LEAST_SLOW_SECONDS)
        if slowness(typical(self.healthy), latest := slow[-next(counts, len(slow)) :]) < RECOVERED_RATIO:
            self.healthy, self.slow = self.healthy + latest, []
        elif self.slow_seconds > NEW_NORMAL_SECONDS:
            self.healthy, self.slow = slow, []

    @property
    def is_newly_slow(self) -> bool:
        return self.slow_seconds - self._noticed_after < LEAST_SLOW_SECONDS

    @property
    def longest_step(self) -> float:
        return max(block.longest_step for block in (*self.healthy, *self.slow, self.open))

    def lately_healthy(self) -> Block:
        """Without the longest block, so that ranks agree on a minute in which one of them paused the others."""
        blocks = self.healthy[-RECENT_BLOCKS:] + ([] if self.slow else [self.open])
        return total(sorted(blocks, key=attrgetter("wall_seconds"))[: -1 if len(blocks) > 2 else None])
