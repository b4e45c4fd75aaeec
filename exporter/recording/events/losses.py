"""Reading the losses of a step."""

import math
import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from ...adapters.interface import Args, FoundLoss, GivesLossFactor, Kwargs
from ...core.records import Loss, ModelLoss, Reading
from ...introspection import batch_inputs, module_info
from ...runtime.errors import ErrorReporter
from ...torch_compat import autograd_graph, capabilities, private_api
from ...torch_compat.private_api import dynamo_skip_recursive
from ..models.run_info import RunInfoBuilder
from ..steps.captured_graphs import CapturedGraphs
from ..steps.open_step import OpenStep
from ..timing.phase_tracker import PhaseTracker
from ..timing.sampling import Detail


def _mean(loss: Any) -> float:
    return loss if type(loss) is float else float(np.mean(loss))  # nn.DataParallel gives one for each device


def _per_token(loss: Any, tokens: Any) -> float:
    return _mean(loss) / max(_mean(tokens), 1)


def _descended(root: Any, gradient: Any, scale: Any) -> float | None:
    divisor = 1.0 if scale is None else _mean(scale)
    weight = 1.0 if gradient is None else _mean(gradient)
    scaled = _mean(root) * weight
    if divisor:
        return scaled / divisor
    return None if math.isfinite(scaled) else scaled  # a scaler that skips for long enough halves its scale to 0


class ReturnedLoss(NamedTuple):
    """The tensors of a forward's loss."""

    loss: Tensor
    weight: float | None
    balance: Tensor | None  # of its experts' loads
    balance_factor: float | None
    is_token_mean: bool

    def detached(self) -> "ReturnedLoss":
        return self._replace(loss=self.loss.detach(), balance=None if self.balance is None else self.balance.detach())


