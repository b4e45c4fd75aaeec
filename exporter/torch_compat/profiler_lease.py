"""The one owner of torch's profiler. The audit and the profile each use it through a lease.

Torch keeps the profiler's state for each thread, and only that thread can switch it off. Backward runs on copies of
that state. Kineto, behind it, is one for the whole process. So there is one lease at a time, and it ends whenever
the program starts a profiler of its own, on any thread.
"""

import os
import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from ..runtime.signals import ignoring
from ..runtime.summons import Summons
from .patcher import Patcher
from .private_api import dynamo_skip_frame, dynamo_skip_recursive, in_backward

T = TypeVar("T")
LOOK_SECONDS = 0.02
_STARTS_A_PROFILER = ("_prepare_profiler", "_enable_profiler", "_enable_profiler_legacy")

_lease: "ProfilerLease | None" = None
_left_by_parent: list[Callable[[], None]] = []  # in a forked child, what ends the rest of the parent's lease
# Held around each switch of the profiler, so that the program's own start never overlaps one of the agent's.
_switching = threading.RLock()

# Dynamo may be on where the summoned thread is.
dynamo_skip_recursive(Summons.__bool__)
dynamo_skip_recursive(Summons.on_collection)


def is_used_by_program() -> bool:
    if torch.autograd.profiler._is_profiler_enabled:
        return True
    return bool(torch._C._autograd._profiler_enabled()) and not (_lease is not None and _lease.is_own_thread)


def is_free() -> bool:
    return _lease is None and not is_used_by_program()


def observe_operators(on: bool) -> None:
    """Pauses or resumes whatever profiler this thread has."""
    torch._C._autograd._enable_record_function(on)


class _ThreadLife:
    """An object in one thread's own storage, which is freed on that thread as it ends."""


class ProfilerLease:
    """One use of the profiler by the thread that makes it: `take`, `switch_on`, perhaps `switch_off`, and `release`.

    `on_eviction` is called on the program's thread, just before that starts a profiler of its own.
    """

    def __init__(self, on_eviction: Callable[[], None]) -> None:
        self.is_on = False  # on its thread
        self.is_evicted = False
        self._on_eviction = on_eviction
        self._thread = threading.get_ident()
        self._patches = Patcher()
        self._left_a_callback = False
        self._is_released = False
        self._summons: Summons | None = None
        self._storage = threading.local()
        self._at_thread_end: weakref.finalize[[], _ThreadLife] | None = None

    @property
    def is_own_thread(self) -> bool:
        return threading.get_ident() == self._thread

    @property
    def can_end_here(self) -> bool:
        return self.is_own_thread and not in_backward()

    def take(self) -> bool:
        """Returns whether the profiler was free. It never waits, unless the program is starting its own just now."""
        global _lease
        if _lease is not None:
            return False
        with _switching:
            if not (self.can_end_here and is_free()):
                return False
            _lease = self
            # Each module of the package has bound these functions under its own name.
            for name in [name for name in list(sys.modules) if name.startswith("torch.autograd")]:
                for function in _STARTS_A_PROFILER:
                    self._patches.wrap_if_present(sys.modules.get(name), function, _giving_way)
            return True

    def run(self, action: Callable[[], T]) -> T | None:
        """Calls `action`, unless the program has taken the profiler, which it cannot do meanwhile."""
        with _switching:
            return None if self.is_evicted or _lease is not self else action()

    def switch_on(self, enable: Callable[[], object]) -> None:
        def switch() -> None:
            self.is_on = True
            enable()

        self.run(switch)

    def switch_off(self, disable: Callable[[], T]) -> T | None:
        """Returns what `disable` does, or None if there is no record to be had."""

        def switch() -> T | None:
            if not (self.is_on and self.can_end_here and torch._C._autograd._profiler_enabled()):
                return None
            observe_operators(True)
            return disable()

        return self.run(switch)

    def keep_until(self, is_over: Callable[[], bool], end: Callable[[], None]) -> None:
        """Has the lease's own thread call `end` once `is_over()`, wherever it is then, and before it ends.

        A process whose thread has ended with the profiler on crashes as it exits. `end` must release the lease,
        and `is_over` must hold once the lease is evicted.
        """

        def end_if_still_over() -> None:
            with ignoring(Exception):  # this runs in the middle of the program's own code
                if is_over():  # memory may have risen only for the length of one operator
                    end()

        self._summons = summons = Summons(end_if_still_over)
        self._storage.life = _ThreadLife()
        self._at_thread_end = weakref.finalize(self._storage.life, end)  # also at the process's exit

        def watch() -> None:
            pause = threading.Event()
            while not self._is_released:
                if is_over():
                    summons.deliver()
                pause.wait(LOOK_SECONDS)

        threading.Thread(target=watch, name="mfu-exporter-profile", daemon=True).start()

    def release(self, last: Callable[[], object] = bool) -> None:
        """Drops whatever is still being recorded. It may be called again, and does nothing where it cannot end.

        `last` is then called, unless the program has taken the profiler.
        """
        if _lease is self and self.can_end_here:
            with _switching:
                self._drop_record()
                try:
                    self.run(last)
                finally:
                    self._forget()

    def _forget(self) -> None:
        global _lease
        self._patches.undo()
        if self._summons is not None:
            self._summons.withdraw()
        if self._at_thread_end is not None:
            self._at_thread_end.detach()
        self._is_released = True
        _lease = None

    def _drop_record(self) -> None:
        """Takes the lease's state off this thread, or off the copy that backward runs on, and tells Kineto nothing.

        The legacy profiler's switch does that for either kind of state, if it is told to gather no events.
        """
        autograd = torch._C._autograd
        if not self.is_on:
            return
        observe_operators(True)  # a pause outlasts the profiler
        if autograd._profiler_enabled():
            autograd._disable_profiler_legacy(autograd._ProfilerDisableOptions(True, False))  # type: ignore[attr-defined,call-arg]
            # A state removes its callback once. If that was from a copy, every other holder still has it.
            if self._left_a_callback:
                autograd._clear_callbacks()  # type: ignore[attr-defined]
            self._left_a_callback |= in_backward()
        if self.can_end_here:
            self.is_on = False

    def _evict(self) -> None:
        if self.is_own_thread or in_backward():
            self._drop_record()
        if not self.is_evicted:
            self.is_evicted = True
            self._on_eviction()


@dynamo_skip_recursive
def _make_way() -> None:
    with _switching, ignoring(Exception):  # the program's own start would then say what is wrong
        while _left_by_parent:
            _left_by_parent.pop()()
        if _lease is not None:
            _lease._evict()


def _giving_way(original: Callable[..., Any]) -> Callable[..., Any]:
    @dynamo_skip_frame
    def start_profiler(*args: Any, **kwargs: Any) -> Any:
        _make_way()
        return original(*args, **kwargs)

    return start_profiler


def _forget_in_child() -> None:
    """A forked child, such as a loader's worker, would otherwise record for as long as it lives."""
    global _switching
    _switching = threading.RLock()
    if (lease := _lease) is not None:
        if lease.is_own_thread:
            lease._drop_record()
        # Kineto's part may call the device's driver, so it waits until the child wants a profiler. Most never do.
        _left_by_parent.append(lease._on_eviction)
        lease._patches = Patcher()  # so the wrappers stay
        lease._forget()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_in_child)
