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
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from functools import cache
from typing import Any

from ..core.ending import KILLED
from ..core.metrics import LIFECYCLE_METRICS
from ..core.snapshot import Snapshot
from ..diagnosis.finding import UNKNOWN_RANK
from ..diagnosis.rank_evidence import RankEvidence
from ..diagnosis.verdict import STOPS, verdict_lines, verdict_of
from ..runtime import local_socket
from ..runtime.errors import ErrorReporter
from ..runtime.identity import identify
from ..runtime.stderr import say
from ..settings import read_settings
from ..sinks.prometheus.http import Endpoint
from ..sinks.prometheus.last_scrape import LAUNCHER_VARIABLE, LastScrape
from ..sinks.prometheus.linger import JITTER_SECONDS
from ..sinks.prometheus.page import CONTENT_TYPE, ExpositionRenderer
from ..sinks.prometheus.peer_snapshots import NOTICE_SECONDS


@cache
def watch() -> None:
    """For the launcher, before it starts its ranks. It adds no thread, and does nothing more until the process ends."""
    token = secrets.token_hex(16)
    if local_socket.SUPPORTED and (listener := local_socket.lead(local_socket.address_of(token, 0))):
        os.environ[LAUNCHER_VARIABLE] = token
        atexit.register(_at_exit, listener)


def _at_exit(listener: socket.socket) -> None:
    # torchrun's handlers turn a signal into an exception, which ends the wait at once.
    with listener, suppress(Exception, KeyboardInterrupt):
        failures = getattr(getattr(sys, "last_value", None), "failures", None)  # of an uncaught ChildFailedError
        _say_verdict(getattr(sys, "last_value", None))
        handovers = list(_handovers(listener))
        # A failure that a scrape has seen came first, even if torchrun found one of its victims sooner.
        if failures and handovers and not (last := handovers[-1]).showed_failure:
            _serve(last, ExpositionRenderer(LIFECYCLE_METRICS).render(failure_snapshots(failures, last), last.labels))


def _say_verdict(error: Any) -> None:
    """For an end by a signal, of which no rank can speak. The launcher knows only its own node."""
    settings = read_settings({}, ErrorReporter())
    rank, first = next(iter(getattr(error, "failures", {}).items()), (UNKNOWN_RANK, None))
    number = getattr(error, "sigval", 0) if first is None else -first.exitcode
    if settings.summary and not settings.disabled and number in set(signal.Signals):
        name, host = signal.Signals(number).name, socket.gethostname()
        failure = name if name in STOPS else KILLED
        fate = RankEvidence(rank, max(2, rank + 1), "failed", host=host, failure=failure, ending={"signal": name})
        scope = "This is what torchrun saw. If a rank has given a verdict before, that came first."
        say("\n".join(verdict_lines(f"run {identify(settings.run).run}", verdict_of([fate]), scope)))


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
            failure_timestamp=first.timestamp - (NOTICE_SECONDS if rank in culprits else 0),
        )
        for rank in sorted({*handover.running, *culprits})
    ]


def _serve(handover: LastScrape, page: bytes) -> None:
    """Until every scraper can have seen it."""
    deadline = time.monotonic() + handover.linger_seconds
    for_the_others = handover.seconds_for_the_others + JITTER_SECONDS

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
