"""Recording the forwards of tracked models."""

from dataclasses import dataclass
from functools import partial
from threading import get_ident
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor, is_grad_enabled, nn

from ..adapters.interface import Args, Kwargs
from ..core.phases import INFERENCE_PHASES
from ..core.records import BatchInput, CallCost, ForwardCall, Loss
from ..counting.resolver import CostResolver, PendingTrace, drop_unused_head
from ..introspection import batch_inputs, libraries
from ..introspection.memo import one_look
from ..runtime.errors import ErrorReporter
from ..torch_compat import private_api
from .model_registry import ModelRegistry, TrackedModule
from .open_step import OpenStep
from .phase_tracker import PhaseTracker
from .sampling import Detail


@dataclass(slots=True)
class ForwardToken:
    """One call of a tracked module, from before it is entered until it is left."""

    module: nn.Module
    args: Args
    kwargs: Kwargs
    compiled: bool  # so it must not be traced
    previous_phase: str | None = None  # None unless it is being recorded
    call: ForwardCall | None = None  # None unless it may train
    in_eval_mode: bool = False
    trace: PendingTrace | None = None


def _any_gradient(token: ForwardToken) -> bool:
    return any(isinstance(value, Tensor) and value.requires_grad for value in (*token.args, *token.kwargs.values()))


def _mean(loss: Any) -> float:
    return loss if type(loss) is float else float(np.mean(loss))  # nn.DataParallel gives one for each device


class ForwardRecorder:
    """Sorts each outermost call of a tracked module into training or not, and adds it to the open step."""

    def __init__(
        self, models: ModelRegistry, phases: PhaseTracker, step: OpenStep, loss: Detail, errors: ErrorReporter
    ) -> None:
        self.in_forward = False  # so the calls within it are not recorded
        self._models, self._phases, self._step, self._loss, self._errors = models, phases, step, loss, errors

    def enter(self, token: ForwardToken) -> None:
        module, phases, step = token.module, self._phases, self._step
        tracked = self._models.tracked[id(module)]
        if private_api.graph_task_id() != -1 or phases.timeline.capturing() or private_api.is_being_traced():
            return  # a recomputation, or a forward that only builds a graph
        if (
            is_grad_enabled()
            and phases.enclosing not in INFERENCE_PHASES
            and (tracked.is_trained or _any_gradient(token))
        ):
            if tracked.resolver is not None:
                token.call = self._call_of(token, tracked, tracked.resolver)
            else:
                with one_look():
                    token.call = self._call_of(token, tracked, self._models.build_resolver(tracked, module))
        if token.call is None:
            if get_ident() != phases.thread:
                return
            may_be_reference = (
                not tracked.is_trained or self._models.run.under_trainer or libraries.is_own_reference(module)
            )
            training = module.training or not tracked.is_trained
            token.previous_phase = phases.enter_no_grad_forward(training, token.kwargs, may_be_reference)
        else:
            if module.training:
                tracked.note_training_mode()
                if step.eval_mode_calls:
                    step.drop_eval_mode_calls(token.call.call_cost.model)
            token.in_eval_mode = not module.training and tracked.was_in_training_mode
            # Of several in evaluation mode with no backward between them, the later ones are surely an evaluation.
            phase = "eval" if token.in_eval_mode and step.eval_mode_calls else "forward"
            token.previous_phase = phases.enter_training_forward(phase)
        self.in_forward = True
        if token.trace is not None:
            token.trace.tracer.begin()

    def _call_of(self, token: ForwardToken, tracked: TrackedModule, resolver: CostResolver) -> ForwardCall | None:
        """None if nothing in the call needs a gradient after all."""
        resolver.follow_trainable_state()
        text, read = None, self._phases.timeline.read
        if not token.args and not resolver.spec.encoder_decoder and not private_api.in_function_transform():
            text = batch_inputs.read_plain_text(token.kwargs, read)
            if text is not None and (call_cost := resolver.plain_text_costs.get(text.width)) is not None:
                return ForwardCall(call_cost, (text,))
        if private_api.is_vectorised():
            self._errors.warn("vmap", "vmap hides the batch, so MFU is absent. Give it with exporter.step().")
            return ForwardCall(CallCost(None), ())
        arguments = batch_inputs.named_arguments(resolver.spec.names, token.args, token.kwargs)
        inputs, needs_gradient = ((text,), False) if text else batch_inputs.read_batch(resolver.spec, arguments, read)
        if not (resolver.trains or needs_gradient):
            return None
        others = () if text else batch_inputs.other_sizes(inputs, arguments)
        if (call_cost := resolver.known_cost(inputs, needs_gradient, others, is_plain_text=text is not None)) is None:
            root = token.module if (model := tracked.root()) is None else model
            with one_look():
                if tracked.is_trained:
                    self._models.run.update_model(root)
                call_cost, token.trace = resolver.new_cost(
                    root, inputs, needs_gradient, others, arguments, token.compiled
                )
            if token.trace is None and token.module is not root:
                self._step.after_backward(partial(drop_unused_head, call_cost, tracked.root))
        return ForwardCall(call_cost, inputs)

    def leave(self, token: ForwardToken, output: Any, returned: bool) -> None:
        """It may be called twice for one token, if the first call is interrupted."""
        if token.trace is not None:
            token.trace.tracer.end()
        if (previous_phase := token.previous_phase) is None:
            return
        self.in_forward, token.previous_phase = False, None
        call, step = token.call, self._step
        try:
            if call is not None and token.trace is not None:
                call.inputs = self._inputs_after_trace(token, token.trace, call.inputs, returned)
            if call is None or not returned:
                return
            if token.in_eval_mode:
                step.add_eval_mode_call(call)
                return
            step.add_call(call, self._phases.timeline.bytes_read)
            if self._loss.on and (loss := batch_inputs.loss_in(output, call.call_cost.has_targets)) is not None:
                self._models.run.note_model_loss()
                if not step.trainer_gives_loss:
                    # A loss that was divided by the whole step's tokens is summed over the micro-batches.
                    step.add_model_loss(self._read_loss(loss, 1.0 if "num_items_in_batch" in token.kwargs else None))
        finally:
            self._phases.switch(previous_phase)

    def _inputs_after_trace(
        self, token: ForwardToken, trace: PendingTrace, inputs: tuple[BatchInput, ...], returned: bool
    ) -> tuple[BatchInput, ...]:
        resolver = trace.resolver
        self._step.after_backward(partial(resolver.finish_trace, trace, returned))
        if not resolver.swaps_dimensions(trace):
            return inputs
        arguments = batch_inputs.named_arguments(resolver.spec.names, token.args, token.kwargs)
        return batch_inputs.read_batch(resolver.spec, arguments, self._phases.timeline.read)[0]

    def on_trainer_loss(self, loss: object, weight: float) -> None:
        """The loss that a trainer passes to backward, before any loss scaling."""
        if self._loss.on and self._step.calls and type(loss) is Tensor and loss.numel() == 1:
            self._step.add_trainer_loss(self._read_loss(loss, weight))

    def _read_loss(self, loss: Tensor, weight: float | None) -> Loss:
        began = perf_counter()
        reading = self._phases.timeline.read(_mean, loss)
        self._loss.charge(perf_counter() - began)
        return Loss(reading, weight)
