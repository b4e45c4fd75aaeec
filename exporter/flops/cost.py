"""The cost model: FLOPs per token, per attention pair and per sample, applied to a batch."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from operator import mul
from typing import Literal, NamedTuple

from .conventions import Convention

Unit = Literal["token", "logit", "pair", "sample", "call"]

TEXT = "text"
DECODER = "decoder"
MEDIA = "media"
SOURCES = ("user", "formula", "trace", "estimate")  # from the most certain to the least


class InputLengths(NamedTuple):
    """One input of a batch. A token of `MEDIA` is a value or patch of an image or sound."""

    lengths: Sequence[int]  # of each document
    rows: int
    logits: int = 0  # positions of each row that reach the output head; 0 is all


Batch = Mapping[str, InputLengths]


@dataclass(frozen=True)
class Term:
    """Products that grow with one unit of one stream."""

    unit: Unit
    flops: float  # for one unit, forward and backward
    recomputed: float = 0  # for one unit, run again by activation checkpointing
    stream: str = TEXT
    keys: str | None = None  # the other stream of cross attention
    causal: bool = False
    window: int | None = None

    def units_x2(self, batch: Batch, convention: Convention) -> int:
        """Twice the number of units, so that half pairs stay whole numbers."""
        stream = batch.get(self.stream)
        if stream is None:
            return 0
        lengths, unit = stream.lengths, self.unit
        if unit == "token" or (unit == "logit" and not stream.logits):
            return 2 * sum(lengths)
        if unit == "logit":
            return 2 * sum(min(length, stream.logits) for length in lengths)
        if unit != "pair":
            return 2 * stream.rows if unit == "sample" else 2
        if self.keys is not None:
            keys = batch[self.keys].lengths if self.keys in batch else ()
            if len(keys) == len(lengths):
                return int(2 * sum(map(mul, lengths, keys)))
            return 2 * sum(lengths) * sum(keys) // max(len(keys), 1)
        squares: int = sum(map(mul, lengths, lengths))
        if not self.causal:
            return 2 * squares
        if self.window is None:
            return (convention.length_times_window + convention.window_squared + convention.length_squared) * squares
        windows = [min(length, self.window) for length in lengths]
        cut: int = convention.length_times_window * sum(map(mul, lengths, windows)) + convention.window_squared * sum(
            map(mul, windows, windows)
        )
        return cut + convention.length_squared * squares


@dataclass(frozen=True)
class CostModel:
    """A model's FLOPs as a function of its batch."""

    terms: tuple[Term, ...]
    source: str
    embedding_weights: int = 0  # of the token table, which verl's conventions bill
    core_parameters: int = 0  # used by one token, embeddings and head apart, which "6n" bills
    formula: Callable[[list[int]], float] | None = None  # a user's own, in place of all the above

    @cached_property
    def additive(self) -> bool:
        """Whether two batches cost what they would as one."""
        return self.formula is None and all(term.unit != "call" for term in self.terms)

    def flops_x2(self, batch: Batch, convention: Convention) -> tuple[float, float]:
        """Twice the (model, recomputed) FLOPs: exact integers wherever the terms are."""
        text = batch.get(TEXT) or batch.get(DECODER)
        if self.formula is not None:
            return 2 * self.formula(list(text.lengths) if text else [1] * batch[MEDIA].rows), 0
        model: float = 0
        recomputed: float = 0
        for term in self.terms:
            units = term.units_x2(batch, convention)
            model += term.flops * units
            recomputed += term.recomputed * units
        if convention.bills_embedding and text:
            model += 12 * self.embedding_weights * sum(text.lengths)
        elif convention.parameters_only and self.source != "user":
            counted = 12 * self.core_parameters * (sum(text.lengths) if text else batch[MEDIA].rows)
            return counted, counted * recomputed / model if recomputed else 0
        return model, recomputed

    def flops(self, batch: Batch, convention: Convention) -> int:
        return int(self.flops_x2(batch, convention)[0] // 2)


ZERO_COST = CostModel((), SOURCES[0])  # a lookup or a norm that is called on its own


def merged(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Sums the terms that grow alike, so that pricing a batch does not depend on the model's depth."""
    sums: dict[tuple[Unit, str, str | None, bool, int | None], list[float]] = {}
    for term in terms:
        total = sums.setdefault((term.unit, term.stream, term.keys, term.causal, term.window), [0, 0])
        total[0] += term.flops
        total[1] += term.recomputed
    return tuple(Term(key[0], flops, again, *key[1:]) for key, (flops, again) in sums.items() if flops)


def text_batch(lengths: Sequence[int]) -> Batch:
    return {TEXT: InputLengths(lengths, len(lengths))}
