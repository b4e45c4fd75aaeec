"""Telling whether anything works for a thread that makes no steps."""

import os
import threading
import traceback
from collections import deque
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from time import thread_time, time
from types import FrameType
from typing import NamedTuple

from ..core.stall import AWAITING_DEVICE, AWAITING_RANKS, LoaderWait
from ..runtime import usage
from ..runtime.frames import of_other_threads
from ..torch_compat.loader_workers import loader_wait
from .stacks import StackSample

# Polling, heartbeats and loggers stay below these rates.
LEAST_CPU_SHARE = 0.05
LEAST_BYTES_PER_SECOND = 10_000
LEAST_BYSTANDER_BYTES_PER_SECOND = 100_000  # of other threads and older processes, such as monitors that read /proc
LEAST_FAULTS_PER_SECOND = 100
READING_SHARE = 0.0004  # of a core, that reading the counters may take
MAX_PLACES = 1024
_AGENT_THREADS = "mfu-exporter"  # how their names begin
_COLLECTIVES = "distributed_c10d.py"
_MODULES = "torch.nn.modules.module"
_PROMPTS = {("pdb.py", "interaction"), ("code.py", "interact"), ("pydevd.py", "do_wait_suspend")}


def _is_in_new_call(stack: list[tuple[FrameType, int]]) -> bool:
    """Keeping a frame would keep its tensors, so it is marked instead, by a flag that only a debugger's steps read."""
    call = next((frame for frame, _ in stack if frame.f_globals.get("__name__") == _MODULES), None)
    if call is None or not call.f_trace_lines:
        return False
    call.f_trace_lines = False
    return True


@dataclass(frozen=True)
class Look:
    """Where a quiet thread is."""

    thread: int
    sample: StackSample
    has_device: bool
    place: int  # the hash of every line on its stack
    is_in_debugger: bool
    is_in_new_call: bool  # of a module, which no earlier look has seen
    loader: LoaderWait | None
    collectives: dict[str, int]
    is_in_model: bool = False

    @classmethod
    def at(cls, thread: int, sample: StackSample, has_device: bool, collectives: dict[str, int]) -> "Look":
        top = of_other_threads().get(thread)
        stack = list(traceback.walk_stack(top)) if top else []
        lines = tuple((os.path.basename(frame.f_code.co_filename), frame.f_code.co_name, line) for frame, line in stack)
        place = hash((sample.own, sample.library, lines))
        if any(file == _COLLECTIVES for file, *_ in lines):  # as in a rendezvous, whose innermost frames are elsewhere
            sample = sample._replace(activity=AWAITING_RANKS)
        is_in_debugger = any(line[:2] in _PROMPTS for line in lines)
        loader = loader_wait(frame for frame, _ in stack)
        is_in_model = any(frame.f_globals.get("__name__") in (_MODULES, "torch.autograd") for frame, _ in stack)
        is_new = _is_in_new_call(stack)
        return cls(thread, sample, has_device, place, is_in_debugger, is_new, loader, collectives, is_in_model)


class _Count(NamedTuple):
    """A counter that work makes grow."""

    name: Hashable
    value: float
    least_rate: float


class SignsOfLife:
    """What has moved in one quiet time. Work is what keeps a counter at its least rate over `window_seconds`."""

    def __init__(self, window_seconds: float, quiet_seconds: float) -> None:
        self._window_seconds = window_seconds
        self._places: set[int] = set()
        self._collectives: dict[str, int] | None = None
        self._began = time() - quiet_seconds
        self._readings: deque[tuple[float, dict[Hashable, float]]] = deque()  # since the last that showed work
        self._read_at = 0.0
        usage.main_thread_has_run_python()

    def show_life(self, now: float, look: Look) -> bool:
        has_moved = self._has_moved(look)
        return has_moved or look.is_in_debugger or (now >= self._read_at and self._has_worked(now, look))

    def _has_moved(self, look: Look) -> bool:
        """A loop that polls soon comes to no line that is new."""
        has_moved = self._collectives is not None and (
            look.collectives != self._collectives or look.is_in_new_call or look.place not in self._places
        )
        if len(self._places) >= MAX_PLACES:
            self._places.clear()
        self._places.add(look.place)
        self._collectives = look.collectives
        return has_moved

    def _has_worked(self, now: float, look: Look) -> bool:
        has_run_python = look.thread == threading.main_thread().ident and usage.main_thread_has_run_python()
        if has_run_python and self._readings and look.sample.activity == AWAITING_DEVICE:
            return True  # the device answers, so this is another wait than the last
        while self._readings and self._readings[0][0] < now - self._window_seconds:
            self._readings.popleft()
        began, has_worked = thread_time(), False
        values: dict[Hashable, float] = {}
        for count in self._counts(look, has_run_python):
            values[count.name] = count.value
            if has_worked := self._has_grown(count):
                self._readings.clear()
                break
        self._readings.append((now, values))
        self._read_at = now + min((thread_time() - began) / READING_SHARE, self._window_seconds / 3)
        return has_worked

    def _has_grown(self, count: _Count) -> bool:
        oldest = next((values[count.name] for _, values in self._readings if count.name in values), count.value)
        return count.value - oldest >= count.least_rate * self._window_seconds

    def _counts(self, look: Look, has_run_python: bool) -> Iterator[_Count]:
        """The cheapest first, since the reading ends at the first that has grown."""
        if look.sample.activity != AWAITING_RANKS:
            yield from self._counts_of_threads(look, has_run_python)
            yield from self._counts_of_children(look)
        for descriptor, moved_bytes in usage.connection_bytes():
            yield _Count(("connection", descriptor), moved_bytes, LEAST_BYTES_PER_SECOND)

    def _counts_of_threads(self, look: Look, has_run_python: bool) -> Iterator[_Count]:
        """Native code spins while it waits for a device or for NCCL. So there, only new memory shows that it works."""
        threads = [each for each in threading.enumerate() if not isinstance(each, threading._DummyThread)]
        agents = [each for each in threads if each.name.startswith(_AGENT_THREADS)]
        for thread in sorted(set(threads) - set(agents), key=lambda each: each.ident != look.thread):
            used, is_training = usage.of_thread(thread), thread.ident == look.thread
            if has_run_python or not (is_training and look.has_device):
                yield _Count(("cpu", thread), used.cpu_seconds, LEAST_CPU_SHARE)
            if is_training:
                yield _Count("training io", used.io_bytes, LEAST_BYTES_PER_SECOND)
        used = usage.of_process(os.getpid()).without(map(usage.of_thread, agents))
        if not look.has_device or (has_run_python and not usage.HAS_PROC):
            yield _Count("cpu", used.cpu_seconds, LEAST_CPU_SHARE)
        elif look.sample.activity != AWAITING_DEVICE:
            yield _Count("faults", used.page_faults, LEAST_FAULTS_PER_SECOND)
        yield _Count("io", used.io_bytes, LEAST_BYSTANDER_BYTES_PER_SECOND)

    def _counts_of_children(self, look: Look) -> Iterator[_Count]:
        for pid in usage.descendants():
            used = usage.of_process(pid)
            yield _Count(("cpu", pid), used.cpu_seconds, LEAST_CPU_SHARE)
            is_awaited = pid == (look.loader or {}).get("pid") or usage.has_begun_since(pid, self._began)
            least_rate = LEAST_BYTES_PER_SECOND if is_awaited else LEAST_BYSTANDER_BYTES_PER_SECOND
            yield _Count(("io", pid), used.io_bytes, least_rate)
