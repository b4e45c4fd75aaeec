"""Torch's own record of the operators that a thread runs, with the shapes of their tensors.

It uses the legacy profiler, which is torch's operator observer and no more. Kineto would empty a user's profiler that
is warming up, and sets up CUPTI. `ExecutionTraceObserver` crashes the process on a sparse tensor.
"""

from contextlib import AbstractContextManager
from typing import Any

import torch

from .profiler_lease import ProfilerLease, observe_operators

_C: Any = torch._C
_BACKWARD_SCOPE = 1


def labelled(name: str) -> AbstractContextManager[None]:
    """A range of that name in the log, around the block's operators."""
    label: AbstractContextManager[None] = _C._profiler._RecordFunctionFast(name)
    return label


class Operator:
    """One operator, autograd node or labelled range, with those that ran inside it."""

    __slots__ = ("_event", "children", "name")

    def __init__(self, event: Any) -> None:
        self._event = event
        self.name: str = event.name()
        self.children: list[Operator] = []

    @property
    def shapes(self) -> list[tuple[int, ...]]:
        """One for each argument; empty for one that is no tensor."""
        return list(map(tuple, self._event.shapes()))

    @property
    def node_number(self) -> int:
        """Of the node that it is, or may make; -1 if gradients were off."""
        return int(self._event.sequence_nr())

    @property
    def is_backward_node(self) -> bool:
        return bool(self._event.scope() == _BACKWARD_SCOPE)

    @property
    def forward_thread(self) -> int:
        return int(self._event.fwd_thread_id())


class OperatorLog:
    """One stretch of recording. It is started and stopped by one thread, and follows backward onto autograd's."""

    def __init__(self) -> None:
        self.is_whole = True  # nothing has been left out
        self.thread = 0  # as torch numbers them, known once it has stopped
        self.lease = ProfilerLease(self.give_up)

    def start(self) -> bool:
        """Returns whether the profiler was free."""
        if not self.lease.take():
            self.is_whole = False
            return False
        profiler = _C._profiler
        with_shapes_alone = (True, False, False, False, False)
        config = profiler.ProfilerConfig(profiler.ProfilerState.CPU, *with_shapes_alone, profiler._ExperimentalConfig())
        self.lease.switch_on(lambda: _C._autograd._enable_profiler_legacy(config))
        return True

    @property
    def _is_recording(self) -> bool:
        """If not, a profiler that this thread has is the program's own."""
        return self.lease.is_on and not self.lease.is_evicted

    def pause(self) -> None:
        """On the thread that asks."""
        if self._is_recording:
            observe_operators(False)

    def resume(self) -> None:
        observe_operators(self.is_whole or not self._is_recording)

    def give_up(self) -> None:
        if self.is_whole and self.lease.is_own_thread:
            self.pause()
        self.is_whole = False

    def stop(self) -> list[list[Any]]:
        """It may be called more than once. Returns each thread's events, for `operators`."""
        try:
            return (self.lease.switch_off(_C._autograd._disable_profiler_legacy) if self.is_whole else None) or []
        finally:
            self.lease.release()

    def operators(self, threads: list[list[Any]]) -> list[Operator]:
        """The outermost ones, in order for each thread."""
        outermost: list[Operator] = []
        for events in threads:
            running: list[Operator] = []
            handles: list[float] = []
            for event in events:
                if (kind := event.kind()) == "push" and not event.is_async():
                    (running[-1].children if running else outermost).append(operator := Operator(event))
                    running.append(operator)
                    handles.append(event.handle())
                elif kind == "pop" and (handle := event.handle()) in handles:
                    del running[(depth := handles.index(handle)) :], handles[depth:]
                elif kind == "mark":
                    self.thread = event.thread_id()
        return outermost
