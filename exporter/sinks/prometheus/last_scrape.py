"""Telling torchrun's own process what the last scrape saw, so that it can serve once its ranks are gone."""

import math
import os
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from ...core.snapshot import ENDED_STATES, Snapshot
from ...runtime import local_socket

LAUNCHER_VARIABLE = "_MFU_EXPORTER_LAUNCHER"


@dataclass(frozen=True)
class LastScrape:
    """What the launcher needs in order to stand in for the serving rank, as of the last scrape."""

    address: str
    port: int
    linger_seconds: float
    run: str
    world_size: int
    running: list[int]
    showed_failure: bool
    labels: dict[str, str]
    seconds_for_the_others: int  # that may come after one scraper


class LauncherClient:
    """The serving rank's end. The launcher reads only as it exits, so it is told only of changes."""

    def __init__(self, linger_seconds: float) -> None:
        self._linger_seconds, self._token = linger_seconds, os.environ.get(LAUNCHER_VARIABLE)
        self._told: LastScrape | None = None

    def tell(
        self, address: str, port: int | None, scraped: Sequence[Snapshot], labels: dict[str, str], others: float
    ) -> None:
        if not (self._token and self._linger_seconds and port and scraped):
            return
        running = [snapshot.rank for snapshot in scraped if snapshot.state not in ENDED_STATES]
        failed = any(snapshot.failure for snapshot in scraped)
        run, world_size = scraped[0].run, scraped[0].world_size
        # It only grows, so that an uneven scraper does not make a change of every scrape.
        wait = max(math.ceil(min(others, self._linger_seconds)), self._told.seconds_for_the_others if self._told else 0)
        handover = LastScrape(address, port, self._linger_seconds, run, world_size, running, failed, labels, wait)
        if handover != self._told and (channel := local_socket.follow(local_socket.address_of(self._token, 0))):
            with channel:
                local_socket.send(asdict(handover), channel)
            self._told = handover
