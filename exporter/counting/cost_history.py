"""Predicting what a call costs from the measurements of earlier calls of its kind, and how sure that is."""

import math
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from itertools import combinations_with_replacement
from typing import Any

import numpy as np

from ..flops.conventions import CONVENTIONS
from ..flops.cost import Batch, CostModel

MAX_SAMPLES = 24
MAX_FITTED_SIZES = 6
SETTLING_SAMPLES = 3  # that agree with each other and with none before them, so the model has changed for good
_SAME = 1e-6

Sizes = tuple[float, ...]  # of a call: its rows, then what each argument holds for one row


def _flops(cost: CostModel, batch: Batch) -> float:
    return cost.flops_x2(batch, CONVENTIONS["masked"])[0]


@dataclass(eq=False)
class MeasuredCall:
    """One measured call."""

    sizes: Sizes
    nodes: int  # that its forward added to autograd's graph, which differ where other code ran
    cost: CostModel
    batch: Batch  # as it ran
    shapes: Batch  # the same, as far as its shapes tell
    errors: dict["MeasuredCall", float] = field(default_factory=dict)  # of its cost on the batch of each other sample

    @cached_property
    def flops_by_shapes(self) -> float:
        return _flops(self.cost, self.shapes)

    def error_of(self, cost: CostModel) -> float:
        truth, predicted = _flops(self.cost, self.batch), _flops(cost, self.batch)
        return abs(predicted - truth) / truth if truth else float(bool(predicted))

    def error_on(self, other: "MeasuredCall") -> float:
        if other not in self.errors:
            self.errors[other] = other.error_of(self.cost)
        return self.errors[other]


@dataclass(frozen=True)
class Prediction:
    """A cost, and the share by which it may be off."""

    cost: CostModel
    doubt: float


def _logs(sizes: list[Sizes]) -> Any:
    return np.log(np.maximum(np.abs(np.array(sizes, dtype=float)), 1e-3))


def _products(sizes: list[Sizes]) -> Any:
    """What costs are sums of: a constant, and the rows times up to two of the sizes that vary."""
    table = np.array(sizes, dtype=float)
    varying = [column for column in table.T[1:] if np.ptp(column)][:MAX_FITTED_SIZES]
    factors = combinations_with_replacement([np.ones(len(table)), *varying], 2)
    return np.array([np.ones(len(table)), *(table[:, 0] * one * other for one, other in factors)]).T


