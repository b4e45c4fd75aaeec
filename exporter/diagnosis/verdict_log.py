"""Saying the verdict in the job's own log, when a rank ends badly and while the job hangs."""

import time
from collections.abc import Callable
from dataclasses import replace

from ..core.ending import KILLED
from ..core.snapshot import Snapshot
from ..core.words import clean, duration, rank_list, run_title
from ..runtime.stderr import say
from .other_ranks import KnownRanks, OtherRanks
from .rank_evidence import RankEvidence
from .verdict import GOOD_KINDS, Verdict, is_victim, verdict_lines, verdict_of

SILENT_SECONDS = 10.0  # after its own stall, by when every rank that can has given word
CAUSE_SECONDS, HURRIED_SECONDS = 3.0, 0.5  # for which a rank that ends waits to hear of the cause
RETRY_SECONDS = 0.2
MAX_SPEAKERS = 64  # in a larger job, only the first to fail on each host speaks


def _say(own: Snapshot, verdict: Verdict, known: KnownRanks) -> None:
    scope = ""
    if not (known.is_whole or known.has_store):
        heard = rank_list(sorted(known.by_number))
        scope = f"The job's store is out of reach, so this is only what this host knows, which is of {heard}."
    say("\n".join(verdict_lines(run_title(own.run, own.info), verdict, scope)))


class VerdictLog:
    """One rank's part in it. `review` is for the watcher's thread, and the rest for the thread that ends the run."""

    def __init__(self, snapshot: Callable[[], Snapshot], served_at: Callable[[], tuple[str, int] | None]) -> None:
        self._snapshot = snapshot
        self._others = OtherRanks(served_at)
        self._trouble: str | None = None
        self._has_posted = False
        self._stalled_at: float | None = None
        self._asks_at = 0.0
        self._has_said_hang = False

    def find_store(self) -> None:
        self._others.board.find()

    def review(self, is_stalled: bool, is_quiet: bool) -> None:
        self.find_store()
        trouble = "stalled" if is_stalled else "quiet" if is_quiet else None
        if trouble != self._trouble:
            self._trouble = trouble
            self._leave_word()
        if is_stalled:
            self._judge_stall()
        elif self._stalled_at is not None:
            if self._has_said_hang:
                own, stuck = self._snapshot(), duration(time.monotonic() - self._stalled_at)
                say(clean(f"{run_title(own.run, own.info)} goes on, {stuck} after it was found stuck."))
            self._stalled_at, self._has_said_hang = None, False

    def _leave_word(self) -> None:
        """A rank that makes no steps but works says so too, or other hosts could not tell it from one that is dead."""
        own, board, had_posted = self._snapshot(), self._others.board, self._has_posted
        is_unseen = self._trouble == "quiet" and len(self._others.on_this_host(own)) < own.world_size
        self._has_posted = own.world_size > 1 and (is_unseen or self._trouble == "stalled")
        if self._has_posted:
            board.post(own)
        elif had_posted:
            board.withdraw(own.rank)

    def _judge_stall(self) -> None:
        """The first of a host's stalled ranks speaks for it."""
        now = time.monotonic()
        self._stalled_at = self._stalled_at or now
        if self._has_said_hang or now < self._asks_at:
            return
        waited = now - self._stalled_at
        self._asks_at = now + waited / 8
        own = self._snapshot()
        on_host = self._others.on_this_host(own)
        if any(each.rank < own.rank and "stall" in each.evidence for each in on_host):
            return
        known = self._others.known(RankEvidence.of(own), on_host)
        if not on_host and any(
            n < own.rank and each.stall and each.host == own.host for n, each in known.by_number.items()
        ):
            return
        if known.is_whole or waited >= SILENT_SECONDS:
            # Before the first step, a rank that prepares the data may have no agent yet.
            has_lost_store = self._others.board.is_found and 0 not in known.by_number  # which is on rank 0's host
            ranks = known.ranks(with_silent=own.last_step_timestamp is not None and (known.has_store or has_lost_store))
            verdict = verdict_of(ranks)
            is_told = len(ranks) == own.world_size or verdict.ranks is not None
            if verdict.kind not in (*GOOD_KINDS, "diverged") and is_told:
                self._has_said_hang = True
                _say(own, verdict, known)

    @property
    def has_left_group(self) -> bool:
        return self._others.board.has_left

    def close(self) -> None:
        self._others.board.close()

    def post(self, last: Snapshot) -> Snapshot:
        """Returns it with its place among the job's failures."""
        if last.world_size == 1 or not _is_bad(last):
            return last
        self.find_store()
        order = self._others.board.post(last)
        return last if order is None else replace(last, ending={**(last.ending or {}), "order": order})

    def say_ending(self, last: Snapshot, message: str | None, is_hurried: bool) -> bool:
        """Returns whether it had anything to say. Each rank that failed does, since a reader may have only its log."""
        own = replace(RankEvidence.of(last), message=message)
        if not _is_bad(last) or (last.failure is None and last.rank):
            return False
        if last.world_size > MAX_SPEAKERS and any(
            each.failure not in (None, KILLED) and (each.failure_timestamp or 0) < own.heard_at
            for each in self._others.on_this_host(last)
        ):
            return False
        deadline = time.monotonic() + (HURRIED_SECONDS if is_hurried else CAUSE_SECONDS)
        while True:
            known = self._others.known(own, self._others.on_this_host(last))
            ranks = known.ranks(with_silent=False)
            if _is_settled(own, ranks) or time.monotonic() >= deadline:
                break
            time.sleep(RETRY_SECONDS)
        _say(last, verdict_of(known.ranks(with_silent=is_victim(own))), known)
        return True


def _is_bad(last: Snapshot) -> bool:
    return bool(last.failure or last.divergence or "signal" in (last.ending or {}))


def _is_settled(own: RankEvidence, ranks: list[RankEvidence]) -> bool:
    """Whether no word that may still come would change the verdict."""
    if is_victim(own):
        return verdict_of(ranks).ranks is not None
    return own.failure is not None or own.divergence is None or len(ranks) == own.world_size
