"""Running torch's profiler over a few steps, on the training thread."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from time import perf_counter, sleep

import psutil
import torch

from ...core.phases import PAUSE_PHASES
from ...runtime.errors import ErrorReporter
from ...torch_compat import kineto
from ...torch_compat.kineto import Kineto
from ...torch_compat.private_api import dynamo_skip_recursive
from ..models.run_info import RunInfoBuilder
from .captured_graphs import CapturedGraphs
from .open_step import OpenStep
from .profiler_thread import ProfilerThread

MAX_SECONDS = 10.0  # of recording
MAX_BYTES = 2**27  # by which it may grow the process. Writing the trace takes about four times as much
CLOSING_SECONDS = 3.0  # that another thread waits for the training thread to stop it
USES_GRAPHS = "the program uses CUDA graphs, with which the profiler can hang or crash"


@dataclass
class ProfileOrder:
    """One profile to be taken. The profiler sets `is_over`, once it has written the trace or met a problem."""

    steps: int
    after_step: int
    path: Path
    is_over: bool = False
    problem: str | None = None
    is_retake: bool = False  # since a pause came in its first step. If one does again, the steps are all like that


def _resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


class StepProfiler:
    """Carries out one order at a time, which any thread may place. It catches its own errors."""

    def __init__(self, step: OpenStep, run: RunInfoBuilder, graphs: CapturedGraphs, errors: ErrorReporter) -> None:
        self.order: ProfileOrder | None = None
        self.busy_until = 0.0  # the end of its own latest work, which is no delay of the run's
        self._step, self._run, self._graphs, self._errors = step, run, graphs, errors
        self._kineto: Kineto | None = None
        self._thread: ProfilerThread | None = None
        self._steps_left = 0
        self._deadline = self._most_bytes = math.inf

    @property
    def device(self) -> torch.device:
        return self._run.devices[0] if self._run.devices else torch.device("cpu")

    @dynamo_skip_recursive
    def between_steps(self, steps_ended: int) -> None:
        if (order := self.order) is None or steps_ended < order.after_step:
            return
        if self._kineto is None:
            self._attempt(self._begin, order)
        elif self._is_own_thread():
            self._step.is_profiled = True
            self._steps_left -= self._kineto.is_recording
            self._attempt(self._advance, order)

    @dynamo_skip_recursive
    def within_step(self, state: str) -> None:
        """Ends a profile that is full, or that would otherwise hold an evaluation or a checkpoint."""
        if (order := self.order) is None or self._kineto is None or not self._kineto.is_recording:
            return
        is_pause = state in PAUSE_PHASES and not order.is_retake
        if is_pause and self._steps_left == order.steps and self._is_own_thread():
            self._attempt(self._retake, order)
        elif is_pause or self._is_full():
            self.cut_short(None)

    @dynamo_skip_recursive
    def cut_short(self, problem: str | None) -> None:
        """Without a problem, what has been recorded is kept."""
        if (order := self.order) is not None and self._kineto is not None and self._is_own_thread():
            order.problem = problem if problem or self._kineto.is_recording else "the run ended first"
            self._attempt(self._finish, order)

    def close(self) -> None:
        self.cut_short(None)
        if (order := self.order) is not None and (thread := self._thread) is not None:
            thread.summon()
            deadline = perf_counter() + CLOSING_SECONDS
            while not order.is_over and perf_counter() < deadline:
                sleep(0.01)

    def abandon(self) -> None:
        if (profile := self._release()) is not None:
            profile.abandon()

    def _release(self) -> Kineto | None:
        profile, thread, self._kineto, self._thread = self._kineto, self._thread, None, None
        if thread is not None:
            thread.release()
        return profile

    def _is_full(self) -> bool:
        return perf_counter() > self._deadline or _resident_bytes() > self._most_bytes

    def _is_own_thread(self) -> bool:
        return (thread := self._thread) is not None and thread.is_current

    def _attempt(self, action: Callable[[ProfileOrder], None], order: ProfileOrder) -> None:
        try:
            self.busy_until = math.inf
            action(order)
        except Exception as error:
            self._errors.report("profile", error)
            order.problem = f"torch's profiler failed: {error}"
            with self._errors.guard("profile"):
                self._finish(order)
        finally:
            self.busy_until = perf_counter()

    def _begin(self, order: ProfileOrder) -> None:
        self._thread, self._steps_left = ProfilerThread(lambda: self.cut_short(None)), order.steps
        if self._graphs.any_seen:
            order.problem = USES_GRAPHS
        elif not self._is_own_thread():
            order.problem = "the run's steps end inside backward, where a profiler cannot start"
        else:
            order.problem = kineto.hazard(self.device)
        if order.problem is not None:
            self._finish(order)
            return
        self._step.is_profiled = True
        profile = Kineto(self.device, lambda: self.cut_short("the program started a profiler of its own"))
        profile.prepare()
        self._kineto = profile
        if not self._run.distributed:  # or else one step goes by, in which the ranks wait for each other's set-up
            self._advance(order)

    def _advance(self, order: ProfileOrder) -> None:
        if self._kineto is not None and not self._kineto.is_recording:
            self._kineto.start()
            self._deadline, self._most_bytes = perf_counter() + MAX_SECONDS, _resident_bytes() + MAX_BYTES
        elif self._steps_left <= 0 or self._is_full():
            self._finish(order)

    def _retake(self, order: ProfileOrder) -> None:
        order.is_retake = True
        if (profile := self._release()) is not None:
            profile.stop(None)

    def _finish(self, order: ProfileOrder) -> None:
        try:
            if (profile := self._release()) is not None:
                profile.stop(None if order.problem else order.path)
        finally:
            self.order, order.is_over = None, True
