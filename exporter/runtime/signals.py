"""Telling what a signal handler raised from the agent's own errors."""

import inspect
import signal
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain, pairwise
from types import FrameType

# With these a scheduler ends a job, or warns that it soon will.
_STOP_SIGNALS = {each.value: each.name for each in signal.Signals if each.name in ("SIGTERM", "SIGUSR1", "SIGUSR2")}


def _code_of(handler: object) -> object:
    while isinstance(handler, partial):
        handler = handler.func
    function = handler if hasattr(handler, "__code__") else getattr(type(handler), "__call__", None)  # noqa: B004
    return getattr(function, "__code__", None)


def _signal_handled_by(frame: FrameType, interrupted: FrameType) -> int | None:
    """A handler is passed the frame that it interrupts. One that has deleted its arguments is still registered."""
    if frame.f_back is not interrupted:  # it may still be running, and reading its variables would keep them alive
        return None
    arguments = inspect.getargvalues(frame)
    values = [arguments.locals.get(name) for name in arguments.args]
    if type(rest := arguments.locals.get(arguments.varargs or "")) is tuple:
        values += rest
    passed = (number for number, following in pairwise(values) if isinstance(number, int) and following is interrupted)
    registered = (number for number in signal.valid_signals() if _code_of(signal.getsignal(number)) is frame.f_code)
    return next(chain(passed, registered), None)


def _signal_in(frames: Sequence[FrameType]) -> int | None:
    return next(filter(None, (_signal_handled_by(frame, interrupted) for interrupted, frame in pairwise(frames))), None)


def _frames_of(error: BaseException) -> list[FrameType]:
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)]


def stop_signal_in(frames: Sequence[FrameType]) -> str | None:
    """The name of the scheduler's signal whose handler is among these frames of a traceback, if one is."""
    return _STOP_SIGNALS.get(_signal_in(frames) or 0)


def raise_if_from_signal_handler(error: BaseException) -> None:
    """Python runs a handler inside whatever code is running, the agent's too. What it raises is the program's."""
    if _signal_in(_frames_of(error)) is not None:
        raise error


@contextmanager
def ignoring(*kinds: type[Exception]) -> Iterator[None]:
    """`contextlib.suppress` for the training thread."""
    try:
        yield
    except kinds as error:
        raise_if_from_signal_handler(error)
