"""What the serving rank knows of the other ranks of its host."""

import json
import time
from dataclasses import dataclass, replace
from typing import Any

from exporter.core.snapshot import Snapshot

ENDED = ("finished", "failed")
STALE_SECONDS = 5.0
# A death is noticed late. It is dated this much earlier, to come before the errors that it caused in other ranks.
NOTICE_SECONDS = 3.0
_LIVE_ONLY: dict[str, Any] = {
    **dict.fromkeys(("mfu", "hfu", "achieved_flops_per_second", "tokens_per_second", "samples_per_second", "goodput")),
    **dict.fromkeys(("padding_share", "recomputation_share", "implausible", "loss", "perplexity", "sync_waiting")),
    "gpus": {},
    "gpu_throttling": {},
    "process": {},
}


def departed(snapshot: Snapshot, seconds_ago: float = 0.0) -> Snapshot:
    """Its totals and its fate, without its gauges. A rank that left without saying that it finished has failed."""
    if snapshot.state not in ENDED:
        snapshot = replace(snapshot, state="failed", failure="killed", failure_timestamp=time.time() - seconds_ago)
    return replace(snapshot, **_LIVE_ONLY, unavailable=None, peak_flops_per_second=None, devices=None)


@dataclass
class _Report:
    encoded: bytes  # decoded only if a scrape comes before the next one
    received_at: float


class PeerSnapshots:
    def __init__(self) -> None:
        self.gone: dict[int, Snapshot] = {}
        self._reports: dict[object, _Report] = {}
        self._knows_of_failure = False  # so a rank that dies now has outlived it

    def inherit(self, known: list[Snapshot]) -> None:
        """From a serving rank that has gone: itself, and those that had gone before it."""
        self._knows_of_failure = any(snapshot.failure for snapshot in known)
        self.gone = {}
        for snapshot in known:
            self._note_gone(snapshot)

    def _note_gone(self, snapshot: Snapshot) -> None:
        self.gone[snapshot.rank] = departed(snapshot, 0.0 if self._knows_of_failure else NOTICE_SECONDS)

    def report(self, peer: object, encoded: bytes) -> None:
        self._reports[peer] = _Report(encoded, time.monotonic())

    def leave(self, peer: object) -> None:
        if report := self._reports.pop(peer, None):
            self._note_gone(Snapshot(**json.loads(report.encoded)))

    def with_own(self, own: Snapshot) -> list[Snapshot]:
        live = {}
        for report in self._reports.values():
            snapshot = Snapshot(**json.loads(report.encoded))
            if snapshot.state in ENDED:
                snapshot = departed(snapshot)
            elif time.monotonic() - report.received_at > STALE_SECONDS:  # it is stopped, or holds its GIL
                snapshot = replace(snapshot, **_LIVE_ONLY)
            live[snapshot.rank] = snapshot
        live[own.rank] = own
        self.gone = {rank: snapshot for rank, snapshot in self.gone.items() if rank not in live}
        snapshots = [snapshot for _, snapshot in sorted({**self.gone, **live}.items())]
        self._knows_of_failure = any(snapshot.failure for snapshot in snapshots)
        return snapshots
