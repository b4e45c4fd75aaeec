"""Recording the forwards of tracked models."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from threading import get_ident
from typing import Any

from torch import Tensor, is_grad_enabled, nn

from ...adapters.interface import Args, Kwargs
from ...core.phases import INFERENCE_PHASES
from ...core.records import BatchInput, CallCost, ForwardCall
from ...counting.audit.auditor import Auditor
from ...counting.measurement import Measurement, batch_of
from ...counting.op_trace.provenance import tensors_in
from ...counting.products.attention_masks import MaskReader
from ...counting.resolver import CostResolver, KnownCall
from ...flops.cost import TEXT
from ...introspection import batch_inputs, libraries
from ...introspection.arguments import Arguments, InputSpec, kept_for_replays, named_arguments, shapes_only
from ...introspection.call_signature import signature_of
from ...introspection.memo import cached_inspection
from ...introspection.text_inputs import read_plain_text
from ...runtime.errors import ErrorReporter
from ...torch_compat import counters, private_api
from ..models.model_registry import ModelRegistry
from ..models.tracked_module import TrackedModule
from ..steps.captured_graphs import CapturedGraphs
from ..steps.open_step import OpenStep
from ..timing.phase_tracker import PhaseTracker
from .loss_checks import LossChecker
from .losses import LossRecorder, ReturnedLoss

_UNKNOWN = CallCost(None)
ROLLOUT_RATIO = 4  # a policy that acts is given at most this fraction of the rows that it trains on


@dataclass(slots=True)
class ForwardToken:
    """One call of a tracked module, from before it is entered until it is left."""

    module: nn.Module
    args: Args
    kwargs: Kwargs
    compiled: bool  # so it must not be traced
    tracked: TrackedModule
    previous_phase: str | None = None  # None unless it is being recorded
    call: ForwardCall | None = None  # None unless it may train
    known: KnownCall | None = None
    nodes_before: int = 0
    in_eval_mode: bool = False
    measurement: Measurement | None = None
    replayed: Arguments | None = None  # while a graph is captured, the arguments that each replay will have


def _values(token: ForwardToken) -> list[Any]:
    """The call's arguments, and what those that are containers hold."""
    given = [*token.args, *token.kwargs.values()]
    return given + [item for value in given if isinstance(value, dict) for item in value.values()]


def _any_gradient(token: ForwardToken) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in (*token.args, *token.kwargs.values()))


def _states_in(token: ForwardToken) -> int:
    """The rows of its first argument, if that could be the states of some environments."""
    first = token.args[0] if token.args else None
    if not isinstance(first, Tensor) or not first.is_floating_point() or first.is_nested:
        return 0
    return len(first) if first.ndim > 1 else 1


