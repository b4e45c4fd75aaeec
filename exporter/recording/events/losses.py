"""Reading the losses of a step."""

from functools import partial
from time import perf_counter
from typing import Any

import numpy as np
from torch import Tensor, nn

from ...adapters.interface import FoundLoss
from ...core.records import Loss, Reading
from ...introspection import batch_inputs, module_info
from ...torch_compat import private_api
from ..models.run_info import RunInfoBuilder
from ..steps.captured_graphs import CapturedGraphs
from ..steps.open_step import OpenStep
from ..timing.phase_tracker import PhaseTracker
from ..timing.sampling import Detail


def _mean(loss: Any) -> float:
    return loss if type(loss) is float else float(np.mean(loss))  # nn.DataParallel gives one for each device


def _per_token(loss: Any, tokens: Any) -> float:
    return _mean(loss) / max(_mean(tokens), 1)


class LossRecorder:
    """Adds the losses that models return and trainers are handed to the open step, or to a graph's replays."""

    def __init__(
        self, step: OpenStep, phases: PhaseTracker, graphs: CapturedGraphs, run: RunInfoBuilder, detail: Detail
    ) -> None:
        self.detail = detail
        self._step = step
        self._phases = phases
        self._graphs = graphs
        self._run = run

    def on_output(self, module: nn.Module, output: Any, had_targets: bool, is_divided: bool) -> None:
        """With `is_divided`, by the whole step's tokens, the losses of the micro-batches add up."""
        if (loss := batch_inputs.loss_in(output, had_targets)) is None:
            return
        self._run.note_model_loss()
        weight = 1.0 if is_divided else None
        balance = batch_inputs.router_loss_in(output)
        factor = None if balance is None else module_info.router_loss_factor(module)
        if self._graphs.capture is None:
            self._add_model_loss(loss, weight, balance, factor)
        else:
            kept = None if balance is None else balance.detach()
            self._graphs.defer(partial(self._add_model_loss, loss.detach(), weight, kept, factor))

    def _add_model_loss(self, loss: Tensor, weight: float | None, balance: Tensor | None, factor: float | None) -> None:
        if self.detail.on and not self._step.trainer_gives_loss:
            self._step.add_model_loss(self._read(FoundLoss(loss, weight)))
        if self.detail.on and balance is not None:
            read = self._phases.timeline.read
            reading = Reading() if factor is None else read(lambda each: factor * _mean(each), balance)
            self._step.add_auxiliary_loss(Loss(reading, weight))

    def on_trainer_loss(self, found: FoundLoss) -> None:
        """The loss that a trainer passes to backward, before any loss scaling."""
        if type(loss := private_api.local_part(found.loss)) is not Tensor or loss.numel() != 1:
            return
        if self._graphs.capture is None:
            self._add_trainer_loss(found._replace(loss=loss))
        else:
            self._graphs.defer(partial(self._add_trainer_loss, found._replace(loss=loss.detach())))

    def _add_trainer_loss(self, found: FoundLoss) -> None:
        if (
            self.detail.on
            and self._step.takes_trainer_loss
            and not (found.is_last_resort and self._step.has_model_loss)
        ):
            self._step.add_trainer_loss(self._read(found))

    def _read(self, found: FoundLoss) -> Loss:
        began = perf_counter()
        read = self._phases.timeline.read
        reading = read(_mean, found.loss) if found.tokens is None else read(_per_token, found.loss, found.tokens)
        self.detail.charge(perf_counter() - began)
        return Loss(reading, found.weight)
