"""What one rank did in one launch, folded from its rows into bounded memory."""

import copy
import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ..core import snapshot_rows
from ..core.run_record import (
    COUNTERS,
    MAX_FINDINGS_SECONDS,
    Alive,
    End,
    Findings,
    Interval,
    Profiled,
    Row,
    Samples,
    Setup,
    Totals,
    WarmUp,
)
from ..core.snapshot import Snapshot

MAX_EPISODES, MAX_SETUPS = 32, 8
RATED_SHARE = 0.9
LARGEST_LOSS = 1e40  # so that sums of them stay finite
Tally = dict[str, float]  # by the names of `Totals`, without those that are unknown


def tally_of(row: Totals) -> Tally:
    return {name: amount for name in COUNTERS if (amount := getattr(row, name)) is not None}


def added(*tallies: Tally) -> Tally:
    names = dict.fromkeys(name for tally in tallies for name in tally)
    return {name: sum(tally.get(name, 0) for tally in tallies) for name in names}


def since(tally: Tally, earlier: Tally) -> Tally:
    return {name: max(0, amount - earlier.get(name, 0)) for name, amount in tally.items()}


@dataclass
class Episode:
    """A slowdown or a stall, with the last that the rank said of it."""

    began: float
    ended: float | None  # None if it lasted to the end of the file
    row: Findings


