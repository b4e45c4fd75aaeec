"""Having another thread call a function, wherever in its own code it is."""

import ctypes
import gc
import threading
import time
from collections.abc import Callable
from typing import Any

COLLECTING_SECONDS = 0.01  # for which collections come often, so that one falls on the summoned thread


def can_summon_this_thread() -> bool:
    return threading.current_thread() is threading.main_thread() or gc.isenabled()


class Summons:
    """A request to the thread that makes it, which any other can deliver. That thread then calls `action`.

    It does so between two of its own instructions, as it would run a signal handler, and so not while it is blocked.
    A delivery can be missed, so the sender repeats it until the action has had its effect.
    """

    def __init__(self, action: Callable[[], None]) -> None:
        self._action: Callable[[], None] | None = action
        self._thread = threading.get_ident()
        self._is_main_thread = threading.current_thread() is threading.main_thread()
        self._is_queued = False

    def withdraw(self) -> None:
        self._action = None

    def deliver(self) -> None:
        if self._is_main_thread:
            self._queue_pending_call()
        else:
            self._hurry_the_collector()

    def _queue_pending_call(self) -> None:
        """Python is given `PyObject_IsTrue` to call on this object.

        A ctypes callback would do, but it would swallow the KeyboardInterrupt of a Ctrl-C that lands inside it.
        """
        if not self._is_queued:
            self._is_queued = True
            ctypes.pythonapi.Py_IncRef(ctypes.py_object(self))  # Python's queue holds no reference
            if ctypes.pythonapi.Py_AddPendingCall(ctypes.pythonapi.PyObject_IsTrue, ctypes.py_object(self)) != 0:
                self._is_queued = False

    def __bool__(self) -> bool:
        self._is_queued = False
        self.answer()
        return False  # which tells Python that the call went well

    def _hurry_the_collector(self) -> None:
        """Only the main thread takes pending calls. The collector's callbacks run on any thread that makes objects."""
        thresholds, callback = gc.get_threshold(), self.on_collection
        never = 2**30  # so that only the youngest objects are looked at
        gc.callbacks.append(callback)
        try:
            gc.set_threshold(1, never, never)
            time.sleep(COLLECTING_SECONDS)
        finally:
            if gc.get_threshold()[:2] == (1, never):  # or else the program has just set its own
                gc.set_threshold(*thresholds)
            gc.callbacks.remove(callback)

    def on_collection(self, phase: str, details: Any) -> None:
        if phase == "stop":
            self.answer()

    def answer(self) -> None:
        if threading.get_ident() == self._thread and (action := self._action) is not None:
            action()
