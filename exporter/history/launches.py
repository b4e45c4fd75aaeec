"""The launches of a job, and how each follows the one before."""

import time
from dataclasses import dataclass, field

from ..core.run_record import MAX_ROW_SECONDS
from .matching import matched
from .rank_history import RankHistory

SILENT_SECONDS = 4 * MAX_ROW_SECONDS  # after which a rank with no end has been killed


@dataclass
class Launch:
    """The ranks that started together. Their times are all by one clock."""

    ranks: dict[int, RankHistory] = field(default_factory=dict)

    @property
    def first(self) -> RankHistory:
        """The lowest rank, of those that ended a step if any did."""
        return min(self.ranks.values(), key=lambda rank: (not rank.last.steps, rank.rank))

    @property
    def _trained(self) -> list[RankHistory]:
        """Or all, if none has. A rank with no step is dated at its failure."""
        return [rank for rank in self.ranks.values() if rank.last.steps] or list(self.ranks.values())

    @property
    def began(self) -> float:
        return min(rank.began for rank in self._trained)

    @property
    def last_step_at(self) -> float:
        return max(rank.last.timestamp for rank in self._trained)

    @property
    def heard_at(self) -> float:
        return max(rank.heard_at for rank in self.ranks.values())

    @property
    def steps(self) -> int:
        return max(rank.last.steps for rank in self.ranks.values())

    @property
    def seconds(self) -> float:
        return max(rank.last.seconds for rank in self.ranks.values())

    def _shares_a_process_with(self, other: "Launch") -> bool:
        then, now = ((each.host, each.pid, each.process_started) for each in (other.first.setup, self.first.setup))
        return then == now and now[2] is not None

    def is_new_run_after(self, before: "Launch") -> bool:
        """A job that is asked to stop can save and end well, and yet have work left."""
        if self.first.setup.run != before.first.setup.run:
            return True
        was_stopped = any(rank.end and "signal" in rank.end.ending for rank in before.ranks.values())
        return before.state(is_last=False) == "finished" and not (was_stopped or self._shares_a_process_with(before))

    def is_restart_of(self, before: "Launch") -> bool:
        """It is none either if the same process has only begun to train again under the same name."""
        return not (self.is_new_run_after(before) or self._shares_a_process_with(before))

    def state(self, is_last: bool) -> str:
        if any(rank.end and rank.end.failure for rank in self.ranks.values()):
            return "failed"
        if all(rank.end for rank in self.ranks.values()):
            return "finished"
        now = time.time()  # which may agree with the clock of any of the hosts
        is_heard = any(abs(now - rank.heard_at - rank.clock_lead) < SILENT_SECONDS for rank in self.ranks.values())
        return "running" if is_last and (is_heard or now - self.heard_at < SILENT_SECONDS) else "killed"


def launches_of(histories: list[RankHistory]) -> list[Launch]:
    return sorted(map(Launch, matched(histories)), key=lambda launch: launch.began)


def runs_of(launches: list[Launch]) -> list[list[Launch]]:
    """Each run is a first launch and its restarts."""
    runs: list[list[Launch]] = []
    for launch in launches:
        if not runs or launch.is_new_run_after(runs[-1][-1]):
            runs.append([])
        runs[-1].append(launch)
    return runs


def by_rank(launches: list[Launch]) -> dict[int, list[RankHistory]]:
    numbers = sorted({number for launch in launches for number in launch.ranks})
    return {number: [launch.ranks[number] for launch in launches if number in launch.ranks] for number in numbers}
