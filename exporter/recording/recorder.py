"""The training thread's way into the agent."""

import threading
import weakref
from collections.abc import Callable
from threading import get_ident
from typing import Any

from torch import Tensor, nn

from ..accounting.accountant import Accountant
from ..adapters.interface import (
    Args,
    GivesModels,
    HandsOffWork,
    InPhase,
    Kwargs,
    RunsForward,
)
from ..core.phases import INFERENCE_PHASES
from ..core.records import StepRecord
from ..counting.audit.auditor import Auditor
from ..devices.allocator import AllocatorWatch
from ..devices.hardware import HardwareLookup
from ..introspection import libraries
from ..runtime.errors import ErrorReporter
from ..settings import Settings
from ..torch_compat import autograd_graph, capabilities, private_api
from ..torch_compat.private_api import dynamo_skip_recursive
from .events import compiled_update
from .events.compiled_function import CompiledFunctionWatcher
from .events.forward import ForwardRecorder, ForwardToken
from .events.graph_replays import GraphRecorder
from .events.loss_checks import LossChecker
from .events.losses import LossRecorder
from .events.marked_steps import MarkedStepRecorder
from .events.trainings import TrainingRecorder
from .events.updates import UpdateRecorder
from .models.job_setup import JobSetup
from .models.lead_optimizer import in_groups
from .models.model_registry import ModelRegistry
from .models.run_info import RunInfoBuilder
from .steps.backlog import MAX_QUEUED_MARKS, Backlog
from .steps.captured_graphs import CapturedGraphs
from .steps.memory_trail import MemoryTrail
from .steps.open_step import OpenStep
from .steps.step_boundary import StepBoundary
from .steps.step_profiler import StepProfiler
from .timing.phase_tracker import PhaseToken, PhaseTracker
from .timing.sampling import Sampler
from .timing.wait_tracker import WaitTracker

ALLOCATOR_SECONDS = 0.1  # between looks, each of which takes some tens of microseconds


