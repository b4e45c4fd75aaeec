"""The cost model: FLOPs per token, per attention pair and per sample, applied to a batch."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from operator import mul
from typing import Literal, NamedTuple

from .conventions import Convention

Unit = Literal["token", "logit", "label", "pair", "sample", "call"]

TEXT = "text"
DECODER = "decoder"
MEDIA = "media"
SOURCES = ("user", "formula", "trace", "observed", "estimate")  # from the most certain to the least


class InputLengths(NamedTuple):
    """One input of a batch. A token of `MEDIA` is a value or patch of an image or sound."""

    lengths: Sequence[int]  # of each document
    rows: int
    logits: int = 0  # positions of each row that reach the output head; 0 is all
    real: Sequence[int] | None = None  # the lengths without padding, where `lengths` have it
    labels: int | None = None  # how many tokens have one
    continued: Sequence[tuple[int, int]] = ()  # (start, length) of those that are later pieces of a document


Batch = Mapping[str, InputLengths]


@dataclass(frozen=True)
class Pattern:
    """Which keys of its document a query attends to."""

    causal: bool = False
    window: int | None = None  # the most keys that it sees; if not causal, on each side
    chunk: int | None = None  # it sees only the keys in its own chunk of this many tokens
    density: float = 1  # the share of those pairs that a mask of no known form keeps
    across_documents: bool = False  # it sees the other documents of its row too

    def pairs_x2(self, lengths: Sequence[int], convention: Convention) -> float:
        """Twice the number of pairs, so that half pairs stay whole numbers."""
        squares: int = sum(map(mul, lengths, lengths))
        if convention.length_squared or convention.parameters_only:
            return convention.length_squared * squares
        if self.chunk is not None:
            squares = sum(length // self.chunk * self.chunk**2 + (length % self.chunk) ** 2 for length in lengths)
        if self.window is None or not (self.causal or convention.window_squared):
            each = convention.length_times_window + convention.window_squared if self.causal else 2
            return self.density * each * squares
        windows = [min(length, self.window) for length in lengths]
        cut: int = convention.length_times_window * sum(map(mul, lengths, windows))
        cut += convention.window_squared * sum(map(mul, windows, windows))
        return self.density * (1 if self.causal else 2) * cut


ALL_PAIRS, CAUSAL = Pattern(), Pattern(causal=True)


class Matrix(NamedTuple):
    """A weight as its products meet it. A convolution's `inner` is its input channels times its `kernel`."""

    inner: int
    columns: int
    rows: float = 1  # for one unit. An expert has its share of the tokens
    passes: float = 3  # the forward's product, and one for each gradient
    kernel: int = 1

    @classmethod
    def of(cls, shape: Sequence[int], rows: float, gradients: float) -> "Matrix":
        """For a linear layer's weight or a convolution's. Rounding lets the many experts of a model be one."""
        kernel = math.prod(shape[2:])
        return cls(math.prod(shape[1:]), shape[0], float(f"{rows:.2g}"), round(1 + gradients), kernel)


@dataclass(frozen=True)
class Term:
    """Products that grow with one unit of one stream."""

    unit: Unit
    flops: float  # for one unit, forward and backward
    recomputed: float = 0  # for one unit, run again by activation checkpointing
    stream: str = TEXT
    keys: str | None = None  # the other stream of cross attention
    pattern: Pattern = ALL_PAIRS
    skips_padding: bool = False  # it runs on the real tokens alone
    # The weights that it multiplies by, as far as they are known, each with its share of `flops`.
    matrices: tuple[tuple[Matrix, float], ...] = field(default=(), compare=False)

    def scaled(self, factor: float) -> "Term":
        return replace(self, flops=self.flops * factor, recomputed=self.recomputed * factor)

    def units_x2(self, batch: Batch, convention: Convention) -> float:
        """Twice the number of units, so that half pairs stay whole numbers."""
        stream = batch.get(self.stream)
        if stream is None:
            return 0
        lengths, unit = stream.real if self.skips_padding and stream.real is not None else stream.lengths, self.unit
        if unit == "label" and stream.labels is not None:
            return 2 * stream.labels
        if unit in ("token", "label") or (unit == "logit" and not stream.logits):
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
        if self.pattern.across_documents and len(lengths) > stream.rows:
            lengths = [sum(lengths) // stream.rows] * stream.rows
        return _of_pieces(lambda each: self.pattern.pairs_x2(each, convention), lengths, stream.continued)


def _of_pieces(
    amount: Callable[[Sequence[int]], float], lengths: Sequence[int], continued: Sequence[tuple[int, int]]
) -> float:
    """A piece has what its document has up to the piece's end, less what it has up to its start."""
    if not continued:
        return amount(lengths)
    starts, own = zip(*continued, strict=True)
    return amount(lengths) - amount(own) + amount(list(map(sum, continued))) - amount(starts)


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
        if (formula := self.formula) is not None:
            lengths, continued = (text.lengths, text.continued) if text else ([1] * batch[MEDIA].rows, ())
            return 2 * _of_pieces(lambda each: formula(list(each)), lengths, continued), 0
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

    def scaled(self, factor: float) -> "CostModel":
        return self if factor == 1 else replace(self, terms=tuple(term.scaled(factor) for term in self.terms))


ZERO_COST = CostModel((), SOURCES[0])  # a lookup or a norm that is called on its own


def merged(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Sums the terms that grow alike, so that pricing a batch does not depend on the model's depth."""
    alike: dict[object, list[Term]] = defaultdict(list)
    for term in terms:
        alike[term.unit, term.stream, term.keys, term.pattern, term.skips_padding].append(term)
    return tuple(total for total in map(_summed, alike.values()) if total.flops or total.recomputed)


def _summed(terms: list[Term]) -> Term:
    flops, recomputed = sum(term.flops for term in terms), sum(term.recomputed for term in terms)
    shares: dict[Matrix, float] = defaultdict(float)
    for term in terms:
        for matrix, share in term.matrices if term.flops else ():
            shares[matrix] += share * term.flops / flops
    return replace(terms[0], flops=flops, recomputed=recomputed, matrices=tuple(shares.items()))


def text_batch(lengths: Sequence[int]) -> Batch:
    return {TEXT: InputLengths(lengths, len(lengths))}
