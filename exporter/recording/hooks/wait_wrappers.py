"""As `wrappers`, for the functions through which ranks wait for each other."""

import functools
from collections.abc import Callable
from typing import Any

from ...adapters.interface import Role
from ...torch_compat.patcher import Wrap
from ...torch_compat.private_api import dynamo_skip_frame, is_compiling
from .. import active
from ..timing.wait_tracker import WaitTracker

Function = Callable[..., Any]


def _waiting(begin: Callable[..., bool], original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def wait(awaited: Any, /, *args: Any, **kwargs: Any) -> Any:
        recorder = None if is_compiling() else active.recorder
        if recorder is None or not recorder.enter_wait(begin, awaited):
            return original(awaited, *args, **kwargs)
        try:
            return original(awaited, *args, **kwargs)
        finally:
            recorder.leave_wait()

    return wait


def _collective(original: Function) -> Function:
    """On NCCL, one that is not asynchronous runs on the caller's stream, and has no handle to wait for."""
    blocking = _waiting(WaitTracker.begin, original)

    @functools.wraps(original)
    @dynamo_skip_frame
    def collective(*args: Any, **kwargs: Any) -> Any:
        if is_compiling() or (recorder := active.recorder) is None or not recorder.waits.is_timing:
            return original(*args, **kwargs)
        is_asynchronous = getattr(kwargs.get("opts", args[-1]), "asyncOp", True)
        return (original if is_asynchronous else blocking)(*args, **kwargs)

    return collective


def _transfer(original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def transfer(*args: Any, **kwargs: Any) -> Any:
        handle = original(*args, **kwargs)
        if not is_compiling() and active.recorder is not None:
            active.recorder.note_transfer(handle)
        return handle

    return transfer


def _records_event(original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def record(event: Any, /, *args: Any, **kwargs: Any) -> Any:
        if not is_compiling() and (recorder := active.recorder) is not None:
            recorder.note_event(event, args[0] if args else kwargs.get("stream"))
        return original(event, *args, **kwargs)

    return record


def _awaits_event(original: Function) -> Function:
    @functools.wraps(original)
    @dynamo_skip_frame
    def wait(event: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = None if is_compiling() else active.recorder
        stream = args[0] if args else kwargs.get("stream")
        if recorder is None or not recorder.enter_wait(WaitTracker.begin_for_event, event, stream):
            return original(event, *args, **kwargs)
        try:
            return original(event, *args, **kwargs)
        finally:
            recorder.leave_wait()

    return wait


BY_ROLE: dict[Role, Wrap] = {
    Role.WAIT: functools.partial(_waiting, WaitTracker.begin),
    Role.COLLECTIVE: _collective,
    Role.TRANSFER: _transfer,
    Role.RECORDS_EVENT: _records_event,
    Role.AWAITS_EVENT: _awaits_event,
    Role.AWAITS_STREAM: functools.partial(_waiting, WaitTracker.begin_for_stream),
}
