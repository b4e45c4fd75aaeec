"""Having another thread call a function, wherever in its own code it is."""

import ctypes
import gc
import os
import threading
import time
from collections.abc import Callable
from typing import Any

import psutil

COLLECTING_SECONDS = 0.01  # for which collections come often, so that one falls on the summoned thread
_HURRIED = 1, 2**30, 2**30  # thresholds with which only the youngest objects are looked at

# While the collector is hurried: the program's own thresholds, and the callback.
_hurry: tuple[tuple[int, int, int], Callable[[str, Any], None]] | None = None


def _calm_the_collector() -> None:
    global _hurry
    if _hurry is not None:
        thresholds, callback = _hurry
        if gc.get_threshold()[:2] == _HURRIED[:2]:  # or else the program has just set its own
            gc.set_threshold(*thresholds)
        if callback in gc.callbacks:
            gc.callbacks.remove(callback)
        _hurry = None


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_calm_the_collector)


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
        self._native_id = threading.get_native_id()
        self._cpu_times: object = None  # of that thread, at the last look

    def withdraw(self) -> None:
        self._action = None

    def deliver(self) -> None:
        if self._is_main_thread:
            self._queue_pending_call()
        elif self._has_moved():
            self._hurry_the_collector()

    def _has_moved(self) -> bool:
        """A thread that is blocked cannot answer, and may stay so for hours."""
        before = self._cpu_times
        self._cpu_times = [thread for thread in psutil.Process().threads() if thread.id == self._native_id]
        return self._cpu_times != before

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
        self._answer()
        return False  # which tells Python that the call went well

    def _hurry_the_collector(self) -> None:
        """Only the main thread takes pending calls. The collector's callbacks run on any thread that makes objects."""
        global _hurry
        _hurry = gc.get_threshold(), self.on_collection
        try:
            gc.callbacks.append(self.on_collection)
            gc.set_threshold(*_HURRIED)
            time.sleep(COLLECTING_SECONDS)
        finally:
            _calm_the_collector()

    def on_collection(self, phase: str, details: Any) -> None:
        if phase == "stop":
            self._answer()

    def _answer(self) -> None:
        if threading.get_ident() == self._thread and (action := self._action) is not None:
            action()