class RankHistory:
    """Rows are added in the order of the file, apart from intervals."""

    def __init__(self, setup: Setup) -> None:
        self.setups, self.began, self.heard_at = [setup], setup.timestamp, setup.timestamp
        self.rank, self.world_size = setup.rank, setup.world_size
        self.warm_up: WarmUp | None = None
        self.last = Interval(timestamp=self.began)
        self.findings = Findings(timestamp=self.began)
        self.samples = Samples(timestamp=self.began)
        self.ledger_began = setup.ledger_began or setup.process_started  # None for a run that was named
        self.idle_at = 0.0  # when it last was, as a notebook is, or a run while a named one trains
        self.lost_seconds: dict[str, float] = {}  # by cause, as the rank judged them along the way
        self.slowdowns: list[Episode] = []
        self.stalls: list[Episode] = []
        self.profiled: Profiled | None = None
        self.end: End | None = None
        self.diverged_at: float | None = None  # when it first told of the divergence in its latest findings
        self.losses: NDArray[np.float64] = np.empty((0, 2))  # rows of the steps so far and the loss, or else NaN
        self.clock_lead = 0.0  # seconds by which its host's clock was ahead. They have been taken off its times
        self._points: list[NDArray[np.float64]] = []

    @classmethod
    def of_snapshot(cls, snapshot: Snapshot) -> "RankHistory":
        """With no record, only the totals and the latest findings are known."""
        last = snapshot_rows.interval_of(snapshot)
        history = cls(snapshot_rows.setup_of(snapshot, began := snapshot_rows.began_at(snapshot)))
        history.ledger_began = None if snapshot.run_number else snapshot.evidence.get("ledger_began")
        history.add_intervals([last])
        history.add(snapshot_rows.findings_row_of(snapshot, last.timestamp))
        history.samples = snapshot_rows.samples_row_of(snapshot, last.timestamp) or history.samples
        history.warm_up = snapshot_rows.warm_up_of(snapshot, began)
        if (end := snapshot_rows.end_of(snapshot, time.time())) is not None:
            history.add(end)
        history.idle_at = snapshot.evidence.get("idle_at", 0.0)
        if "profile" in snapshot.evidence:
            history.add(Profiled(timestamp=last.timestamp, profile=snapshot.evidence["profile"]))
        return history

    @property
    def setup(self) -> Setup:
        return self.setups[-1]

    def add(self, row: Row) -> None:
        self.heard_at = max(self.heard_at, row.timestamp)
        match row:
            case Setup():
                self.setups = [*self.setups[1 - MAX_SETUPS :], row]
            case WarmUp():
                self.warm_up = row
            case Findings():
                self._add_findings(row)
            case Alive():
                self.idle_at = max(self.idle_at, row.timestamp if row.state == "idle" else 0)
            case Samples():
                self.samples = row
            case Profiled():
                self.profiled = row
            case End():
                self.end = row

    def add_intervals(self, rows: list[Interval]) -> None:
        if rows:
            self.last = max(self.last, *rows, key=lambda row: row.steps)
            self.heard_at = max(self.heard_at, self.last.timestamp)
            self._points.append(_as_points(rows))
            losses = np.array([(row.steps, float(row.loss)) for row in rows if row.loss is not None]).reshape(-1, 2)
            losses = np.where(np.isfinite(losses), losses.clip(-LARGEST_LOSS, LARGEST_LOSS), np.nan)
            self.losses = np.concatenate([self.losses, losses[np.unique(losses[:, 0], return_index=True)[1]]])

    def set_back(self, seconds: float) -> "RankHistory":
        """A copy whose times are those of a clock that is behind its own by so much."""
        moved = copy.copy(self)
        moved.clock_lead += seconds
        moved.began -= seconds
        moved.heard_at -= seconds
        for name in ("ledger_began", "idle_at", "diverged_at"):
            if moment := getattr(self, name):
                setattr(moved, name, moment - seconds)
        for name in ("warm_up", "last", "findings", "end"):
            if (row := getattr(self, name)) is not None:
                setattr(moved, name, replace(row, timestamp=row.timestamp - seconds))
        moved.slowdowns, moved.stalls = (
            [Episode(each.began - seconds, each.ended and each.ended - seconds, each.row) for each in episodes]
            for episodes in (self.slowdowns, self.stalls)
        )
        moved._points = [np.column_stack([each[:, 0] - seconds, each[:, 1:]]) for each in self._points]
        return moved

    def _add_findings(self, row: Findings) -> None:
        seconds = min(max(0.0, row.timestamp - self.findings.timestamp), 2 * MAX_FINDINGS_SECONDS)
        self.lost_seconds = added(self.lost_seconds, {cause: share * seconds for cause, share in row.shares.items()})
        _follow(self.slowdowns, row, row.slowdown and row.slowdown["seconds"])
        _follow(self.stalls, row, row.stall and row.stall["seconds"])
        self.diverged_at = (self.diverged_at or row.timestamp) if row.divergence else None
        self.findings = row

    @cached_property
    def total(self) -> Tally:
        return tally_of(self.last)

    @cached_property
    def steady(self) -> Tally:
        """All but the warm-up."""
        return since(self.total, self.total if self.warm_up is None else tally_of(self.warm_up))

    @property
    def is_rated(self) -> bool:
        """Whether it had an MFU at any time."""
        return bool(self.last.promised_flops)

    @property
    def is_partly_rated(self) -> bool:
        """Whether it had an MFU for only some of its time. A profile's time is left out of that by design."""
        whole = self.last.seconds * min((each.peak_flops_per_second or 0) for each in self.setups)
        is_short = self.profiled is None and (self.last.promised_flops or 0) < RATED_SHARE * whole
        return self.is_rated and (is_short or any(each.unavailable for each in self.setups))

    def points(self) -> NDArray[np.float64]:
        """From the start on, a row for each known moment: its time, then the `COUNTERS`, with 0 for unknown."""
        first = [Totals(timestamp=self.began), *([self.warm_up] if self.warm_up and self.warm_up.steps else [])]
        points = np.concatenate([_as_points(first), *self._points])
        points = points[np.unique(points[:, 1], return_index=True)[1]]  # in the order of steps, once each
        points[:, 0] = np.maximum.accumulate(points[:, 0])  # a clock can be set back
        return points


def _as_points(rows: Sequence[Totals]) -> NDArray[np.float64]:
    return np.nan_to_num(np.array(list(map(attrgetter("timestamp", *COUNTERS), rows)), dtype=np.float64))


def _follow(episodes: list[Episode], row: Findings, lasted: object) -> None:
    is_open = bool(episodes) and episodes[-1].ended is None
    if not isinstance(lasted, int | float):
        if is_open:
            episodes[-1].ended = row.timestamp
    elif is_open:
        episodes[-1].row = row
    else:
        if len(episodes) >= MAX_EPISODES:
            episodes.remove(min(episodes, key=lambda each: (each.ended or 0) - each.began))
        episodes.append(Episode(row.timestamp - lasted, None, row))
