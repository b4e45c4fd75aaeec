"""Reaching the verdict for the job's own log and its metrics, when a rank ends badly and while something is wrong."""

import time
from collections.abc import Callable
from dataclasses import replace

from ..core.ending import KILLED, BriefVerdict
from ..core.snapshot import ENDED_STATES, Snapshot
from ..core.words import clean, duration, rank_list, run_title
from ..runtime.stderr import say
from .other_ranks import KnownRanks, OtherRanks
from .rank_evidence import RankEvidence
from .verdict import GOOD_KINDS, Verdict, is_victim, verdict_lines, verdict_of

SILENT_SECONDS = 10.0  # after its own stall, by when every rank that can has given word
CAUSE_SECONDS, HURRIED_SECONDS = 3.0, 0.5  # for which a rank that ends waits to hear of the cause
RETRY_SECONDS = 0.2
RECHECK_SECONDS = 20.0  # at least, between two looks at whether a verdict still stands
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
        self.standing: BriefVerdict | None = None  # of a job that still runs
        self._snapshot = snapshot
        self._others = OtherRanks(served_at)
        self._trouble: str | None = None
        self._has_posted = False
        self._troubled_at = self._asks_at = 0.0
        self._has_said_hang = False

    def find_store(self) -> None:
        self._others.board.find()

    def review(self, is_stalled: bool, is_quiet: bool, is_diverged: bool) -> None:
        self.find_store()
        trouble = "stalled" if is_stalled else "diverged" if is_diverged else "quiet" if is_quiet else None
        if trouble != self._trouble:
            if self._has_said_hang:
                own, stuck = self._snapshot(), duration(time.monotonic() - self._troubled_at)
                say(clean(f"{run_title(own.run, own.info)} goes on, {stuck} after it was found stuck."))
            self._trouble, self._troubled_at, self._asks_at = trouble, time.monotonic(), 0.0
            self.standing, self._has_said_hang = None, False
            self._leave_word()
        if (is_stalled or is_diverged) and time.monotonic() >= self._asks_at:
            self._judge(is_stalled)

    def _leave_word(self) -> None:
        """A rank that makes no steps but works says so too, or other hosts could not tell it from one that is dead."""
        own, board, had_posted = self._snapshot(), self._others.board, self._has_posted
        is_unseen = self._trouble is not None and len(self._others.on_this_host(own)) < own.world_size
        self._has_posted = own.world_size > 1 and (is_unseen or self._trouble == "stalled")
        if self._has_posted:
            board.post(own)
        elif had_posted:
            board.withdraw(own.rank)

    def _judge(self, is_stalled: bool) -> None:
        """The first of a host's ranks with this trouble speaks for it, and asks again since a culprit can recover."""
        waited = time.monotonic() - self._troubled_at
        self._asks_at = time.monotonic() + max(waited / 8, RECHECK_SECONDS if self.standing else 0.0)
        own = self._snapshot()

        def comes_first(other: RankEvidence) -> bool:
            has_trouble = other.stall if is_stalled else other.divergence
            return other.rank < own.rank and other.state not in ENDED_STATES and has_trouble is not None

        on_host = self._others.on_this_host(own)
        if any(comes_first(RankEvidence.of(each)) for each in on_host):
            self.standing = None
            return
        known = self._others.known(RankEvidence.of(own), on_host)
        if not on_host and any(comes_first(each) and each.host == own.host for each in known.by_number.values()):
            self.standing = None
            return
        if not known.is_whole and waited < SILENT_SECONDS:
            return
        # Before the first step, a rank that prepares the data may have no agent yet.
        has_lost_store = self._others.board.is_found and 0 not in known.by_number  # which is on rank 0's host
        may_be_dead = is_stalled and own.last_step_timestamp is not None and (known.has_store or has_lost_store)
        ranks = known.ranks(with_silent=may_be_dead)
        verdict = verdict_of(ranks)
        if verdict.kind in (*GOOD_KINDS, "diverged"):  # each rank has logged its own divergence
            self.standing = verdict.brief
        elif is_stalled and (len(ranks) == own.world_size or verdict.ranks is not None):
            self.standing = verdict.brief
            if not self._has_said_hang:
                self._has_said_hang = True
                _say(own, verdict, known)

    @property
    def store_address(self) -> tuple[str, int] | None:
        return self._others.board.address

    @property
    def has_left_group(self) -> bool:
        return self._others.board.has_left

    def close(self) -> None:
        self._others.board.close()

    def post(self, last: Snapshot) -> Snapshot:
        """Returns it with its place among the job's failures, and as one that awaits its verdict."""
        last = replace(last, is_victim=is_victim(RankEvidence.of(last)), awaits_verdict=_is_bad(last))
        if last.world_size == 1 or not _is_bad(last):
            return last
        self.find_store()
        order = self._others.board.post(last)
        return last if order is None else replace(last, ending={**(last.ending or {}), "order": order})

    def judge_ending(self, last: Snapshot, message: str | None, is_hurried: bool, says: bool) -> BriefVerdict | None:
        """None if it has nothing to say. Each rank that failed has, since a reader may have only its log."""
        own = replace(RankEvidence.of(last), message=message)
        if not _is_bad(last) or (last.failure is None and last.rank):
            return None
        if last.world_size > MAX_SPEAKERS and any(
            each.failure not in (None, KILLED) and (each.failure_timestamp or 0) < own.heard_at
            for each in self._others.on_this_host(last)
        ):
            return None
        deadline = time.monotonic() + (HURRIED_SECONDS if is_hurried else CAUSE_SECONDS)
        while True:
            known = self._others.known(own, self._others.on_this_host(last))
            ranks = known.ranks(with_silent=False)
            if _is_settled(own, ranks) or time.monotonic() >= deadline:
                break
            time.sleep(RETRY_SECONDS)
        verdict = verdict_of(known.ranks(with_silent=is_victim(own)))
        if says:
            _say(last, verdict, known)
        return verdict.brief


def judged_alone(last: Snapshot) -> Snapshot:
    """The end of a block, after which the job goes on, so it waits for no other rank's word and blames none."""
    own = RankEvidence.of(last)
    verdict = verdict_of([own])
    verdict = verdict if last.world_size == 1 else replace(verdict, ranks=None)
    return replace(last, is_victim=is_victim(own), verdict=verdict.brief)


def _is_bad(last: Snapshot) -> bool:
    return bool(last.failure or last.divergence or "signal" in (last.ending or {}))


def _is_settled(own: RankEvidence, ranks: list[RankEvidence]) -> bool:
    """Whether no word that may still come would change the verdict."""
    if is_victim(own):
        return verdict_of(ranks).ranks is not None
    return own.failure is not None or own.divergence is None or len(ranks) == own.world_size
