"""Reading what the process's other threads are running."""

import gc
import sys
import threading
from collections.abc import Callable
from itertools import chain, compress
from operator import methodcaller
from types import FrameType
from typing import Any


def _of_others(read: Callable[[], Any]) -> Any:
    """Python before 3.11.9 can deadlock if a collection starts inside such a call.

    So the collector is switched off and back within one call from C, during which no other thread can run.
    """
    results: list[Any] = []
    calls = chain((gc.isenabled, gc.disable, read), compress((gc.enable,), results))
    results.extend(map(methodcaller("__call__"), calls))
    by_thread = results.pop(2)
    by_thread.pop(threading.get_ident(), None)  # or this frame would hold itself, and with it all the others
    return by_thread


def of_other_threads() -> dict[int, FrameType]:
    frames: dict[int, FrameType] = _of_others(sys._current_frames)
    return frames


def handled_in(thread: int) -> BaseException | None:
    """The exception whose `except` or `finally` block that thread is in."""
    found = _of_others(sys._current_exceptions).get(thread)
    error: BaseException | None = found[1] if isinstance(found, tuple) else found  # a tuple before Python 3.12
    return error
