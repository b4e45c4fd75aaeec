"""Noticing that the process is ending, and why."""

import atexit
import functools
import sys
import threading
import time
from collections.abc import Callable
from typing import Any

from .signals import stop_signal_behind, stop_signal_in_hand


def failure_of(error: BaseException | None) -> str | None:
    """How a process that ends with this exception has failed, or None if it has not."""
    if error is None or (isinstance(error, SystemExit) and not error.code):
        return None
    if stop_signal := stop_signal_behind(error):
        return stop_signal
    if isinstance(error, SystemExit):
        return f"exit code {int(error.code) if isinstance(error.code, int) else 1}"
    return type(error).__name__


def _last_unhandled() -> tuple[int, int]:
    """Stands for `sys.last_value` without keeping it, and with it every tensor in its frames, alive."""
    error = getattr(sys, "last_value", None)
    return id(error), id(getattr(error, "__traceback__", None))


class ExitWatcher:
    """Calls a function when the process ends, and can say then whether it failed."""

    def __init__(self) -> None:
        self._on_end: Callable[[], None] | None = None
        self._earlier_error = _last_unhandled()
        self._exit: str | None = None  # the failure that the last call of `sys.exit` stands for
        self._exit_at = 0.0
        self._real_exit = sys.exit

    def watch(self, on_end: Callable[[], None]) -> None:
        self._on_end, self._earlier_error, self._exit = on_end, _last_unhandled(), None
        atexit.register(on_end)
        # An exit handler cannot see the exit code, so sys.exit() notes it.
        self._real_exit, sys.exit = sys.exit, self._noting_exit(sys.exit)
        # A forked worker of multiprocessing runs only that package's finalizers, with its error still in flight.
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing is not None and multiprocessing.parent_process() is not None:
            from multiprocessing.util import Finalize

            Finalize(None, on_end, exitpriority=0)

    def _noting_exit(self, real_exit: Any) -> Any:
        @functools.wraps(real_exit)
        def exit(status: Any = None, /) -> None:
            if threading.current_thread() is threading.main_thread():
                failure = failure_of(SystemExit(status))
                self._exit, self._exit_at = failure and (stop_signal_in_hand() or failure), time.time()
            real_exit(status)

        self._installed = exit
        return exit

    def unwatch(self) -> None:
        if self._on_end is not None:
            atexit.unregister(self._on_end)
            if sys.exit is self._installed:
                sys.exit = self._real_exit
        self._on_end = None

    def cause(self, last_step_at: float | None) -> tuple[str | None, bool]:
        """How the process or the current block is failing, if it is, and whether the user interrupted it."""
        error = sys.exc_info()[1]
        if error is None and not hasattr(sys, "ps1"):  # a notebook or a prompt outlives its errors
            is_fatal = _last_unhandled() != self._earlier_error and not threading.main_thread().is_alive()
            error = getattr(sys, "last_value", None) if is_fatal else None
            if error is None and self._exit_at > (last_step_at or 0):  # or else it was caught
                return self._exit, False
        return failure_of(error), isinstance(error, KeyboardInterrupt)
