"""Recording the calls of watched models. Nothing that is raised behind `enter_model` or `leave_model` gets out."""

from collections.abc import Callable
from dataclasses import replace
from threading import get_ident
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from exporter.core.phases import INFERENCE_PHASES
from exporter.core.records import Call, CallCost, Input
from exporter.counting.resolver import CostResolver, PendingTrace, drop_unused_head
from exporter.introspection.batch_inputs import (
    has_targets,
    loss_in,
    named_arguments,
    other_sizes,
    read_batch,
    read_plain_text,
)
from exporter.recording import active
from exporter.recording.model_registry import ModelRegistry, TrackedModule
from exporter.recording.phase_tracker import PhaseTracker
from exporter.recording.step_boundary import Steps
from exporter.runtime.errors import ErrorReporter
from exporter.torch_compat import private_api
from exporter.torch_compat.private_api import dynamo_skip_recursive, graph_task_id

MAX_CALLS = 100_000  # in one step
MAX_UNCONFIRMED = 256
MAX_REMEMBERED_WIDTHS = 4096
COMPILED_STEP = object()
Tracing = tuple[CostResolver, PendingTrace, TrackedModule]
# (the phase to return to, the call if it trains, whether it surely does, the weight of its loss, its trace)
Visit = tuple[str, Call | None, bool, float | None, Tracing | None]
Arguments = tuple[tuple[Any, ...], dict[str, Any]]


def _any_gradient(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in (*args, *kwargs.values()))


