"""One use of torch's Kineto profiler, and the reasons not to use it.

It calls the C functions, and not `torch.profiler.profile`. That sets a flag of the whole process, which an interrupt
could leave on.
"""

import ctypes
import os
import re
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from functools import cache
from pathlib import Path
from typing import Any

import psutil
import torch

from ..runtime.signals import raise_if_from_signal_handler
from ..runtime.summons import can_summon_this_thread
from . import profiler_lease
from .profiler_lease import ProfilerLease

TEARDOWN = "TEARDOWN_CUPTI"
SAFE_TEARDOWN_CUDA = (12, 6)
DETACHING_SECONDS, DETACHING_CALLS = 0.25, 10
# What Nsight, rocprof and dynolog set in a process that they are attached to.
_OTHER_TRACERS = (
    "CUDA_INJECTION64_PATH",
    "NSYS_PROFILING_SESSION_ID",
    "ROCP_TOOL_LIBRARIES",
    "ROCP_TOOL_LIB",
    "KINETO_USE_DAEMON",
)
OWN_PROFILER = "the program uses a profiler of its own, and torch runs one at a time"
_C: Any = torch._C


def hazard(device: torch.device) -> str | None:
    """Why a profile of this device could harm the run, or would be empty. For the training thread."""
    if profiler_lease.is_used_by_program() or "ProfilerStep" in torch.autograd.profiler.KinetoStepTracker._step_dict:
        return OWN_PROFILER
    if not can_summon_this_thread():
        return "it could not be held to its limits, off the main thread and with Python's garbage collector disabled"
    if variable := next(filter(os.environ.get, _OTHER_TRACERS), None):
        return f"another tracer is attached ({variable} is set), and a device takes one at a time"
    if device.type.upper() not in {activity.name for activity in _C._autograd._supported_activities()}:
        return f"this build of torch cannot profile a device of type {device.type}"
    version = tuple(map(int, re.findall(r"\d+", torch.version.cuda or "")))  # empty on ROCm
    if device.type == "cuda" and () < version < SAFE_TEARDOWN_CUDA and TEARDOWN not in os.environ:
        return f"before CUDA 12.6 the tracer can crash as it detaches, or slow the run. Set {TEARDOWN} to 1 or 0"
    return None


@contextmanager
def _detaching() -> Iterator[None]:
    """Left attached, CUPTI slows every launch for the rest of the run."""
    was_chosen = TEARDOWN in os.environ
    os.environ.setdefault(TEARDOWN, "1")
    try:
        yield
    finally:
        if not was_chosen:
            del os.environ[TEARDOWN]


def _skip_destructors_at_exit() -> None:
    """Kineto's destructors wait for its threads, and so for ever for one that is gone or stuck.

    C's exit handlers run latest first, once Python has ended. These two flush C's files and keep the exit code.
    """
    with suppress(AttributeError, OSError, TypeError):  # only glibc has `on_exit`
        libc = ctypes.CDLL(None)
        libc.on_exit(libc._exit, None)
        libc["__cxa_atexit"](libc.fflush, None, None)


@cache
def _let_children_exit() -> None:
    """From its first use on, Kineto has a thread, which a forked child lacks."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=_skip_destructors_at_exit)


def _native_threads() -> set[int]:
    return {thread.id for thread in psutil.Process().threads()}


class Kineto:
    """A profile of one device. The thread that makes it prepares, starts and stops it."""

    def __init__(self, device: torch.device) -> None:
        self.lease = ProfilerLease(self._cancel)
        self._device = device
        on_device = None if device.type == "cpu" else device.type
        options: Any = torch.autograd.profiler.profile(use_kineto=True, record_shapes=True, use_device=on_device)
        self._config = options.config()
        self._activities = options.kineto_activities
        self._is_prepared = False

    def _on_device(self) -> AbstractContextManager[object]:
        """Torch waits for the current device, on which the process may have no context yet."""
        return nullcontext() if self._device.type == "cpu" else getattr(torch, self._device.type).device(self._device)

    def prepare(self) -> None:
        self.lease.run(self._prepare)

    def _prepare(self) -> None:
        _let_children_exit()
        with self._on_device(), _detaching():  # which also has it attach again
            try:
                self._is_prepared = True  # first, since an interrupt can follow the call
                _C._autograd._prepare_profiler(self._config, self._activities)
            except Exception as error:
                raise_if_from_signal_handler(error)
                self._is_prepared = False
                raise

    def start(self) -> None:
        self.lease.switch_on(self._enable)

    def _enable(self) -> None:
        _C._autograd._enable_profiler(self._config, self._activities)

    def stop(self, path: Path | None, detaches: bool = True) -> None:
        """Waits for the device, writes the trace if there is a path, and releases the lease. It may be called again.

        Detaching would race with another profile or a graph's capture that is about to begin.
        """
        try:
            results = self.lease.switch_off(lambda: self._disable(detaches))
        finally:
            self.lease.release(lambda: self._cancel(detaches))
        if results is not None and path is not None:
            results.save(str(path))

    def _disable(self, detaches: bool) -> Any:
        with self._on_device(), _detaching() if detaches else nullcontext():
            if self._device.type != "cpu":
                getattr(torch, self._device.type).synchronize()
            threads_before = _native_threads()
            try:
                self._is_prepared = False
                results = _C._autograd._disable_profiler()
            except Exception as error:
                raise_if_from_signal_handler(error)
                self._is_prepared = bool(_C._autograd._profiler_enabled())
                raise
            if detaches and self._device.type == "cuda":
                self._await_detaching(threads_before)
        return results

    @staticmethod
    def _await_detaching(threads_before: set[int]) -> None:
        """A thread of Kineto's detaches CUPTI within a later call of CUDA, and never ends if CUPTI reports none."""
        detaching = _native_threads() - threads_before
        for _ in range(DETACHING_CALLS):
            time.sleep(DETACHING_SECONDS / DETACHING_CALLS)
            torch.cuda.synchronize()
        if detaching & _native_threads():
            _skip_destructors_at_exit()

    def _cancel(self, detaches: bool = False) -> None:
        """Ends Kineto's trace by joining it and leaving, which any thread that has no profiler can do.

        Preparing another trace would end it too, but raises in torch 2.8.
        """
        if self._is_prepared and not _C._autograd._profiler_enabled():
            self._enable()
            self._disable(detaches)
