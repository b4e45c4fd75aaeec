"""Taking the call of a compiled function for a forward, where dynamo has inlined the model's own call."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

from torch import is_grad_enabled

from ...core.records import CallCost, ForwardCall
from ...counting.op_trace.provenance import tensors_in
from ...runtime.errors import ErrorReporter
from ...torch_compat import compiled_code, private_api
from ...torch_compat.patcher import Patcher
from ..models.model_registry import ModelRegistry
from ..timing.phase_tracker import PhaseTracker
from .forward import ForwardRecorder, ForwardToken

SEVERAL_BATCHES = (
    "a compiled function runs backward more than once, so its batches cannot be told apart and MFU is absent. "
    "Wrap each step in `with exporter.step(flops=...)`, or compile the model and not the loop."
)


@dataclass
class _Call:
    """A compiled function that is running."""

    frame: int  # the id of its wrapper's
    token: ForwardToken
    recorded: ForwardCall | None = None  # once a backward inside it has ended its forward


class CompiledFunctionWatcher:
    """Records a compiled function as the forward when dynamo has inlined the model's call.

    It looks only while no call of a model is seen, and gives way to one that is.
    """

    def __init__(
        self, forward: ForwardRecorder, models: ModelRegistry, phases: PhaseTracker, errors: ErrorReporter
    ) -> None:
        self.running: _Call | None = None
        self._patches = Patcher()
        self._watch: object = None  # which silences an earlier wrapper that could not be taken out
        self._forward = forward
        self._models = models
        self._phases = phases
        self._errors = errors

    def look(self, on_switch: Callable[[bool], None]) -> None:
        """From now on, `on_switch` is called wherever dynamo is switched on or off, which FSDP does in each layer."""
        if self._watch is None:
            self._watch = watch = object()
            switch = private_api.dynamo_skip_frame(lambda on: on_switch(on) if self._watch is watch else None)
            compiled_code.watch_dynamo(self._patches, switch, partial(self._errors.report, "capture"))

    def rest(self) -> None:
        if self._watch is not None:
            self._watch = None
            self._patches.undo()

    def on_switch(self, dynamo_is_on: bool) -> None:
        if (running := self.running) is not None:
            if (frame := compiled_code.switching_frame()) is not None and id(frame) == running.frame:
                self.running = None
                self._forward.leave(running.token, None, not compiled_code.is_raising(frame))
        elif dynamo_is_on and self._phases.current == "other" and is_grad_enabled():
            self._enter()

    def _enter(self) -> None:
        frame = compiled_code.switching_frame()
        if frame is None or (call := compiled_code.call_in(frame)) is None or private_api.dynamo_is_tracing():
            return
        function, args, kwargs = call
        tensors = list(tensors_in((*args, *kwargs.values())))
        # A function that is given activations is only a part of the forward, or the loss.
        if not tensors or any(tensor.grad_fn is not None for tensor in tensors):
            return
        if (tracked := self._models.tracked_through(function)) is not None and (model := tracked.model()) is not None:
            self.running = _Call(id(frame), ForwardToken(model, args, kwargs, True, tracked))
            self._forward.enter(self.running.token)

    def give_way(self) -> None:
        """To a model's own call inside it."""
        if (running := self.running) is not None and running.recorded is None:
            self.running = None
            self._forward.leave(running.token, None, False)

    def on_backward(self, makes_graph: bool) -> None:
        """The function's forward ends where its backward begins."""
        if (running := self.running) is None or makes_graph or running.token.call is None:
            return
        if running.recorded is None:
            running.recorded = running.token.call
            self._forward.leave(running.token, None, True)
        else:
            running.recorded.call_cost = CallCost(None, running.recorded.call_cost.model)
            self._errors.warn("several batches", SEVERAL_BATCHES)
