"""The training thread's way into the agent. Nothing that is raised behind these methods gets out of them."""

import sys
from collections.abc import Callable
from threading import get_ident
from time import perf_counter
from typing import Any

from torch import Tensor

from exporter.accounting.accountant import Accountant
from exporter.core.phases import INFERENCE_PHASES
from exporter.core.records import UserStepCounts
from exporter.devices.hardware import Hardware
from exporter.recording import active
from exporter.recording.forward import COMPILED_STEP, Arguments, ForwardRecorder, Visit
from exporter.recording.model_registry import ModelRegistry
from exporter.recording.phase_tracker import PhaseTracker
from exporter.recording.step_boundary import SETTLE_MARKS, Steps
from exporter.recording.wrappers import Hooks
from exporter.runtime.errors import ErrorReporter
from exporter.settings import Settings
from exporter.torch_compat import private_api
from exporter.torch_compat.private_api import dynamo_skip_recursive


class Recorder:
    def __init__(
        self,
        accountant: Accountant,
        settings: Settings,
        errors: ErrorReporter,
        world_size: Callable[[], int],
        on_hardware: Callable[[Hardware], None],
    ) -> None:
        self._errors, self._marks = errors, accountant.marks
        self._hooks = Hooks(self._on_collection)
        self.phases = PhaseTracker(accountant.marks)
        self.models = ModelRegistry(settings, errors, world_size, self._hooks.wrap_class, on_hardware)
        self.steps = Steps(accountant, self.models, self.phases, errors)
        self.calls = ForwardRecorder(self.models, self.phases, self.steps, errors, self._see_compiled_update)
        self.gc_seconds = self._gc_began = self._last_fetch_ended = 0.0
        self._in_backward_tail = False

    def install(self) -> None:
        active.recorder, active.calls = self, self.calls
        self._hooks.install()

    def remove(self) -> None:
        if active.recorder is self:
            active.recorder = active.calls = active.compiled_update = None
        self._hooks.remove()
        self.models.watches.clear()

    def flush(self) -> None:
        if get_ident() == self.phases.thread:
            self.phases.timeline.poll()

    def _see_compiled_update(self) -> None:
        optimizer, active.compiled_update = active.compiled_update, None
        self.leave_update(optimizer)

    @dynamo_skip_recursive
    def enter_training_step(self, arguments: Arguments) -> Visit | None:
        """torch.compile of a LightningModule compiles its training_step, which so stands in for the forward."""
        with self._errors.guard("capture"):
            (strategy, *given), _ = arguments
            module = strategy.lightning_module
            if (
                private_api.compiles_training_step(module)
                and id(module) in self.models.watches
                and not self.calls.inside
            ):
                return self.calls.enter_model(module, tuple(given[:1]), {}, COMPILED_STEP)
        return None

    @dynamo_skip_recursive
    def leave_training_step(self, visit: Visit) -> None:
        self.calls.leave_model(visit, None, sys.exc_info()[1] is None)

    @dynamo_skip_recursive
    def see_trainer_loss(self, arguments: Arguments) -> None:
        """From Accelerate's or Lightning's `backward(loss)`, before any loss scaling."""
        with self._errors.guard("capture"):
            (owner, *given), kwargs = arguments
            loss = given[0] if given else kwargs.get("loss", kwargs.get("closure_loss"))
            automatic = getattr(getattr(owner, "lightning_module", None), "automatic_optimization", True)
            if type(loss) is Tensor and loss.numel() == 1 and automatic and self.steps.calls:
                divisor = getattr(owner, "gradient_accumulation_steps", 1) if kwargs.get("scale_wrt_gas", True) else 1
                self.steps.trainer_gives_loss = True
                self.steps.trainer_losses.append((self.phases.timeline.read(loss.detach().reshape(())), 1 / divisor))

    @dynamo_skip_recursive
    def forget_losses(self, arguments: Arguments) -> None:
        """Those of an update that the gradient scaler skipped must not be added to the next one's."""
        if not self.steps.in_block:
            self.steps.model_losses, self.steps.trainer_losses = [], []

    @dynamo_skip_recursive
    def enter_backward(self, roots: Any) -> str | None:
        try:
            phases, steps = self.phases, self.steps
            if (
                self.calls.inside
                or phases.current == "backward"
                or get_ident() != phases.thread
                or phases.named in INFERENCE_PHASES
            ):
                return None
            if active.compiled_update is not None:
                self._see_compiled_update()
                if steps.ended == 1:
                    steps.spoil()  # this step's forward ran before the model was found
            steps.ran_backward = True
            if steps.unconfirmed:
                steps.calls, steps.unconfirmed = steps.calls + steps.unconfirmed, []
            if self.models.world_size > 1 and roots and isinstance(root := roots[0], Tensor):
                private_api.at_end_of_backward_compute(root, self._enter_backward_tail)
            return phases.switch("backward")
        except Exception as error:
            self._errors.report("capture", error)
            return None

    @dynamo_skip_recursive
    def _enter_backward_tail(self) -> None:
        with self._errors.guard("capture"):
            if self.phases.current == "backward" and not self._in_backward_tail:
                self._in_backward_tail = self.phases.begin_wait()

    @dynamo_skip_recursive
    def leave_backward(self, previous: str) -> None:
        try:
            if self._in_backward_tail:
                self._in_backward_tail = False
                self.phases.end_wait()
            self.phases.switch(previous)
        except Exception as error:
            self._errors.report("capture", error)

    @dynamo_skip_recursive
    def enter_update(self) -> None:
        try:
            if self.phases.current == "other":
                self.phases.switch("optimizer")
        except Exception as error:
            self._errors.report("capture", error)

    @dynamo_skip_recursive
    def leave_update(self, optimizer: Any) -> None:
        try:
            phases, steps = self.phases, self.steps
            plain = phases.lean and steps.calls and not steps.in_block and not self.calls.inside
            if plain and optimizer is steps.optimizers.first():
                steps.end_lean()
                return
            if self.calls.inside or (phases.timeline.asynchronous and phases.timeline.capturing()):
                return
            if phases.current == "optimizer":
                phases.current = "other"
            ended = steps.ended
            steps.updated(optimizer)
            if steps.ended == ended and not phases.lean:
                phases.mark(phases.current)
            if len(sys.modules) != self._hooks.imported or ended < 2:
                self._hooks.refresh(self.models.world_size > 1)
        except Exception as error:
            self._errors.report("capture", error)

    @dynamo_skip_recursive
    def see_fetch(self, began: float) -> None:
        with self._errors.guard("capture"):
            phases = self.phases
            if phases.current == "other" and phases.named is None and get_ident() == phases.thread:
                phases.put((max(began, self._last_fetch_ended), "data", None))
                phases.mark("other")
                self.steps.settle()
                phases.fetched, self._last_fetch_ended = True, perf_counter()  # a loader may draw on another

    @dynamo_skip_recursive
    def enter_fetch(self) -> bool | None:
        try:
            phases = self.phases
            if phases.current != "other" or phases.named is not None or get_ident() != phases.thread:
                return None
            phases.put((perf_counter(), "data", None))
            phases.current, phases.named, phases.fetched = "data", "data", True
            return True
        except Exception as error:
            self._errors.report("capture", error)
            return None

    @dynamo_skip_recursive
    def leave_fetch(self) -> None:
        try:
            phases = self.phases
            phases.current, phases.named = "other", None
            phases.put((perf_counter(), "other", None))
            if phases.timeline.asynchronous or len(self._marks) > SETTLE_MARKS:
                self.steps.settle()
        except Exception as error:
            self._errors.report("capture", error)

    @dynamo_skip_recursive
    def enter_phase(self, phase: str) -> tuple[str, str] | None:
        try:
            return self.phases.enter_named(phase)
        except Exception as error:
            self._errors.report("capture", error)
            return None

    @dynamo_skip_recursive
    def leave_phase(self, token: tuple[str, str]) -> None:
        try:
            self.phases.leave_named(token)
            self.steps.settle()
        except Exception as error:
            self._errors.report("capture", error)

    @dynamo_skip_recursive
    def enter_wait(self, arguments: Arguments) -> bool | None:
        with self._errors.guard("capture"):
            return self.phases.begin_wait() or None
        return None

    @dynamo_skip_recursive
    def leave_wait(self, token: bool) -> None:
        with self._errors.guard("capture"):
            self.phases.end_wait()

    @dynamo_skip_recursive
    def enter_block(self, seq_lens: Any, tokens: Any, flops: Any) -> tuple[UserStepCounts | None] | None:
        with self._errors.guard("capture"):
            if self.steps.in_block:
                self._errors.warn("nested step", "exporter.step() inside another is ignored")
                return None
            self.phases.thread = get_ident()
            readings = [self._read_argument(value) for value in (seq_lens, tokens, flops)]
            self.steps.begin_block()
            return (
                UserStepCounts(readings[0], readings[1], readings[2], None)
                if any(r is not None for r in readings)
                else None,
            )
        return None

    def _read_argument(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            if not value.is_cpu:
                self.models.describe_once()
                self.phases.time_with(self.models.device)
            return self.phases.timeline.read(value)
        return [self._read_argument(item) for item in value] if isinstance(value, list) else value

    @dynamo_skip_recursive
    def leave_block(self, token: tuple[UserStepCounts | None], completed: bool) -> None:
        with self._errors.guard("capture"):
            self.steps.in_block = False
            if completed:
                self.steps.end_block(token[0])
                self._hooks.refresh(self.models.world_size > 1)

    @dynamo_skip_recursive
    def _on_collection(self, when: str, details: Any) -> None:
        if when == "start":
            self._gc_began = perf_counter()
        elif self._gc_began:
            self.gc_seconds += perf_counter() - self._gc_began
