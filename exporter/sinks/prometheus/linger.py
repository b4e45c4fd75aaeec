"""How long an ending process goes on serving, so that every scraper sees how it ended."""

import time
from collections.abc import Sequence
from dataclasses import replace
from itertools import count, pairwise
from typing import NamedTuple

from ...core.ending import KILLED
from ...core.snapshot import Snapshot
from .peer_snapshots import NOTICE_SECONDS, hang_of

LONGEST_SECONDS = 65.0  # unless the user says. Prometheus's own default is a scrape a minute
JITTER_SECONDS, OVERDUE_SECONDS = 1.0, 5.0
SAME_GAP_SECONDS = 0.25
MAX_SCRAPES = 16
# Cancelling a job makes its last ranks fail on the loss of the first, a moment before the signal reaches them too.
DOUBT_SECONDS = 2.0


class Scrape(NamedTuple):
    """One request for a host's page."""

    sender: int  # stands for its address and its program
    is_scheduled: bool  # it says that it is Prometheus or its like, so it will come again
    at: float  # on the monotonic clock, which the host's processes share


class _Sender(NamedTuple):
    """The scrapers behind one address, which only their timing tells apart."""

    times: list[float]
    is_scheduled: bool
    scrapers: int
    period: float | None  # in which each of them comes, if that is known yet


def _sender(scrapes: list[Scrape]) -> _Sender:
    """Scrapers come again in the order and at the distance in which they came before. A few answers may be late."""
    times = [each.at for each in scrapes]
    gaps = [later - earlier for earlier, later in pairwise(times)]

    def repeats_after(scrapers: int) -> bool:
        are_same = [abs(a - b) < SAME_GAP_SECONDS for a, b in zip(gaps, gaps[scrapers:], strict=False)]
        return 2 * sum(are_same) >= len(are_same)

    scrapers = next(filter(repeats_after, count(1)))
    period = max((later - earlier for earlier, later in zip(times, times[scrapers:], strict=False)), default=None)
    return _Sender(times, scrapes[-1].is_scheduled, scrapers, period)


def _senders(scrapes: Sequence[Scrape]) -> list[_Sender]:
    """Once Prometheus scrapes, somebody's curl does not count."""
    scrapes = [each for each in scrapes if each.is_scheduled] or scrapes
    return [_sender([each for each in scrapes if each.sender == one]) for one in {each.sender for each in scrapes}]


def awaited_until(scrapes: Sequence[Scrape], shown_at: float | None, linger_seconds: float) -> float:
    """By when each scraper that has not seen the ending comes, if it ever does. The first saw it `shown_at`."""
    moments = [0.0]
    for times, is_scheduled, scrapers, period in _senders(scrapes):
        seen = sum(shown_at is not None and at >= shown_at for at in times)
        if seen >= scrapers:
            continue
        if period is not None and seen:
            moments.append(times[-1] + period + JITTER_SECONDS)
        elif period is not None and is_scheduled:
            moments.append(times[-1] + 2 * period + OVERDUE_SECONDS)
        else:
            moments.append(times[-1] + max(linger_seconds, LONGEST_SECONDS))
    return max(moments)


def seconds_for_the_others(scrapes: Sequence[Scrape]) -> float:
    """How long after one scraper the others may come."""
    senders = _senders(scrapes)
    return max(each.period or 0.0 for each in senders) if sum(each.scrapers for each in senders) > 1 else 0.0


def without_doubtful_failure(snapshot: Snapshot, linger_seconds: float) -> Snapshot:
    """A failure is shown once the process that serves it has outlived it by a moment."""
    if snapshot.failure_timestamp is None:
        return snapshot
    noticed_at = snapshot.failure_timestamp + NOTICE_SECONDS * (snapshot.failure == KILLED)
    if not linger_seconds or time.time() >= noticed_at + min(DOUBT_SECONDS, linger_seconds / 10):
        return snapshot
    state = "training" if snapshot.steps else "starting"
    unfailed = replace(snapshot, state=state, failure=None, failure_timestamp=None, ending=None)
    return replace(unfailed, verdict=hang_of(snapshot), is_victim=False)
