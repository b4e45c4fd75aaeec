"""Running torch's profiler over a few steps, on the training thread."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from time import perf_counter, sleep

import torch

from ...core.phases import PAUSE_PHASES
from ...runtime.errors import ErrorReporter
from ...runtime.memory import resident_bytes
from ...torch_compat import capabilities, kineto
from ...torch_compat.kineto import Kineto
from ...torch_compat.private_api import dynamo_skip_recursive, in_backward
from ..models.run_info import RunInfoBuilder
from ..timing.phase_tracker import PhaseTracker
from . import profile_memory
from .captured_graphs import CapturedGraphs
from .module_labels import ModuleLabels
from .open_step import OpenStep
from .profile_memory import ProfileMemory

MAX_SECONDS = 10.0  # of recording
MAX_PREPARED_SECONDS = 600.0  # before that, for the step in which the ranks wait for each other's set-up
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


class StepProfiler:
    """Carries out one order at a time, which any thread may place. It catches its own errors."""

    def __init__(
        self,
        step: OpenStep,
        phases: PhaseTracker,
        run: RunInfoBuilder,
        graphs: CapturedGraphs,
        roots: Callable[[], list[torch.nn.Module]],
        errors: ErrorReporter,
    ) -> None:
        self.order: ProfileOrder | None = None
        self.busy_until = 0.0  # the end of its own latest work, which is no delay of the run's
        self._step = step
        self._phases = phases
        self._run = run
        self._graphs = graphs
        self._roots = roots
        self._errors = errors
        self._labels = ModuleLabels(partial(errors.report, "profile"))
        self._kineto: Kineto | None = None
        self._memory: ProfileMemory | None = None  # while it records
        self._bytes_after_forward = 0
        self._steps_left = 0
        self._deadline = math.inf

    @property
    def device(self) -> torch.device:
        return self._run.devices[0] if self._run.devices else torch.device("cpu")

    @property
    def _is_recording(self) -> bool:
        return self._memory is not None

    def note_activations(self) -> None:
        """Just after a measured forward, as one of each kind and size is. On a CPU they must not pass for a record."""
        if self.device.type == "cpu":
            self._bytes_after_forward = max(self._bytes_after_forward, resident_bytes())

    @dynamo_skip_recursive
    def between_steps(self, steps_ended: int) -> None:
        order = self.order
        if order is None or steps_ended < order.after_step:
            return
        if self._kineto is None:
            self._attempt(self._begin, order)
        elif self._can_stop_here():
            self._attempt(self._advance, order)

    @dynamo_skip_recursive
    def within_step(self, state: str) -> None:
        """Ends a profile that is full, or that would otherwise hold an evaluation or a checkpoint."""
        order = self.order
        if order is None or not self._is_recording or not self._can_stop_here():
            return
        is_pause = state in PAUSE_PHASES and not order.is_retake
        if is_pause and self._steps_left == order.steps:
            self._attempt(self._retake, order)
        elif is_pause or self._is_over():
            self._attempt(self._finish, order)

    @dynamo_skip_recursive
    def cut_short(self, problem: str | None = None) -> None:
        """Without a problem, what has been recorded is kept."""
        order = self.order
        if order is not None and self._can_stop_here():
            order.problem = order.problem or problem
            self._attempt(self._finish, order)

    def close(self) -> None:
        self._deadline = -math.inf  # so the training thread is summoned, if this is another
        self.cut_short()
        order = self.order
        deadline = perf_counter() + CLOSING_SECONDS
        while order is not None and self._kineto is not None and perf_counter() < deadline:
            sleep(0.01)

    def _is_over(self) -> bool:
        """Any thread may ask."""
        profile, memory = self._kineto, self._memory
        if perf_counter() > self._deadline or (profile is not None and profile.lease.is_evicted):
            return True
        in_step = bool(self._step.forwards) or self._phases.current != "other"
        return memory is not None and memory.is_spent(in_step)

    def _can_stop_here(self) -> bool:
        """A summons can also come in the middle of the profiler's own work."""
        profile = self._kineto
        return profile is not None and profile.lease.can_end_here and self.busy_until != math.inf

    def _attempt(self, action: Callable[[ProfileOrder], None], order: ProfileOrder) -> None:
        try:
            self.busy_until = math.inf
            action(order)
        except BaseException as error:
            is_failure = isinstance(error, Exception)
            order.problem = f"torch's profiler failed: {error}" if is_failure else "it was interrupted"
            self._deadline = -math.inf
            with self._errors.guard("profile"):
                self._finish(order)
            if not is_failure:
                raise
            self._errors.report("profile", error)
        finally:
            self.busy_until = 0.0  # first, since an interrupt can follow any call
            self.busy_until = perf_counter()

    def _hazard(self) -> str | None:
        if not capabilities.has("profile"):
            return f"this torch is not supported: {capabilities.turned_off()['profile']}"
        if self._graphs.any_seen:
            return USES_GRAPHS
        if in_backward():
            return "the run's steps end inside backward, where a profiler cannot start"
        if not profile_memory.has_room():
            return "the host has too little memory free"
        return kineto.hazard(self.device)

    def _begin(self, order: ProfileOrder) -> None:
        order.problem = self._hazard()
        if order.problem is not None:
            self._finish(order)
            return
        self._steps_left = order.steps
        self._deadline = perf_counter() + MAX_PREPARED_SECONDS
        self._kineto = profile = Kineto(self.device)
        if not profile.lease.take():  # another thread's audit has it, so this begins a step later
            self._kineto = None
            return
        profile.lease.keep_until(self._is_over, self.cut_short)
        self._step.is_profiled = True
        profile.prepare()
        if not self._run.distributed:  # or else one step goes by, in which the ranks wait for each other's set-up
            self._start(profile)

    def _start(self, profile: Kineto) -> None:
        self._memory = ProfileMemory(self._bytes_after_forward)
        self._deadline = perf_counter() + MAX_SECONDS
        self._labels.begin(self._roots())
        profile.start()

    def _advance(self, order: ProfileOrder) -> None:
        self._step.is_profiled = True
        if self._is_recording:
            self._steps_left -= 1
        if self._steps_left <= 0 or self._is_over():
            self._finish(order)
        elif self._kineto is not None and not self._is_recording:
            self._start(self._kineto)

    def _retake(self, order: ProfileOrder) -> None:
        order.is_retake = True
        self._stop(None, detaches=False)

    def _finish(self, order: ProfileOrder) -> None:
        if self._kineto is not None and self._kineto.lease.is_evicted:
            order.problem = "the program started a profiler of its own"
        elif not self._is_recording:
            order.problem = order.problem or "no step came in time"
        self._stop(None if order.problem else order.path, detaches=order.problem != USES_GRAPHS)
        self.order = None
        order.is_over = True

    def _stop(self, path: Path | None, detaches: bool) -> None:
        self._labels.end()
        if self._kineto is not None:
            self._step.is_profiled = True
            self._kineto.stop(path, detaches)
        self._kineto = None
        self._memory = None