class ForwardRecorder:
    """Sorts each outermost call of a tracked module into training or not, and adds it to the open step."""

    def __init__(
        self,
        models: ModelRegistry,
        phases: PhaseTracker,
        step: OpenStep,
        losses: LossRecorder,
        checks: LossChecker,
        graphs: CapturedGraphs,
        auditor: Auditor,
        errors: ErrorReporter,
    ) -> None:
        self.threads: set[int] = set()  # that are in a forward, so the calls within it are not recorded
        self.ran_backward: set[int] = set()  # those of them whose forward has run a backward itself
        self._models = models
        self._phases = phases
        self._step = step
        self._losses = losses
        self._checks = checks
        self._graphs = graphs
        self._auditor = auditor
        self._errors = errors
        self._nodes_made = counters.node_counter()

    def enter(self, token: ForwardToken) -> None:
        module = token.module
        tracked = token.tracked
        phases = self._phases
        step = self._step
        in_backward = private_api.graph_task_id() != -1
        # In backward it is a recomputation, unless the step has had no forward that it could repeat.
        if (in_backward and step.has_plain_forward) or private_api.is_being_traced():
            return
        if (capturing := phases.timeline.capturing()) and self._graphs.capture is None:
            return
        if not capturing and self._graphs.capture is not None:
            self._graphs.end()  # which failed to begin
        if (
            is_grad_enabled()
            and phases.enclosing not in INFERENCE_PHASES
            and (tracked.is_trained or _any_gradient(token))
        ):
            if tracked.resolver is not None:
                token.call = self._call_of(token, tracked.resolver)
            else:
                with cached_inspection():
                    token.call = self._call_of(token, self._models.build_resolver(tracked, module))
            if token.call is not None and not tracked.was_called:
                self._models.called.note_first_call(tracked, token.call, step.number)
        if token.call is None:
            if in_backward or get_ident() != phases.thread:
                return
            token.previous_phase = phases.enter_no_grad_forward(self._purpose_of(token), token.kwargs, tracked.phase)
        elif in_backward:
            token.previous_phase = phases.current
        else:
            step.has_plain_forward = True
            phase = "forward"
            if module.training:
                tracked.trains_in_training_mode = True
                tracked.eval_mode_call = None
            elif tracked.trains_in_training_mode:
                token.in_eval_mode = True
                phase = self._phase_in_eval_mode(tracked, token.call)
            token.previous_phase = phases.enter_training_forward(phase)
        if tracked.function is None:
            self.threads.add(get_ident())
        if token.measurement is not None:
            token.measurement.begin(_values(token), token.compiled)
        token.nodes_before = self._nodes_made()

    def _purpose_of(self, token: ForwardToken) -> str:
        """The phase of a forward without gradients, as far as the model and its batch tell."""
        module, tracked, step = token.module, token.tracked, self._step
        if not tracked.is_trained:
            return "reference"
        if not self._phases.has_loader and 0 < ROLLOUT_RATIO * _states_in(token) <= self._models.called.most_rows:
            return "generate"
        if not module.training or token.kwargs.get("training") is False:
            return "eval"
        if self._models.run.under_trainer or libraries.is_own_reference(module):
            return "reference"
        # In training mode it may be an evaluation that forgot eval(). But that neither comes in every step, nor
        # between a forward and its backward.
        if tracked.pass_step != step.number:
            recurs = not tracked.was_called or tracked.pass_step == step.number - 1
            tracked.pass_is_training = recurs or step.latest_waiting_call() is not None
            tracked.pass_step = step.number
        return "reference" if tracked.pass_is_training else "eval"

    def _phase_in_eval_mode(self, tracked: TrackedModule, call: ForwardCall) -> str:
        """Of several forwards in evaluation mode that no backward reaches, the later ones are an evaluation."""
        earlier, tracked.eval_mode_call = tracked.eval_mode_call, call
        if earlier is not None and earlier.is_billed:
            tracked.trains_in_training_mode = False
        return "forward" if earlier is None or earlier.is_billed else "eval"

    def _call_of(self, token: ForwardToken, resolver: CostResolver) -> ForwardCall | None:
        """None if nothing in the call needs a gradient after all. Its cost is filled in as it is left."""
        resolver.follow_trainable_state()
        text = None
        read = self._phases.timeline.read
        spec = resolver.spec
        is_captured = self._graphs.capture is not None
        if not (token.args or spec.encoder_decoder or is_captured or private_api.in_function_transform()):
            text = read_plain_text(spec, token.kwargs, read)
            if text is not None and (known := resolver.settled.get((text.rows, text.width))) is not None:
                token.known = known
                return ForwardCall(_UNKNOWN, (text,))
        if private_api.is_vectorised():
            self._errors.warn("vmap", "vmap hides the batch, so MFU is absent. Give it with exporter.step().")
            return ForwardCall(_UNKNOWN, ())
        arguments = named_arguments(spec, token.module, token.args, token.kwargs)
        if is_captured:  # so any kernel that read the batch would become part of the user's graph
            token.replayed = kept_for_replays(arguments)
        earlier = self._step.latest_waiting_call()
        spec.earlier_text = next((each for each in earlier.inputs if each.stream == TEXT), None) if earlier else None
        readable = shapes_only(arguments) if is_captured else arguments
        inputs, needs_gradient = ((text,), False) if text else batch_inputs.read_batch(spec, readable, read)
        if not (resolver.trains or needs_gradient):
            return None
        signature = signature_of(spec, inputs, needs_gradient, {} if text else arguments)
        token.known = None if text else resolver.settled.get(signature)
        if token.known is None:
            root = token.module if (model := token.tracked.root()) is None else model
            with cached_inspection():
                token.known, token.measurement = resolver.plan(
                    root,
                    inputs,
                    signature,
                    arguments,
                    partial(MaskReader, read, capturing=self._phases.timeline.capturing),
                    compiled=token.compiled,
                    captured=is_captured,
                    is_backbone=token.module is not root,
                    shortcut=text and (text.rows, text.width),
                )
                if token.measurement is not None:
                    self._models.called.describe(token.tracked)
        return ForwardCall(_UNKNOWN, inputs)

    def leave(self, token: ForwardToken, output: Any, returned: bool) -> None:
        """It may be called twice for one token, if the first call is interrupted."""
        nodes = range(token.nodes_before, self._nodes_made())
        if token.tracked.function is not None and token.previous_phase is not None and returned:
            token.tracked.note_function_call(trained=bool(nodes))
            returned = bool(nodes)
        try:
            if token.measurement is not None:
                token.measurement.end(nodes, returned)
        finally:
            if (previous_phase := token.previous_phase) is not None:
                token.previous_phase = None
                self.threads.discard(get_ident())
                try:
                    if token.call is not None:
                        self._add_call(token, token.call, nodes, output, returned)
                finally:
                    if self.ran_backward:
                        self.ran_backward.discard(get_ident())
                    if previous_phase != "backward":
                        self._phases.switch(previous_phase)

    def _add_call(self, token: ForwardToken, call: ForwardCall, nodes: range, output: Any, returned: bool) -> None:
        known = token.known
        resolver = token.tracked.resolver
        step = self._step
        if known is not None and resolver is not None:
            if token.measurement is not None:
                call.inputs = self._await_conclusion(token, resolver, known, token.measurement)
            if returned:
                call.call_cost = resolver.cost_of(known, nodes, output, token.measurement)
        if not returned or resolver is None:
            return
        loss = None
        if step.forwards >= self._checks.overdue_after and not token.in_eval_mode:
            self._checks.on_overdue()
        if self._losses.detail.on or token.replayed is not None:
            is_divided = "num_items_in_batch" in token.kwargs
            has_targets = call.call_cost.has_targets
            loss = self._losses.in_output(token.module, output, has_targets, is_divided, resolver.spec.is_library_model)
        trained_itself = bool(self.ran_backward) and get_ident() in self.ran_backward and not token.in_eval_mode
        call.nodes = nodes
        if token.replayed is not None:
            call.is_billed = trained_itself
            self._graphs.waiting.add(call)
            add = partial(self._add_replayed_call, call, resolver.spec, token.replayed, loss and loss.detached())
            self._graphs.defer(add, "eval" if token.in_eval_mode else "forward")
            return
        if loss is not None:
            latest = step.losses.latest
            call.loss = self._losses.read_returned(loss)
            if token.in_eval_mode:
                step.losses.latest = latest
        if step.waiting.by_thread:
            call.takes_gradients = any(each.requires_grad for each in tensors_in(_values(token)))
        step.add_forward(call, self._phases.timeline.bytes_read, trained_itself)
        step.sees_model_call |= token.tracked.function is None

    def _add_replayed_call(
        self, captured: ForwardCall, spec: InputSpec, arguments: Arguments, loss: ReturnedLoss | None
    ) -> None:
        """The graph's inputs now hold this replay's batch."""
        if not captured.is_billed:
            return
        timeline = self._phases.timeline
        spec.block_mask = None
        if self._step.forwards >= self._checks.overdue_after:
            self._checks.on_overdue()
        inputs, _ = batch_inputs.read_batch(spec, arguments, timeline.read)
        call = ForwardCall(captured.call_cost, inputs, loss=self._losses.read_returned(loss))
        self._step.add_forward(call, timeline.bytes_read, is_reached=True)
        self._step.sees_model_call = True

    def _await_conclusion(
        self, token: ForwardToken, resolver: CostResolver, known: KnownCall, measurement: Measurement
    ) -> tuple[BatchInput, ...]:
        """Returns the call's inputs, which the measurement may have shown to have their dimensions swapped."""
        if measurement.tracer is not None:
            self._step.on_backward.append(measurement.tracer.note_backward)
        self._step.after_backward(measurement.read_gradients)
        self._step.after_backward(partial(self._after_readings, partial(resolver.conclude, known, measurement)))
        measurement.is_awaited = True
        spec = resolver.spec
        if spec.may_be_sequence_first and token.replayed is None and measurement.shows_swapped_dimensions():
            spec.sequence_first = not spec.sequence_first
            arguments = named_arguments(spec, token.module, token.args, token.kwargs)
            inputs, needs_gradient = batch_inputs.read_batch(spec, arguments, self._phases.timeline.read)
            measurement.inputs, known.shapes = inputs, batch_of(inputs, by_shapes_alone=True)
            known.sizes = signature_of(spec, inputs, needs_gradient, arguments).sizes
        return measurement.inputs

    def _after_readings(self, conclude: Callable[[], None]) -> None:
        self._phases.timeline.after_readings(self._errors.guard("audit")(conclude))