class ForwardRecorder:
    def __init__(
        self,
        models: ModelRegistry,
        phases: PhaseTracker,
        steps: Steps,
        errors: ErrorReporter,
        see_compiled_update: Callable[[], None],
    ) -> None:
        self.models, self.phases, self.steps, self._errors = models, phases, steps, errors
        self._see_compiled_update = see_compiled_update
        self.watches = models.watches
        self.inside = False  # a watched call, so the calls within it are not recorded

    @dynamo_skip_recursive
    def enter_model(
        self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], compiling: object
    ) -> Visit | None:
        try:
            watch, phases, steps = self.watches[id(module)], self.phases, self.steps
            if active.compiled_update is not None:
                self._see_compiled_update()
            timeline = phases.timeline
            if graph_task_id() != -1 or (timeline.asynchronous and timeline.capturing()):
                return None  # a recomputation, or a graph capture
            if watch.lightning and "forward" in vars(module) and compiling is not COMPILED_STEP:
                return None  # Lightning's way of running training_step under DDP
            training = module.training
            if not training and private_api.is_being_traced():
                return None
            if (
                not is_grad_enabled()
                or phases.named in INFERENCE_PHASES
                or not (watch.owned or _any_gradient(args, kwargs))
            ):
                return self._enter_unlearning(watch, module, kwargs)
            pricer = watch.pricer or self._first_call(watch)
            if pricer.freezing.changed():
                pricer.follow_freezing()
            call: Call
            text = None if args or pricer.signature.encoder_decoder else read_plain_text(kwargs, phases.timeline)
            if text is not None and (price := pricer.plain_prices.get(text[2])) is not None:
                call, tracing = (price, (text,)), None
            elif priced := self._price(watch, pricer, text, (args, kwargs), bool(compiling)):
                call, tracing = priced
            else:
                return self._enter_unlearning(watch, module, kwargs)

            phase, confirmed = "forward", True
            if training:
                watch.was_training = True
                if steps.unconfirmed:
                    steps.unconfirmed = [other for other in steps.unconfirmed if other[0].model != call[0].model]
            elif watch.was_training:
                phase, confirmed, phases.lean = "eval" if steps.unconfirmed else "forward", False, False
            if phases.named is None:
                phases.state = phases.resting_state if phase == "forward" else phase
            # A loss that was divided by the whole step's tokens is summed over the micro-batches, not averaged.
            visit = phases.current, call, confirmed, 1.0 if "num_items_in_batch" in kwargs else None, tracing
            phases.thread, phases.last_unlearning = get_ident(), ""
            if not phases.lean:
                phases.switch(phase)
            if tracing:
                self._begin(tracing[1])
            self.inside = True
            return visit
        except Exception as error:
            self._errors.report("capture", error)
            self.steps.spoil()
            return None

    def _enter_unlearning(self, watch: TrackedModule, module: nn.Module, kwargs: dict[str, Any]) -> Visit | None:
        phases = self.phases
        if get_ident() != phases.thread:
            return None
        may_be_reference = not watch.owned or self.models.under_trainer or hasattr(module, "peft_config")
        phase = phases.of_unlearning_forward(module.training or not watch.owned, kwargs, may_be_reference)
        previous, self.inside = phases.switch(phase), True
        return previous, None, False, None, None

    def _first_call(self, watch: TrackedModule) -> CostResolver:
        self.models.describe_once()
        self.phases.time_with(self.models.device)
        first = all(other.pricer is None or other.whole() is watch.whole() for other in list(self.watches.values()))
        return watch.build_pricer(self.models.tensor_parallel, first)

    def _price(
        self, watch: TrackedModule, pricer: CostResolver, text: Input | None, given: Arguments, compiling: bool
    ) -> tuple[Call, Tracing | None] | None:
        """None if nothing in the call needs a gradient after all."""
        if private_api.is_being_traced():
            return None
        if private_api.is_vectorised():
            self._errors.warn("vmap", "vmap hides the batch, so MFU is absent. Give it with exporter.step().")
            return (CallCost(None), ()), None
        arguments = named_arguments(pricer.signature.names, *given)
        inputs, needs_gradient = (
            ((text,), False) if text else read_batch(pricer.signature, arguments, self.phases.timeline.read)
        )
        if not (pricer.trains or needs_gradient):
            return None
        others = () if text else other_sizes(inputs, arguments)
        if (price := pricer.known_price(inputs, needs_gradient, others)) is not None:
            if text and len(pricer.plain_prices) < MAX_REMEMBERED_WIDTHS:
                pricer.plain_prices[text[2]] = price
            return (price, inputs), None
        whole = watch.model()
        if watch.owned:
            self.models.describe_model(whole)
        price, watching = pricer.new_price(whole, inputs, needs_gradient, others, None if compiling else arguments)
        price.has_targets = has_targets(arguments)
        if watching is None and watch.module() is not whole:
            self.steps.checks.append(lambda: drop_unused_head(price, watch.model()))
        return (price, inputs), (pricer, watching, watch) if watching else None

    def _begin(self, watching: PendingTrace) -> None:
        try:
            watching.trace.begin()
        except Exception as error:
            watching.trace.error = error
            watching.trace.end()

    @dynamo_skip_recursive
    def leave_model(self, visit: Visit, output: Any, returned: bool) -> None:
        self.inside = False
        try:
            previous, call, confirmed, loss_weight, tracing = visit
            steps = self.steps
            if tracing:
                tracing[1].trace.end()
                steps.traces.append((*tracing, returned))
                call = call and (call[0], self._inputs_after_trace(tracing[0], tracing[1], call[1]))
            if call is None or not returned:
                self.phases.switch(previous)
                steps.settle()
                return
            phases, models = self.phases, self.models
            if not confirmed:
                steps.unconfirmed = [*steps.unconfirmed[-MAX_UNCONFIRMED:], call]
            else:
                steps.calls.append(call)
                if len(steps.calls) > MAX_CALLS:
                    steps.overflow()
                if not steps.skips_loss and (loss := loss_in(output, call[0].has_targets)) is not None:
                    if models.loss_is_cross_entropy and not models.setup.language_model:
                        models.setup = replace(models.setup, language_model=True)
                    if not steps.trainer_gives_loss:
                        steps.model_losses.append((phases.timeline.read(loss), loss_weight))
            if not phases.lean:
                phases.switch(previous)
        except Exception as error:
            self._errors.report("capture", error)
            self.steps.spoil()

    def _inputs_after_trace(
        self, pricer: CostResolver, watching: PendingTrace, inputs: tuple[Input, ...]
    ) -> tuple[Input, ...]:
        arguments, watching.arguments = watching.arguments, {}
        if pricer.swaps_dimensions(watching):
            return read_batch(pricer.signature, arguments, self.phases.timeline.read)[0]
        return inputs
