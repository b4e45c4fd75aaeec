"""Noticing that the program is ending, and why."""

import ast
import atexit
import dis
import functools
import gc
import linecache
import os
import signal
import sys
import threading
import traceback
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from types import FrameType, TracebackType
from typing import Any

from . import ray_worker, system_exit
from .frames import of_other_threads
from .signals import ignoring, stop_signal_in

HURRIED_SECONDS = 3.0  # for which `os._exit` waits


@dataclass(frozen=True)
class Exit:
    """How a program or a block ends. Its frames hold the program's tensors, so nothing may keep it."""

    code: int | None = None  # None if it cannot be known
    failure: str | None = None
    error: BaseException | None = None
    lines: tuple[tuple[FrameType, int], ...] = ()  # of the error, from the outside in
    is_hurried: bool = False  # somebody is waiting for the end
    exit_lines: tuple[tuple[FrameType, int], ...] = ()  # of the exit that a handler of the error has called


def _code_of(error: BaseException) -> int:
    if isinstance(error, KeyboardInterrupt):
        return -signal.SIGINT
    if isinstance(error, SystemExit) and (error.code is None or isinstance(error.code, int)):
        return int(error.code or 0) % 256
    return 1


def exit_by(error: BaseException | None, is_final: bool = False, trace: TracebackType | None = None) -> Exit:
    """An error that `is_final` can no longer be caught. Launchers turn an error into an exit, which stands for it."""
    if error is None:
        return Exit()
    code = _code_of(error)
    lines = outermost = tuple(traceback.walk_tb(trace or error.__traceback__))
    failure = stop_signal_in([frame for frame, _ in lines]) if code else None
    if code and not failure:
        while isinstance(error, SystemExit) and error.__context__ is not None:
            error = error.__context__
            lines = tuple(traceback.walk_tb(error.__traceback__))
        plain = f"exit code {code}" if isinstance(error, SystemExit) else type(error).__name__
        failure = stop_signal_in([frame for frame, _ in lines]) or plain
    is_hurried, exit_lines = isinstance(error, KeyboardInterrupt), () if lines is outermost else outermost
    return Exit(code if is_final else None, failure, error, lines, is_hurried, exit_lines)


def _is_handled(error: BaseException) -> bool:
    """Whether the program is in an `except` block that neither raises nor exits. Only its source can tell."""
    with ignoring(AttributeError, SyntaxError, ValueError), warnings.catch_warnings():
        warnings.simplefilter("ignore")  # or those of the source would be shown again
        frame = error.__traceback__.tb_frame  # type: ignore[union-attr]
        source = "".join(linecache.getlines(frame.f_code.co_filename, frame.f_globals))
        for block in ast.walk(ast.parse(source)):
            if isinstance(block, ast.ExceptHandler) and block.lineno <= frame.f_lineno <= (block.end_lineno or 0):
                calls = (ast.unparse(each.func) for each in ast.walk(block) if isinstance(each, ast.Call))
                raises = any(isinstance(each, ast.Raise) for each in ast.walk(block))
                return not (raises or any(name.endswith("exit") for name in calls))
    return False


def exit_in_flight() -> Exit:
    """For a program that stops the agent itself, as in a `finally` block."""
    error = sys.exc_info()[1]
    is_over = error is not None and not isinstance(error, KeyboardInterrupt) and _is_handled(error)
    return exit_by(None if is_over else error)


def _outermost_frame_of_main_thread() -> FrameType | None:
    main = threading.main_thread()
    top = sys._getframe() if threading.current_thread() is main else of_other_threads().get(main.ident or 0)
    return [frame for frame, _ in traceback.walk_stack(top)][-1] if top else None


def _has_returned(frame: FrameType) -> bool:
    return dis.opname[frame.f_code.co_code[frame.f_lasti]].startswith("RETURN_")