class Recorder:
    """Takes the events that the wrappers see, and passes each to the part that owns its state.

    It is also the error boundary: no error of the agent's own gets out of its methods, or those of `updates`, `graphs`,
    `marked_steps` and `trainings`, or those of `losses` that begin with `on_`. Those that run on every step use a plain
    `try`, which is free.
    """

    def __init__(
        self,
        accountant: Accountant,
        settings: Settings,
        errors: ErrorReporter,
        world_size: Callable[[], int],
        wrap_class: Callable[[type], None],
        follow_events: Callable[[bool], None],
        on_hardware: Callable[[HardwareLookup], None],
    ) -> None:
        self._accountant = accountant
        self._errors = errors
        self._sampler = Sampler()
        self._step = OpenStep(self._sampler, errors)
        self.phases = PhaseTracker(accountant.marks, self._sampler)
        self.waits = WaitTracker(self.phases, self._sampler.waits, follow_events)
        self._run = RunInfoBuilder(settings, errors, world_size, self.phases.time_with, on_hardware)
        self._backlog = Backlog(accountant, self.phases, self._run)
        self.auditor = Auditor(settings.audit and capabilities.has("audit"), errors)
        self.models = ModelRegistry(self._run, settings, errors, self.auditor, wrap_class)
        self.setup = JobSetup(self.models, errors, settings.locations)
        self.captured = graphs = CapturedGraphs()
        self.losses = losses = LossRecorder(self._step, self.phases, graphs, self._run, self._sampler.loss, errors)
        self.boundary = StepBoundary(self._step, self.models, errors, self._on_step_end, self._on_new_model)
        self.trainings = TrainingRecorder(accountant, self._step, self.phases, self.boundary, errors)
        self.checks = checks = LossChecker(self._step, self.phases, losses, self.trainings, self._run, graphs, errors)
        self.forward = ForwardRecorder(
            self.models, self.phases, self._step, losses, checks, graphs, self.auditor, errors
        )
        self.functions = CompiledFunctionWatcher(self.forward, self.models, self.phases, errors)
        self.updates = UpdateRecorder(self._step, self.phases, self.forward, self.boundary, checks, graphs, errors)
        self.profiler = StepProfiler(self._step, self.phases, self._run, graphs, self.models.roots, errors)
        self.graphs = GraphRecorder(
            graphs,
            self._step,
            self.phases,
            self.waits,
            self.forward,
            self.models,
            self.boundary,
            self._run,
            self.profiler,
            errors,
        )
        self.marked_steps = MarkedStepRecorder(self.phases, self.models, self.boundary, self._backlog, errors)
        self.allocator = AllocatorWatch()
        self.memory = MemoryTrail()
        self.idle_reason: str | None = None  # why no step has ended, if there is more to say than that it is early
        self.last_step_ended_at: float | None = None  # on the host's monotonic clock
        self._knows_nodes = capabilities.has("nodes")
        self._sees_compiled_code = capabilities.has("compiled")
        self._seeks_forward = True  # among compiled functions
        self._on_backward_tail = _weakly(self._enter_backward_tail)
        self._in_backward_tail = False
        self._allocator_read_at = 0.0

    def flush(self) -> None:
        """Hands on what the device has finished, if this is the thread that may ask it."""
        if get_ident() == self.phases.thread:
            self.phases.timeline.poll()
            self.allocator.read(self._run.devices)

    def close(self) -> None:
        try:
            self.profiler.close()
            if get_ident() not in self.forward.threads:
                self.auditor.stop_stray_log()
            if all(thread.ident != self.phases.thread for thread in threading.enumerate()):
                self.phases.claim_thread()  # so that the steps which that thread left on the device are not lost
            self.flush()
            self.checks.close()
            if not self.checks.explains_missing_updates():
                self.boundary.warn_if_no_step_was_seen()
        finally:
            self.captured.clear()
            self.phases.timeline.close()
            self.models.clear()

    def _on_step_end(self, step: StepRecord) -> None:
        step.waits_timed = self.waits.end_step() and not step.run_info.hides_waits
        began = self.last_step_ended_at
        self.checks.end_step(step.losses)
        now = self.phases.end_step(step)
        self.last_step_ended_at = now
        self._sampler.plan(self.boundary.steps_ended, 0.0 if began is None else now - began)
        if self.trainings.judge.streak is not None:
            self._sampler.loss.on = True
        self.waits.begin_step()
        self._seeks_forward = not self._step.saw_model_call or self.functions.running is not None
        if self._seeks_forward or self.updates.compiled.is_wanted:
            self.look_for_compiled_functions()
        else:
            self.functions.rest()
        if self.auditor.end_step(self.boundary.steps_ended):
            self.models.recheck()
        if now - self._allocator_read_at > ALLOCATOR_SECONDS or self.boundary.steps_ended >= self.memory.next_step:
            self._allocator_read_at = now
            holdings = self.allocator.read(self._run.devices)
            self.memory.look(self.boundary.steps_ended, now, holdings, not self.captured.any_capture)
            self.setup.after_step(self.boundary.lead, now)
        self._backlog.after_step(step, now)
        if self.profiler.order is not None:
            self.profiler.between_steps(self.boundary.steps_ended)

    def _on_new_model(self) -> None:
        self.trainings.on_new_model()

    @dynamo_skip_recursive
    def begin_profile_if_between_steps(self) -> None:
        is_idle = get_ident() == self.phases.thread and self.phases.current == "other" and not self.forward.threads
        if is_idle and self.boundary.steps_ended and not (self._step.forwards or self._step.backwards):
            self.profiler.between_steps(self.boundary.steps_ended)

    # Forward

    @dynamo_skip_recursive
    def new_forward(self, module: nn.Module, args: Args, kwargs: Kwargs, compiling: object) -> ForwardToken:
        return ForwardToken(module, args, kwargs, bool(compiling), self.models.tracked[id(module)])

    @dynamo_skip_recursive
    def enter_forward(self, token: ForwardToken, is_own_call: bool = True) -> None:
        try:
            if compiled_update.optimizer is not None:
                self.updates.see_compiled()
            if self.functions.running is not None:
                self.functions.give_way()
            if not (is_own_call and token.tracked.is_training_module and libraries.redirects_call(token.module)):
                self.forward.enter(token)
                if token.call is not None:
                    self.memory.note_batch(token.call.inputs, self._step.number, token.in_eval_mode)
        except Exception as error:
            self._step.mark_incomplete()
            self._errors.report("capture", error)

    @dynamo_skip_recursive
    def leave_forward(self, token: ForwardToken, output: Any, returned: bool) -> None:
        try:
            recorded = token.previous_phase is not None
            self.forward.leave(token, output, returned)
            if token.measurement is not None:
                self.profiler.note_activations()
            if recorded and (
                token.call is None or token.in_eval_mode or len(self._accountant.marks) > MAX_QUEUED_MARKS
            ):
                self._backlog.keep_short()
                if self.profiler.order is not None:
                    self.profiler.within_step(self.phases.state)
        except Exception as error:
            self._step.mark_incomplete()
            self._errors.report("capture", error)

    @dynamo_skip_recursive
    def forward_run_by(self, role: RunsForward, args: Args, kwargs: Kwargs) -> ForwardToken | None:
        with self._errors.guard("capture"):
            found = role.find(args, kwargs)
            if found is not None and id(found[0]) in self.models.tracked and get_ident() not in self.forward.threads:
                return self.new_forward(found[0], found[1], {}, compiling=True)
        return None

    @dynamo_skip_recursive
    def on_trainer_models(self, role: GivesModels, trainer: Any) -> None:
        with self._errors.guard("discovery"):
            self.models.find([each for model in role.find(trainer) for each in model.parameters()], whole_heap=True)

    def look_for_compiled_functions(self) -> None:
        if self.auditor.enabled and self._sees_compiled_code:
            self.functions.look(self._on_dynamo_switch)

    @dynamo_skip_recursive
    def _on_dynamo_switch(self, on: bool) -> None:
        try:
            if self.updates.compiled.is_wanted:
                self.updates.compiled.on_switch(on)
            is_blind = on and not self._step.sees_model_call and get_ident() not in self.forward.threads
            if (is_blind and self._seeks_forward) or self.functions.running is not None:
                if compiled_update.optimizer is not None:
                    self.updates.see_compiled()
                self.functions.on_switch(on)
        except Exception as error:
            self._step.mark_incomplete()
            self._errors.report("capture", error)

    # Backward

    @dynamo_skip_recursive
    def enter_backward(self, roots: Any, makes_graph: bool) -> str | None:
        """Returns the phase to go back to, or None if this backward is part of something else."""
        try:
            phases = self.phases
            if makes_graph:
                self.auditor.note_graph_making()
            if self.functions.running is not None:
                self.functions.on_backward(makes_graph)
            thread = get_ident()
            if thread in self.forward.threads:
                if not makes_graph:
                    self.forward.ran_backward.add(thread)
                return None
            if phases.enclosing in INFERENCE_PHASES:
                return None
            is_outermost = phases.current != "backward" and thread == phases.thread
            if is_outermost and compiled_update.optimizer is not None:
                self.updates.see_compiled()
                if self.boundary.steps_ended == 1:
                    self._step.mark_incomplete()  # its forward ran before the model was found
            if self._step.losses.left_gradients and is_outermost and not self.boundary.lead_has_gradients():
                self._step.losses.drop_earlier_backwards()
            nodes = autograd_graph.nodes_of(roots) if self._knows_nodes and type(roots) is tuple else None
            if self.captured.capture is None:
                self._step.bill_reached(nodes)
            else:
                self.captured.note_backward(nodes)
                self._step.show_roots(nodes)
            if not is_outermost:
                return None
            self._step.backwards += 1
            if not self.boundary.steps_ended:
                self.boundary.on_backward(nodes)
            if self.captured.capture is not None:
                self.captured.defer(self._step.note_replayed_backward, "backward")
            if self._run.waits_after_backward and type(roots) is tuple and roots and isinstance(roots[0], Tensor):
                private_api.at_end_of_backward_compute(roots[0], self._on_backward_tail)
            return phases.switch("backward")
        except Exception as error:
            self._step.mark_incomplete()
            self._errors.report("capture", error)
            return None

    def running_backward(self) -> int:
        """Which of its step's backwards is running, from 1; or 0 for none. Any thread may ask."""
        return self._step.backwards if self.phases.current == "backward" else 0

    @dynamo_skip_recursive
    def wants_audited_backward(self) -> bool:
        return self.auditor.wants_backward()

    @dynamo_skip_recursive
    def begin_audited_backward(self, makes_graph: bool) -> None:
        with self._errors.guard("audit"):
            self.auditor.begin_backward(makes_graph)

    @dynamo_skip_recursive
    def end_audited_backward(self, keeps_graph: bool, completed: bool) -> None:
        with self._errors.guard("audit"):
            self.auditor.end_backward(self._step.calls, keeps_graph, completed)

    def _enter_backward_tail(self) -> None:
        """What is left of backward once its graph has run is the wait for other ranks' gradients."""
        if self.phases.current == "backward" and not self._in_backward_tail:
            self._in_backward_tail = self.enter_wait(WaitTracker.begin)

    @dynamo_skip_recursive
    def leave_backward(self, previous: str) -> None:
        try:
            losses = self._step.losses
            if losses.gathered is not None and not losses.trainer_speaks:
                losses.left_gradients = self.boundary.lead_has_gradients()
            if self._in_backward_tail:
                self._in_backward_tail = False
                self.waits.end()
            self.phases.switch(previous)
            if self.profiler.order is not None:
                self.profiler.within_step(self.phases.state)
        except Exception as error:
            self._errors.report("capture", error)

    # Fetches, named phases and waits

    @dynamo_skip_recursive
    def enter_fetch(self) -> float | None:
        try:
            return self.phases.enter_fetch()
        except Exception as error:
            self._errors.report("capture", error)
            return None

    @dynamo_skip_recursive
    def leave_fetch(self, began: float, fetcher: Any) -> None:
        try:
            if self.phases.leave_fetch(began):
                self.setup.fetcher = weakref.ref(fetcher)
                self._backlog.keep_short()
            if self.profiler.order is not None:
                self.profiler.within_step(self.phases.state)
        except Exception as error:
            self._errors.report("capture", error)

    @dynamo_skip_recursive
    def enter_phase(self, role: InPhase, args: Args = ()) -> PhaseToken | None:
        with self._errors.guard("capture"):
            if role.when is None or role.when(args):
                if self.profiler.order is not None:
                    self.profiler.within_step(role.phase)
                return self.phases.enter_named(role.phase)
        return None

    @dynamo_skip_recursive
    def begin_lasting_phase(self, phase: str) -> None:
        with self._errors.guard("capture"):
            self.phases.begin_lasting(phase)
            self.flush()  # since the process may now be idle for minutes

    @dynamo_skip_recursive
    def leave_phase(self, token: PhaseToken) -> None:
        with self._errors.guard("capture"):
            self.phases.leave_named(token)
            self._backlog.keep_short()

    @dynamo_skip_recursive
    def note_event(self, event: Any, stream: Any) -> None:
        try:
            self.waits.note_event(event, stream)
        except Exception as error:
            self._errors.report("capture", error)

    @dynamo_skip_recursive
    def note_transfer(self, handle: Any) -> None:
        try:
            if self._run.layout.pipelined:
                self.waits.note_transfer(handle)
        except Exception as error:
            self._errors.report("capture", error)

    @dynamo_skip_recursive
    def enter_wait(self, begin: Callable[..., bool], *awaited: Any) -> bool:
        """`begin` is a method of the WaitTracker."""
        try:
            if self.captured.any_capture:  # which a question about any event would abort, even from another stream
                self.waits.note_missed()
                return False
            return self._run.distributed and begin(self.waits, *awaited)
        except Exception as error:
            self._errors.report("capture", error)
            return False

    @dynamo_skip_recursive
    def leave_wait(self) -> None:
        try:
            self.waits.end()
            if self.phases.current == "other":  # a loop of nothing but collectives has no other event
                self._backlog.keep_short()
        except Exception as error:
            self._errors.report("capture", error)

    def on_work_handed_off(self, role: HandsOffWork) -> None:
        with self._errors.guard("capture"):
            if self.idle_reason is None and not self.boundary.steps_ended and role.when():
                self.idle_reason = role.reason
                if advice := role.advice():
                    self._errors.warn(role.reason, advice)

    def on_new_optimizer(self, optimizer: Any) -> None:
        with self._errors.guard("discovery"):
            self.setup.optimizers[id(optimizer)] = optimizer
            if not self.boundary.steps_ended:
                self.models.find_early(list(in_groups(optimizer)))

    def track(self, model: nn.Module) -> None:
        with self._errors.guard("discovery"):
            if self.models.is_another(model):
                self.trainings.begin()
            self.models.add(model, None)


def _weakly(method: Callable[[], None]) -> Callable[[], None]:
    """Autograd's graph holds what this returns, and must not keep a stopped recorder alive."""
    reference = weakref.WeakMethod(method)

    @dynamo_skip_recursive
    def call() -> None:
        if (living := reference()) is not None:
            living()

    return call