class CostHistory:
    """The measured calls of one kind."""

    def __init__(self) -> None:
        self.samples: list[MeasuredCall] = []
        self.noise = 0.0  # by how much calls that looked the same have differed
        self.nodes_are_idle = False  # calls with other numbers of nodes have cost the same
        self.follows_nodes = False  # ... or have not

    def add(self, sample: MeasuredCall) -> None:
        latest = [*self.samples[1 - SETTLING_SAMPLES :], sample]
        earlier = [each for each in self.samples[: 1 - SETTLING_SAMPLES] if self._is_twin(each, sample)]
        is_steady = len(latest) == SETTLING_SAMPLES and all(sample.error_on(each) < _SAME for each in latest)
        if is_steady and earlier and all(sample.error_on(each) > _SAME for each in earlier):
            self.samples = latest
        else:
            self.samples = [*self.samples[1 - MAX_SAMPLES :], sample]
        twins = defaultdict[object, list[MeasuredCall]](list)
        for each in self.samples:
            each.errors = {other: error for other, error in each.errors.items() if other in self.samples}
            twins[each.sizes, each.nodes].append(each)
        self.noise = max(group[-1].error_on(each) for group in twins.values() for each in group)
        is_lawful = self._best_law(self.samples)[1] < _SAME
        nodes_vary = len({each.sizes for each in self.samples}) < len(twins)
        self.nodes_are_idle, self.follows_nodes = nodes_vary and is_lawful, nodes_vary and not is_lawful

    @staticmethod
    def _is_twin(one: MeasuredCall, other: MeasuredCall) -> bool:
        return (one.sizes, one.nodes) == (other.sizes, other.nodes)

    @staticmethod
    def _best_law(samples: list[MeasuredCall]) -> tuple[CostModel, float]:
        """The sample's cost that best predicts the others, and its worst error."""
        errors = [(max(map(each.error_on, samples)), each.cost) for each in reversed(samples)]
        error, cost = min(errors, key=lambda pair: pair[0])
        return cost, error

    def knows(self, sizes: Sizes) -> bool:
        return any(each.sizes == sizes for each in self.samples)

    def ignores_size(self, index: int) -> bool:
        """Whether one cost has held for three values of it, some of them far apart."""
        values = {abs(each.sizes[index]) for each in self.samples}
        return len(values) > 2 and max(values) > 1.5 * min(values) and self._best_law(self.samples)[1] < _SAME

    def reaches(self, sizes: Sizes, ratio: float) -> bool:
        """Whether no size but the rows is more than `ratio` times the largest that was measured."""
        return all(
            size <= ratio * max(abs(each.sizes[at]) for each in self.samples) for at, size in enumerate(sizes) if at
        )

    def predict(self, sizes: Sizes, nodes: int, shapes: Batch) -> Prediction | None:
        """The surest prediction that the samples allow. None without any."""
        best = None
        for prediction in self._predictions(sizes, nodes, shapes) if self.samples else ():
            best = prediction if best is None or prediction.doubt < best.doubt else best
            if best.doubt < _SAME:
                break
        return best and Prediction(best.cost, max(best.doubt, self.noise))

    def _predictions(self, sizes: Sizes, nodes: int, shapes: Batch) -> Iterator[Prediction]:
        alike = [each for each in self.samples if each.nodes == nodes]
        if twins := [each for each in alike if each.sizes == sizes]:
            mean, latest = np.mean([_flops(each.cost, shapes) for each in twins]), twins[-1].cost
            yield Prediction(latest.scaled(mean / _flops(latest, shapes)) if self.noise > _SAME and mean else latest, 0)
            return
        yield self._by_law(self.samples, sizes)
        if alike and len(alike) < len(self.samples):
            yield self._by_law(alike, sizes)
        for counts_nodes in (False, True):
            if (fitted := self._by_fit(sizes, nodes if counts_nodes else None, shapes)) is not None:
                yield fitted

    def _by_law(self, samples: list[MeasuredCall], sizes: Sizes) -> Prediction:
        """One sample's terms hold for the sizes that have been varied among those that they predict."""
        cost, error = self._best_law(samples)
        logs = _logs([*(each.sizes for each in samples), sizes])
        steps, wanted = logs[:-1] - logs[0], logs[-1] - logs[0]
        weights = np.linalg.lstsq(steps.T, wanted, rcond=1e-9)[0]
        untried = math.expm1(min(float(np.abs(weights @ steps - wanted).max()), 10))
        return Prediction(cost, error * max(1.0, float(np.abs(weights).sum())) + untried)

    def _by_fit(self, sizes: Sizes, nodes: int | None, shapes: Batch) -> Prediction | None:
        """A least-squares fit of the totals, if there are more different samples than it has freedom."""
        points = [each.sizes if nodes is None else (*each.sizes, each.nodes) for each in self.samples]
        totals = np.array([each.flops_by_shapes for each in self.samples], dtype=float)
        table = _products([*points, sizes if nodes is None else (*sizes, nodes)])
        table /= np.maximum(np.abs(table).max(0), 1e-9)
        known, wanted = table[:-1], table[-1]
        if not totals.all():
            return None
        fit, _, rank, _ = np.linalg.lstsq(known / totals[:, None], np.ones(len(totals)), rcond=1e-10)
        weights = np.linalg.lstsq(known.T, wanted, rcond=1e-10)[0]
        spare, total = len(set(points)) - rank, float(wanted @ fit)
        nearest = self.samples[
            int(np.abs(_logs(points) - _logs([sizes if nodes is None else (*sizes, nodes)])).sum(1).argmin())
        ]
        if spare < 1 or total <= 0 or not np.allclose(weights @ known, wanted, atol=1e-7):
            return None
        error = float(np.abs(known @ fit / totals - 1).max()) * len(points) / spare
        magnified = max(1.0, float(np.abs(weights) @ totals) / total)
        return Prediction(nearest.cost.scaled(total / _flops(nearest.cost, shapes)), error * math.sqrt(magnified))
