"""What the serving rank knows of the other ranks of its host."""

import json
import time
from dataclasses import dataclass, replace
from functools import cached_property

import psutil

from ...core.ending import KILLED, BriefVerdict, Ending
from ...core.snapshot import ENDED_STATES, WITHDRAWN, Snapshot, counters_only, without_live_fields

STALE_SECONDS = 5.0
# A death is noticed late. It is dated this much earlier, to come before the errors that it caused in other ranks.
NOTICE_SECONDS = 3.0
REJOIN_SECONDS = 5.0  # to report to a new serving rank, for one whose process that cannot see


def hang_of(snapshot: Snapshot) -> BriefVerdict | None:
    """The one verdict that holds whatever then becomes of the rank, since its end only follows from it."""
    return snapshot.verdict if snapshot.verdict and snapshot.verdict["kind"] == "hang" else None


def departed(snapshot: Snapshot, seconds_ago: float = 0.0) -> Snapshot:
    """Its totals and its fate, without its gauges. A rank that left without saying that it finished has failed."""
    if snapshot.state not in ENDED_STATES:
        ending = Ending(stall=snapshot.evidence["stall"]) if "stall" in snapshot.evidence else None
        when = time.time() - seconds_ago
        snapshot = replace(snapshot, verdict=hang_of(snapshot))
        snapshot = replace(snapshot, state="failed", failure=KILLED, failure_timestamp=when, ending=ending)
    return counters_only(snapshot)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


@dataclass
class _Report:
    """The latest message of one rank."""

    encoded: bytes
    received_at: float
    pid: int  # 0 if the rank is in another container

    @cached_property
    def snapshots(self) -> list[Snapshot]:
        """Its current run, then its others. Most reports are replaced before anything asks for them."""
        fields = json.loads(self.encoded)
        others = fields.pop("other_runs", ())
        return [Snapshot(**each) for each in (fields, *others)]

    @property
    def snapshot(self) -> Snapshot:
        return self.snapshots[0]


@dataclass(frozen=True)
class _Missing:
    """A rank that was running when the serving rank was killed, and has not reported to this one yet."""

    last_seen: Snapshot
    pid: int
    if_killed: Snapshot
    since: float

    def is_dead(self) -> bool:
        return not _is_running(self.pid) if self.pid else time.monotonic() - self.since > REJOIN_SECONDS


class PeerSnapshots:
    """The latest snapshot of each other rank of the host, running or gone."""

    def __init__(self) -> None:
        self.gone: dict[int, Snapshot] = {}
        self._reports: dict[object, _Report] = {}
        self._missing: dict[int, _Missing] = {}
        self._knows_of_failure = False  # so a rank that dies now has outlived it

    def inherit(self, known: list[Snapshot], running: list[tuple[int, Snapshot]]) -> None:
        """From a serving rank that has gone: itself and those that went before it, and the others with their pids."""
        known = [snapshot for snapshot in known if snapshot.state != WITHDRAWN]
        self._knows_of_failure = any(snapshot.failure for snapshot in known)
        self.gone = {snapshot.rank: self._departed(snapshot) for snapshot in known}
        # Ranks that end in good order do so together, and their last word may have gone to it unread.
        if any(snapshot.state not in ENDED_STATES for snapshot in known):
            now = time.monotonic()
            running = [(pid, each) for pid, each in running if each.state != WITHDRAWN]
            self._missing = {each.rank: _Missing(each, pid, self._departed(each), now) for pid, each in running}

    def _departed(self, snapshot: Snapshot) -> Snapshot:
        return departed(snapshot, 0.0 if self._knows_of_failure else NOTICE_SECONDS)

    def report(self, peer: object, pid: int, encoded: bytes) -> bool:
        """Returns whether it is the peer's first."""
        is_first = peer not in self._reports
        self._reports[peer] = report = _Report(encoded, time.monotonic(), pid)
        if is_first:
            self._missing.pop(report.snapshot.rank, None)
        return is_first

    def leave(self, peer: object) -> None:
        if (report := self._reports.pop(peer, None)) and report.snapshot.state != WITHDRAWN:
            self.gone[report.snapshot.rank] = self._departed(report.snapshot)

    def running(self) -> list[tuple[int, Snapshot]]:
        """For a successor to inherit."""
        heard = [(report.pid, without_live_fields(report.snapshot)) for report in self._reports.values()]
        return heard + [(missing.pid, missing.last_seen) for missing in self._missing.values()]

    def other_runs(self) -> list[Snapshot]:
        return [each for report in self._reports.values() for each in report.snapshots[1:]]

    def with_own(self, own: Snapshot) -> list[Snapshot]:
        self._missing.pop(own.rank, None)
        for rank, missing in list(self._missing.items()):
            if missing.is_dead():
                self.gone[rank] = self._missing.pop(rank).if_killed
        live = {rank: missing.last_seen for rank, missing in self._missing.items()}
        for report in self._reports.values():
            snapshot = report.snapshot
            if snapshot.state in ENDED_STATES:
                snapshot = departed(snapshot)
            elif time.monotonic() - report.received_at > STALE_SECONDS:  # it is stopped, or holds its GIL
                snapshot = without_live_fields(snapshot)
            live[snapshot.rank] = snapshot
        live[own.rank] = own
        self.gone = {rank: snapshot for rank, snapshot in self.gone.items() if rank not in live}
        snapshots = [snapshot for _, snapshot in sorted({**self.gone, **live}.items()) if snapshot.state != WITHDRAWN]
        self._knows_of_failure = any(snapshot.failure for snapshot in snapshots)
        return snapshots
