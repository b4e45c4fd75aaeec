"""Reading what the process's other threads are running."""

import gc
import sys
import threading
from itertools import chain, compress
from operator import methodcaller
from types import FrameType
from typing import Any


def of_other_threads() -> dict[int, FrameType]:
    """Python before 3.11.9 can deadlock if a collection starts inside this call.

    So the collector is switched off and back within one call from C, during which no other thread can run.
    """
    results: list[Any] = []
    calls = chain((gc.isenabled, gc.disable, sys._current_frames), compress((gc.enable,), results))
    results.extend(map(methodcaller("__call__"), calls))
    frames: dict[int, FrameType] = results.pop(2)
    del frames[threading.get_ident()]  # or this frame would hold itself, and with it all the others
    return frames
