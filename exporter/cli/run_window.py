"""What a running job has done lately, from the snapshots of successive looks at it."""

import math
import time
from collections import deque
from dataclasses import dataclass
from typing import Any

from ..core.attainable import combined
from ..core.snapshot import Snapshot
from ..history import shares
from ..history.rank_history import Tally, added, since

WINDOW_SECONDS = 60.0
TREND_POINTS = 40


@dataclass(frozen=True)
class _Work:
    """The tallies of all of some steps, and of those of them that came after the warm-up."""

    total: Tally
    steady: Tally

    @classmethod
    def of(cls, snapshot: Snapshot) -> "_Work":
        total = dict(snapshot.tallies["all"])
        return cls(total, since(total, dict(snapshot.tallies.get("warm_up", total))))

    def since(self, earlier: "_Work | None") -> "_Work":
        """A rank that has restarted counts from zero."""
        if earlier is None or earlier.total["steps"] > self.total["steps"]:
            return self
        return _Work(since(self.total, earlier.total), since(self.steady, earlier.steady))


_Look = dict[int, _Work]  # by rank


def _growth(now: _Look, before: _Look) -> _Work:
    grown = [work.since(before.get(rank)) for rank, work in now.items()]
    return _Work(added(*(work.total for work in grown)), added(*(work.steady for work in grown)))


def _recent(now: _Look, oldest: _Look) -> _Work:
    """All of the work so far, if none has been done since."""
    grown = _growth(now, oldest)
    return grown if grown.total.get("steps") else _growth(now, {})


def _sum(amounts: list[float | None]) -> float | None:
    known = [amount for amount in amounts if amount is not None]
    return sum(known) if known else None


def _rank_row(rank: Snapshot, recent: _Work) -> dict[str, Any]:
    is_pipelined = "bubble" in rank.wait_shares  # whose stages wait unequally by design
    return {
        "rank": rank.rank,
        "state": rank.state,
        "mfu": rank.mfu,
        "unavailable": rank.unavailable,
        "steps": rank.steps,
        "step_seconds": shares.ratio(recent.total, "seconds", "steps") or rank.step_seconds,
        "sync_wait_share": shares.ratio(recent.steady, "communication" if is_pipelined else "waited", "seconds"),
        "tokens_per_second": rank.tokens_per_second,
        "loss": rank.loss if rank.loss is not None and math.isfinite(rank.loss) else None,
    }


class RunWindow:
    """The last minute of looks at one run."""

    def __init__(self) -> None:
        self._looks: deque[tuple[float, _Look]] = deque()
        self._trend: deque[float] = deque(maxlen=TREND_POINTS)

    def summarise(self, ranks: list[Snapshot]) -> dict[str, Any]:
        look = {rank.rank: _Work.of(rank) for rank in ranks if rank.tallies}
        while self._looks and self._looks[0][0] < time.monotonic() - WINDOW_SECONDS:
            self._looks.popleft()
        oldest = self._looks[0][1] if self._looks else {}
        if self._looks and (latest_mfu := shares.mfu_of(_growth(look, self._looks[-1][1]).total)) is not None:
            self._trend.append(latest_mfu)
        self._looks.append((time.monotonic(), look))

        rated = [rank for rank in ranks if rank.mfu is not None]
        peak = sum(rank.peak_flops_per_second or 0 for rank in rated)
        recent = _recent(look, oldest)
        own_looks = {rank.rank: {rank.rank: look[rank.rank]} if rank.rank in look else {} for rank in ranks}
        labels = ("model", "device", "convention", "flops_source", "peak_source")
        mfu = sum(rank.achieved_flops_per_second or 0 for rank in rated) / peak if peak else None
        attainable = combined(((rank.achieved_flops_per_second, rank.attainable) for rank in rated), mfu)
        return {
            **{label: ranks[0].info.get(label, "") for label in labels},
            "mfu": mfu,
            "attainable_mfu": attainable and attainable["mfu"],
            "attainable": attainable,
            "peak_flops_per_second": peak or None,
            "achieved_flops_per_second": _sum([rank.achieved_flops_per_second for rank in ranks]),
            "tokens_per_second": _sum([rank.tokens_per_second for rank in ranks]),
            "trend": list(self._trend),
            "breakdown": shares.breakdown(recent.total, recent.steady),
            "ranks": [_rank_row(rank, _recent(own_looks[rank.rank], oldest)) for rank in ranks],
        }
