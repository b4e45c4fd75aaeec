"""Seeing the end of a Ray Train worker's function. Ray catches its error, and kills the worker once it hears of it."""

import functools
import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any

_MODULE = "ray.train.v2._internal.execution.worker_group.thread_runner"


def watch(on_end: Callable[[BaseException | None], None]) -> Callable[[], None]:
    """`on_end` is called with the function's error, if any, before Ray hears. Returns what ends the watch."""
    runner_class: Any = getattr(sys.modules.get(_MODULE), "ThreadRunner", None)
    real = getattr(runner_class, "is_running", None)
    if real is None:
        return lambda: None

    @functools.wraps(real)
    def is_running(runner: Any) -> Any:
        answer = real(runner)
        with suppress(Exception):
            error = runner.get_error()
            if error is not None or (not answer and runner._thread is not None):
                on_end(getattr(error, "_base_exc", error))
        return answer

    def unwatch() -> None:
        if runner_class.is_running is is_running:
            runner_class.is_running = real

    runner_class.is_running = is_running
    return unwatch
