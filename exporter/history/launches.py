"""Sorting the files of a record into the launches of the job."""

import time
from dataclasses import dataclass, field

from ..core.run_record import MAX_ROW_SECONDS, End
from .rank_history import RankHistory

CLOCK_SECONDS = 60.0  # by which two hosts' clocks may differ
SILENT_SECONDS = 4 * MAX_ROW_SECONDS  # after which a rank with no end has been killed


@dataclass
class Launch:
    """The ranks that started together."""

    ranks: dict[int, RankHistory] = field(default_factory=dict)

    @property
    def first(self) -> RankHistory:
        return self.ranks[min(self.ranks)]

    @property
    def began(self) -> float:
        return min(rank.began for rank in self.ranks.values())

    @property
    def last_step_at(self) -> float:
        return max(rank.last.timestamp for rank in self.ranks.values())

    @property
    def heard_at(self) -> float:
        return max(rank.heard_at for rank in self.ranks.values())

    @property
    def steps(self) -> int:
        return max(rank.last.steps for rank in self.ranks.values())

    @property
    def seconds(self) -> float:
        return max(rank.last.seconds for rank in self.ranks.values())

    @property
    def first_failure(self) -> tuple[int, End] | None:
        failed = [(rank.rank, rank.end) for rank in self.ranks.values() if rank.end and rank.end.failure]
        return min(failed, key=lambda each: each[1].timestamp, default=None)

    def is_restart_of(self, before: "Launch") -> bool:
        """It is none if the same process has only begun another run of the same name."""
        then, now = ((each.host, each.pid, each.process_started) for each in (before.first.setup, self.first.setup))
        return then != now or now[2] is None

    def state(self, is_last: bool) -> str:
        if self.first_failure:
            return "failed"
        if all(rank.end for rank in self.ranks.values()):
            return "finished"
        return "running" if is_last and time.time() - self.heard_at < SILENT_SECONDS else "killed"


def launches_of(histories: list[RankHistory]) -> list[Launch]:
    """No collective agrees on a launch's name, so its ranks are known by their times."""
    launches: list[Launch] = []
    began = heard_at = 0.0  # of the latest
    world_size = 0
    for history in sorted(histories, key=lambda each: each.began):
        is_late = history.world_size != world_size or history.began > heard_at + CLOCK_SECONDS
        if is_late or history.rank in launches[-1].ranks:
            # A rank that left no file in the launch before has been taken for part of that one.
            earlier = {} if is_late else launches[-1].ranks
            after = earlier[history.rank].last.timestamp if earlier else history.began
            moved = [n for n, each in earlier.items() if each.began > max(after, (began + history.began) / 2)]
            launches.append(Launch({number: earlier.pop(number) for number in moved if number != history.rank}))
            began, heard_at, world_size = history.began, history.heard_at, history.world_size
        launches[-1].ranks[history.rank] = history
        heard_at = max(heard_at, history.heard_at)
    return launches


def by_rank(launches: list[Launch]) -> dict[int, list[RankHistory]]:
    numbers = sorted({number for launch in launches for number in launch.ranks})
    return {number: [launch.ranks[number] for launch in launches if number in launch.ranks] for number in numbers}
