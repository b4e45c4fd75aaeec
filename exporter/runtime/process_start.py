"""When this process began, and from when its time is in no earlier agent's ledger."""

import os
import sys
import time
from functools import cache

import psutil

_ledgers_closed: dict[int, float] = {}  # by pid, since a forked child's time is all its own


@cache
def _started_at(pid: int) -> float:
    created = psutil.Process(pid).create_time()
    if sys.platform == "linux":  # where psutil counts from a time of boot that is rounded to a second
        return round(time.time() - time.clock_gettime(time.CLOCK_BOOTTIME) + created - psutil.boot_time(), 3)
    return created


def process_started() -> float:
    """In seconds since 1970."""
    return _started_at(os.getpid())


def close_ledger() -> None:
    """An agent that saw training has stopped. The time until now is not the next one's start-up."""
    _ledgers_closed[os.getpid()] = round(time.time(), 3)


def ledger_began() -> float:
    """In seconds since 1970."""
    return _ledgers_closed.get(os.getpid()) or process_started()
