"""Which rank failed first, served by torchrun's own process once its ranks are gone.

torchrun ends the siblings of a dead rank within a tenth of a second, long before a scrape. Only it outlives them and
knows the order, and in a pod nothing outlives it. `mfu-exporter run` calls `watch()` there.
"""

import atexit
import json
import os
import secrets
import selectors
import signal
import socket
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from functools import cache
from typing import Any

from ...core.metrics import LIFECYCLE_METRICS
from ...core.snapshot import ENDED_STATES, Snapshot
from ...runtime import local_socket
from ...runtime.stderr import say
from .http import Endpoint
from .linger import JITTER_SECONDS
from .page import CONTENT_TYPE, ExpositionRenderer
from .peer_snapshots import NOTICE_SECONDS

_TOKEN_VARIABLE = "_MFU_EXPORTER_LAUNCHER"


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
    first_scraped_at: float  # on the monotonic clock


class LauncherClient:
    """The serving rank's end. The launcher reads only as it exits, so it is told only of changes."""

    def __init__(self, linger_seconds: float) -> None:
        self._linger_seconds, self._token = linger_seconds, os.environ.get(_TOKEN_VARIABLE)
        self._told: LastScrape | None = None

    def tell(
        self, address: str, port: int | None, scraped: Sequence[Snapshot], labels: dict[str, str], first_at: float
    ) -> None:
        if not (self._token and self._linger_seconds and port and scraped):
            return
        running = [snapshot.rank for snapshot in scraped if snapshot.state not in ENDED_STATES]
        failed = any(snapshot.failure for snapshot in scraped)
        run, world_size = scraped[0].run, scraped[0].world_size
        handover = LastScrape(address, port, self._linger_seconds, run, world_size, running, failed, labels, first_at)
        if handover != self._told and (channel := local_socket.follow(local_socket.address_of(self._token, 0))):
            with channel:
                local_socket.send(asdict(handover), channel)
            self._told = handover


@cache
def watch() -> None:
    """For the launcher, before it starts its ranks. It adds no thread, and does nothing more until the process ends."""
    token = secrets.token_hex(16)
    if local_socket.SUPPORTED and (listener := local_socket.lead(local_socket.address_of(token, 0))):
        os.environ[_TOKEN_VARIABLE] = token
        atexit.register(_at_exit, listener)


def _at_exit(listener: socket.socket) -> None:
    # torchrun's handlers turn a signal into an exception, which ends the wait at once.
    with listener, suppress(Exception, KeyboardInterrupt):
        failures = getattr(getattr(sys, "last_value", None), "failures", None)  # of an uncaught ChildFailedError
        handovers = list(_handovers(listener))
        # A failure that a scrape has seen came first, even if torchrun found one of its victims sooner.
        if failures and handovers and not (last := handovers[-1]).showed_failure:
            _serve(last, ExpositionRenderer(LIFECYCLE_METRICS).render(failure_snapshots(failures, last), last.labels))


def _handovers(listener: socket.socket) -> Iterator[LastScrape]:
    with suppress(BlockingIOError):
        while True:
            with listener.accept()[0] as channel:
                channel.setblocking(False)
                if local_socket.is_own(channel) and (encoded := local_socket.receive(channel)[0]):
                    yield LastScrape(**json.loads(encoded))


def failure_snapshots(failures: Mapping[int, Any], handover: LastScrape) -> list[Snapshot]:
    """The ranks' fates from torchrun's `ProcessFailure`s."""
    # They are in the order found. Their timestamps are whole seconds, so those cannot give it.
    first_rank, first = next(iter(failures.items()))
    # One SIGKILL can take several ranks. torchrun's own come only after a long wait for its SIGTERM to work.
    culprits = {first_rank} | {
        rank
        for rank, failure in failures.items()
        if failure.exitcode == first.exitcode == -signal.SIGKILL and failure.timestamp <= first.timestamp + 1
    }
    cause = first.signal_name() if -first.exitcode in set(signal.Signals) else f"exit code {first.exitcode}"
    return [
        Snapshot(
            handover.run,
            rank,
            handover.world_size,
            "failed",
            failure=cause if rank in culprits else "torchrun",
            failure_timestamp=first.timestamp - NOTICE_SECONDS * (rank in culprits),
        )
        for rank in sorted({*handover.running, *culprits})
    ]


def _serve(handover: LastScrape, page: bytes) -> None:
    """Until every scraper can have seen it. They come no further apart than the job has been scraped for."""
    deadline = time.monotonic() + handover.linger_seconds
    for_the_others = time.monotonic() - handover.first_scraped_at + JITTER_SECONDS

    def give_page() -> bytes:
        nonlocal deadline
        deadline = min(deadline, time.monotonic() + for_the_others)
        return page

    routes = {"/metrics": (CONTENT_TYPE, give_page)}
    with selectors.DefaultSelector() as selector, closing(Endpoint(selector, routes)) as endpoint:
        endpoint.listen(handover.address, handover.port)
        say(f"waiting up to {handover.linger_seconds:g} s for a scrape to see which rank failed")
        while (seconds := deadline - time.monotonic()) > 0:
            for key, _ in selector.select(seconds):
                key.data(key.fileobj)
            endpoint.answer()