class LossRecorder:
    """Reads the losses that models return, and that trainers and backward are given, now or at a graph's replays."""

    def __init__(
        self,
        step: OpenStep,
        phases: PhaseTracker,
        graphs: CapturedGraphs,
        run: RunInfoBuilder,
        detail: Detail,
        errors: ErrorReporter,
    ) -> None:
        self.detail = detail
        self._step = step
        self._phases = phases
        self._graphs = graphs
        self._run = run
        self._errors = errors
        self._scaler: Callable[[], Any] = lambda: None
        self._saw_scaling = False  # since the scaler's last update
        self._knows_nodes = capabilities.has("nodes")

    def _read(self, convert: Callable[..., Any], *tensors: Tensor | None) -> Reading:
        began = perf_counter()
        reading: Reading = self._phases.timeline.read(convert, *tensors)
        self.detail.charge(perf_counter() - began)
        return reading

    # The model's

    def in_output(
        self, module: nn.Module, output: Any, had_targets: bool, is_divided: bool, is_library_model: bool
    ) -> ReturnedLoss | None:
        """With `is_divided`, by the whole step's tokens, the losses of the micro-batches add up."""
        if (loss := batch_inputs.loss_in(output, had_targets)) is None:
            return None
        self._run.note_model_loss()
        balance = batch_inputs.router_loss_in(output)
        factor = None if balance is None else module_info.router_loss_factor(module)
        return ReturnedLoss(loss, 1.0 if is_divided else None, balance, factor, is_divided or is_library_model)

    def read_returned(self, returned: ReturnedLoss | None) -> ModelLoss | None:
        if returned is None or not self.detail.on:
            return None
        loss = ModelLoss(None, None, returned.is_token_mean)
        if not self._step.losses.trainer_spoke:
            loss.whole = Loss(self._read(_mean, returned.loss), returned.weight)
            loss.node = self._node_of(returned.loss)
            self._step.losses.latest = loss.whole.reading
        if returned.balance is not None:
            factor = returned.balance_factor
            reading = Reading() if factor is None else self._read(lambda each: factor * _mean(each), returned.balance)
            loss.auxiliary = Loss(reading, returned.weight)
        return loss if loss.whole or loss.auxiliary else None

    def _node_of(self, tensor: Tensor) -> int | None:
        node = tensor.grad_fn
        return autograd_graph.number_of(node) if self._knows_nodes and node is not None else None

    # The trainer's

    @dynamo_skip_recursive
    def on_trainer_loss(self, find: Callable[..., FoundLoss | None], *call: Any) -> None:
        """`find` gets from `call` the loss that a trainer passes to backward, before any loss scaling."""
        try:
            if (found := find(*call)) is not None:
                self._take_of_trainer(found)
        except Exception as error:
            self._errors.report("capture", error)

    def _take_of_trainer(self, found: FoundLoss) -> None:
        loss = private_api.plain_scalar(found.loss)
        if loss is None and found.loss is not None:
            return
        self._step.losses.trainer_speaks = True
        if self._graphs.capture is None:
            if loss is not None:
                self._phases.read_from(loss)
            self._add_of_trainer(found._replace(loss=loss))
        else:
            self._graphs.defer(
                partial(self._add_of_trainer, found._replace(loss=None if loss is None else loss.detach()))
            )

    def _add_of_trainer(self, found: FoundLoss) -> None:
        step = self._step
        step.losses.trainer_speaks = True
        if found.loss is None or not self.detail.on:
            return
        # There is one for each forward. That of a cached loss comes before its forwards, which run within backward.
        taken = len(step.losses.gathered.of_trainer) if step.losses.gathered else 0
        if taken <= step.forwards or not step.saw_model_call:
            tensors = (found.loss,) if found.tokens is None else (found.loss, found.tokens)
            reading = self._read(_mean if found.tokens is None else _per_token, *tensors)
            step.losses.add_of_trainer(Loss(reading, found.weight))

    # Backward's

    @dynamo_skip_recursive
    def on_scaling(self, scaler: Any) -> None:
        self._scaler = weakref.ref(scaler)
        self._saw_scaling = True

    @dynamo_skip_recursive
    def on_scaler_update(self, scaler: Any) -> None:
        """Later backwards may have no scaler. But one whose scaling compiled code has hidden will go on with it."""
        self._scaler = (lambda: None) if self._saw_scaling else weakref.ref(scaler)
        self._saw_scaling = False

    def scale(self) -> Tensor | None:
        """By which a gradient scaler has multiplied what backward is given, if that is known."""
        scaler = self._scaler()
        is_known = scaler is not None and scaler.is_enabled() and capabilities.has("scaler")
        return private_api.loss_scale(scaler) if is_known else None

    @dynamo_skip_recursive
    def on_factor(self, role: GivesLossFactor, args: Args, kwargs: Kwargs) -> None:
        with self._errors.guard("capture"):
            if (losses := self._step.losses.gathered) is not None:
                factor = role.find(args, kwargs)
                losses.factor = self._read(_mean, factor) if isinstance(factor, Tensor) else Reading(factor)

    @dynamo_skip_recursive
    def on_backward(self, roots: tuple[Any, ...], gradients: tuple[Any, ...], caller: FrameType) -> None:
        """`caller` is the frame of `torch.autograd.backward`, which makes gradients of 1 if it is given none."""
        try:
            if not self._step.losses.trainer_speaks:
                were_given = caller.f_locals.get("grad_tensors", True) is not None
                self._take_of_backward(roots, gradients if were_given else None)
        except Exception as error:
            self._errors.report("capture", error)

    def _take_of_backward(self, roots: tuple[Any, ...], gradients: tuple[Any, ...] | None) -> None:
        """A root of more than one number is no loss."""
        scaler = self._scaler()
        if scaler is not None and scaler.is_enabled() and not capabilities.has("scaler"):
            return
        scale = self.scale()
        for index, root in enumerate(map(private_api.plain_scalar, roots)):
            if root is None:
                continue
            gradient = None if gradients is None else private_api.plain_scalar(gradients[index])
            if self._graphs.capture is None:
                self._phases.read_from(root)
                self._add_of_backward(root, gradient, scale)
            else:
                self._graphs.defer(partial(self._add_of_backward, root.detach(), gradient, scale))

    def _add_of_backward(self, root: Tensor, gradient: Tensor | None, scale: Tensor | None) -> None:
        if not self.detail.on:
            return
        losses = self._step.losses
        latest = losses.gathered.of_model[-1] if losses.gathered and losses.gathered.of_model else None
        is_plain = gradient is None and scale is None
        if is_plain and latest and latest.whole and latest.node is not None and latest.node == self._node_of(root):
            losses.add_of_backward(Loss(latest.whole.reading, 1.0))  # which saves a copy from the device
        else:
            losses.add_of_backward(Loss(self._read(_descended, root, gradient, scale), 1.0))
