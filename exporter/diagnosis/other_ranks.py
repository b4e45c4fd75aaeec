"""What one rank can learn of the others once something is wrong: from its host's port, and from the job's store."""

import http.client
import json
from collections.abc import Callable
from contextlib import closing, suppress
from dataclasses import dataclass

from ..core.snapshot import Snapshot
from ..core.stall import RUNNING
from .board import Board
from .rank_evidence import RankEvidence

HOST_SECONDS = 1.0


@dataclass(frozen=True)
class KnownRanks:
    """Those that have given word, with this one."""

    by_number: dict[int, RankEvidence]
    world_size: int
    has_store: bool

    @property
    def is_whole(self) -> bool:
        return len(self.by_number) >= self.world_size

    def ranks(self, with_silent: bool) -> list[RankEvidence]:
        """Silence counts only where the store would have carried a word, and where the silent are not so many that
        they may simply have no agent."""
        missing = [number for number in range(self.world_size) if number not in self.by_number]
        all_wait = not any(rank.stall and rank.stall["activity"] == RUNNING for rank in self.by_number.values())
        are_few = len(missing) < len(self.by_number) or (len(missing) == len(self.by_number) and all_wait)
        counts = with_silent and are_few and (self.has_store or len(missing) == 1)
        silent = [RankEvidence(number, self.world_size, is_heard=False) for number in missing if counts]
        return sorted([*self.by_number.values(), *silent], key=lambda rank: rank.rank)


class OtherRanks:
    def __init__(self, served_at: Callable[[], tuple[str, int] | None]) -> None:
        self.board = Board()
        self._served_at = served_at

    def on_this_host(self, own: Snapshot) -> list[Snapshot]:
        """Empty if the rank that serves gives no answer."""
        with suppress(OSError, http.client.HTTPException, ValueError, TypeError):
            if own.world_size > 1 and (address := self._served_at()) is not None:
                with closing(http.client.HTTPConnection(*address, timeout=HOST_SECONDS)) as connection:
                    connection.request("GET", "/snapshots")
                    served = [Snapshot(**each) for each in json.load(connection.getresponse())]
                return [each for each in served if (each.run, each.world_size) == (own.run, own.world_size)]
        return []

    def known(self, own: RankEvidence, on_host: list[Snapshot]) -> KnownRanks:
        """The host's word is the fresher, but only a post has a failure's place in the order."""
        posted = self.board.read(own.world_size) if own.world_size > 1 else None
        posts = [each for each in posted or () if each.world_size == own.world_size]
        words = (*posts, *on_host, *(each for each in posts if each.failure))
        by_number = {each.rank: RankEvidence.of(each) for each in words} | {own.rank: own}
        return KnownRanks(by_number, own.world_size, posted is not None)