class ExitWatcher:
    """Calls `on_exit` as soon as it is known how the program ends, and `on_end` when the process does.

    Threads and exit handlers can keep the two far apart. `on_exit` comes again if the exit code changes after all.
    """

    def __init__(self, on_exit: Callable[[Exit], None], on_end: Callable[[], None]) -> None:
        self._on_exit, self._on_end = on_exit, on_end
        self._main = _outermost_frame_of_main_thread()
        self._is_known = False
        self._undo = ExitStack()
        atexit.register(on_end)
        self._undo.callback(atexit.unregister, on_end)
        self._undo.callback(system_exit.watch(self._on_system_exit))
        self._undo.callback(ray_worker.watch(self._on_ray_function_end))
        self._before(threading, "_shutdown", self._on_main_end)  # which waits for the other threads
        self._before(os, "_exit", self._on_hurried_exit)
        # A forked worker of multiprocessing may run only that package's finalizers.
        multiprocessing = sys.modules.get("multiprocessing")
        if multiprocessing is not None and multiprocessing.parent_process() is not None:
            from multiprocessing.util import Finalize

            self._undo.callback(Finalize(None, self._on_worker_end, exitpriority=0).cancel)

    def unwatch(self) -> None:
        self._main = None
        self._on_exit = lambda _: None
        self._on_end = lambda: None
        self._undo.close()

    def _before(self, module: Any, name: str, action: Callable[..., None]) -> None:
        real = getattr(module, name)

        @functools.wraps(real)
        def wrapper(*args: Any, **kwargs: Any) -> Any:
            try:
                with suppress(Exception):
                    action(sys._getframe().f_back, *args, **kwargs)
            except BaseException:  # from a signal's handler
                real(*args, **kwargs)
                raise
            return real(*args, **kwargs)

        def unwrap() -> None:
            if getattr(module, name) is wrapper:
                setattr(module, name, real)

        setattr(module, name, wrapper)
        self._undo.callback(unwrap)

    def _tell(self, exit: Callable[[], Exit]) -> None:
        if not self._is_known:
            self._is_known = True
            self._on_exit(exit())

    def _on_system_exit(self, error: SystemExit) -> None:
        with suppress(BaseException):  # or Python would exit with another code
            self._tell(lambda: exit_by(error, is_final=True, trace=self._whole_traceback(error)))

    def _whole_traceback(self, error: SystemExit) -> TracebackType | None:
        """Before Python 3.12, an exception has only the part below the last handler that it met."""
        main, trace = self._main, error.__traceback__
        if main is None or not _code_of(error) or (trace is not None and trace.tb_frame is main):
            return trace
        traces = (each for each in gc.get_referrers(main) if isinstance(each, TracebackType))
        return next((each for each in traces if each.tb_lasti == main.f_lasti), trace)

    def _on_main_end(self, caller: FrameType | None) -> None:
        trace = getattr(sys, "last_traceback", None)
        if caller is not None:  # multiprocessing, at the end of a worker
            if isinstance(code := caller.f_locals.get("exitcode"), int):
                self._tell(lambda: exit_by(SystemExit(code), is_final=True))
        elif self._main is not None and _has_returned(self._main):
            self._tell(lambda: Exit(0))
        elif trace is not None and trace.tb_frame is self._main and not hasattr(sys, "ps1"):  # a prompt outlives errors
            self._tell(lambda: exit_by(sys.last_value, is_final=True, trace=trace))

    def _on_worker_end(self) -> None:
        """Older Pythons come here first, with any error still in flight."""
        self._tell(lambda: exit_by(sys.exc_info()[1] or SystemExit(), is_final=True))
        self._on_end()

    def _on_ray_function_end(self, error: BaseException | None) -> None:
        self._tell(lambda: exit_by(error))
        self._on_end()

    def _on_hurried_exit(self, caller: FrameType | None, status: int) -> None:
        """On a thread of its own, since the caller may hold any lock, and must not be kept for long.

        Only the main thread can wait at all. While any other did, the main one could exit first, with another code.
        """
        if threading.current_thread() is not threading.main_thread():
            return
        error = SystemExit(status)
        error.__context__ = sys.exc_info()[1]
        exit, stack = exit_by(error, is_final=True), tuple(traceback.walk_stack(caller))[::-1]

        def end() -> None:
            if not self._is_known or exit.code:
                self._on_exit(
                    replace(exit, lines=exit.lines or stack, is_hurried=True, exit_lines=exit.lines and stack)
                )
            self._on_end()

        thread = threading.Thread(target=end, name="mfu-exporter-exit", daemon=True)
        thread.start()
        thread.join(HURRIED_SECONDS)
