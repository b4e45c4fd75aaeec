"""How long an ending process goes on serving, so that every scraper sees how it ended."""

import time
from dataclasses import replace
from typing import NamedTuple

from ...core.ending import KILLED
from ...core.snapshot import Snapshot
from .peer_snapshots import NOTICE_SECONDS

JITTER_SECONDS = 1.0
# Cancelling a job makes its last ranks fail on the loss of the first, a moment before the signal reaches them too.
DOUBT_SECONDS = 2.0


class ScrapeTimes(NamedTuple):
    """When a host's page was asked for, on the monotonic clock, which the host's processes share."""

    first: float
    before_last: float | None
    last: float

    def seconds_for_the_others(self, linger_seconds: float) -> float:
        """How long after one scraper the others may come.

        Two scrapers can have the same address and headers, so only their timing tells of them. Each comes at least
        once in `linger_seconds`, and they come again in the order and at the distance in which they came before.
        """
        if self.before_last is None or self.before_last < time.monotonic() - linger_seconds:
            return 0.0
        return self.last - self.first + JITTER_SECONDS


def with_scrape(times: ScrapeTimes | None) -> ScrapeTimes:
    now = time.monotonic()
    return ScrapeTimes(now, None, now) if times is None else ScrapeTimes(times.first, times.last, now)


def without_doubtful_failure(snapshot: Snapshot, linger_seconds: float) -> Snapshot:
    """A failure is shown once the process that serves it has outlived it by a moment."""
    if snapshot.failure_timestamp is None:
        return snapshot
    noticed_at = snapshot.failure_timestamp + NOTICE_SECONDS * (snapshot.failure == KILLED)
    if not linger_seconds or time.time() >= noticed_at + min(DOUBT_SECONDS, linger_seconds / 10):
        return snapshot
    state = "training" if snapshot.steps else "starting"
    # A hang was there before the failure, and its alert must not lapse.
    verdict = snapshot.verdict if snapshot.verdict and snapshot.verdict["kind"] == "hang" else None
    unfailed = replace(snapshot, state=state, failure=None, failure_timestamp=None, ending=None)
    return replace(unfailed, verdict=verdict, is_victim=False)
