"""Deciding what each product of a watched forward grows with: tokens, pairs or samples."""

import math
import weakref
from collections import Counter, defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from torch import nn

from ...flops.cost import ALL_PAIRS, MEDIA, Matrix, Pattern, Term, Unit
from .attention_masks import AttentionClue
from .model_facts import ModelFacts

_ROUTER_REACH = 8  # products from a router to the last of its experts' matrices


@dataclass(eq=False)
class WeightRef:
    """A weight that is meant for a product."""

    reference: weakref.ref[nn.Module]  # to its module
    name: str
    path: str
    counted: bool = False
    used_plainly: bool = False  # added to an activation, say, as a position table is

    @property
    def module(self) -> nn.Module:
        module = self.reference()
        assert module is not None, "only asked while the model is alive"
        return module


@dataclass(frozen=True)
class InputShape:
    """One input of the watched batch, padding included."""

    rows: int
    width: int
    logits: int = 0
    is_patches: bool = False  # of several images, end to end
    documents: tuple[int, ...] = ()  # the real lengths, once they have been read
    labels: int = 0  # how many tokens have one, if that has been read

    def is_labelled_count(self, count: float) -> bool:
        """Give or take a shift by one in each row. Where nearly all tokens have a label, it cannot be told."""
        real = sum(self.documents)
        shows_choice = self.labels < real - 2 * self.rows or (count != real and count < self.tokens - self.rows)
        return self.labels > 0 and shows_choice and 0 <= self.labels - count <= self.rows

    @property
    def tokens(self) -> int:
        return self.rows * self.width


@dataclass(frozen=True)
class TracedMatmul:
    """A product that ran."""

    kind: Literal["weight", "activations", "constants"]
    macs: float
    gradients: float
    recomputed: float
    stream: str
    uses: float = 0  # of each weight
    outputs: int = 0  # for each use
    stack: int = 1  # of weights that were applied at once, each to its own rows
    keys: str | None = None
    dims: tuple[int, ...] = ()
    layer: int = 0  # tells apart the calls of attention modules; 0 outside one
    fused_attention: bool = False  # then dims is (batch, queries, keys)
    in_experts: bool = False
    weight: object = None  # equal for the products by one weight, if that can be told
    all_uses: float = 0  # of that weight, over all of them
    clue: AttentionClue | None = None  # what its call showed of the pattern, which comes before the two hints
    causal: bool | None = False  # None until the whole forward has been seen
    window: int | None = None
    matrices: tuple[WeightRef, ...] = ()
    nodes: range = range(0)  # of autograd, one of which a backward runs if it reaches the product
    is_hidden: bool = False  # it is known only from a weight that a layer has, or that a kernel was given
    weight_shape: tuple[int, ...] = ()  # of one matrix or of a convolution's weight, where that is known
    experts: int = 1  # such matrices that its rows are shared out among

    @property
    def side(self) -> int:
        """The length that attends to itself, if the product is square in one."""
        if self.fused_attention:
            return self.dims[1] if self.dims[1] == self.dims[2] else 0
        if self.clue is not None and self.clue.shape is not None and len(set(self.clue.shape)) == 1:
            return self.clue.shape[0]
        sizes = self.dims[-3:]
        return next((size for size in sizes if sizes.count(size) > 1), 0) if self.layer else 0

    def shown_pattern(self, extent: InputShape) -> Pattern | None:
        if self.clue is None:
            return None
        return self.clue.resolve(extent.documents if self.side == extent.width else (), extent.rows)


def _is_square_in(seen: TracedMatmul, extent: InputShape) -> bool:
    width = extent.width
    if seen.fused_attention:
        return min(seen.dims[1:]) >= width
    dims = seen.dims[1:] if len(seen.dims) > 3 and seen.dims[0] == extent.rows else seen.dims
    if dims.count(width) > 1:
        return True
    # Multi-query attention folds its heads into the queries, and a learned prefix lengthens the keys.
    return bool(seen.layer) and (
        (width in dims and any(size > width and size % width == 0 for size in dims[-3:]) and len(dims) <= 4)
        or seen.side > width
    )


def _unit_of_attention(seen: TracedMatmul, extent: InputShape, in_layer: int) -> tuple[Unit, float]:
    """`in_layer` is how many products the same call of an attention module made."""
    side, documents = seen.side, extent.documents
    if seen.stream == MEDIA and extent.is_patches:
        one_for_each_image = side in documents and in_layer <= 2 * len(documents)
        return ("pair", side * extent.width) if one_for_each_image else ("token", extent.tokens)
    if seen.stream == MEDIA:
        # Attention within windows has them in its batch dimension, and grows only as the image does.
        whole = side and (seen.dims[0] == extent.rows or (len(seen.dims) == 3 and not seen.fused_attention))
        return ("pair", extent.tokens * extent.width) if whole else ("token", extent.tokens)
    if seen.fused_attention and seen.dims[0] == 1 < extent.rows and side in (extent.tokens, sum(documents)):
        return "pair", side * side  # all the rows end to end, for a kernel that is told their bounds
    if side != extent.width and side in documents and len(documents) > extent.rows:
        return "pair", sum(length * length for length in documents)  # one call for each document
    # A shorter row, such as the tokens that a router picked, is still one sequence.
    is_shorter_row = seen.clue is not None and side and seen.dims[0] == extent.rows and 4 * side >= extent.width
    if _is_square_in(seen, extent) or (is_shorter_row and (seen.fused_attention or len(seen.dims) <= 5)):
        return "pair", extent.tokens * extent.width
    return "token", extent.tokens


def _unit_of(seen: TracedMatmul, extents: Mapping[str, InputShape], in_layer: int) -> tuple[Unit, float]:
    """The unit, and how many of it the watched batch had."""
    extent = extents[seen.stream]
    if seen.kind == "constants":
        return "call", 1
    if seen.kind == "activations":
        if seen.keys is not None:
            return "pair", extent.tokens * extents[seen.keys].width
        return _unit_of_attention(seen, extent, in_layer)
    if 0 < extent.logits < extent.width and seen.uses == extent.rows * extent.logits:
        return "logit", seen.uses
    for uses in () if seen.in_experts else (seen.uses, seen.all_uses):
        if extent.is_labelled_count(uses):
            return "label", uses
    if seen.uses == extent.rows and not seen.in_experts and not extent.is_patches and extent.width > 1:
        return "sample", extent.rows
    return "token", sum(extent.documents) if _skips_padding(seen, extent) else extent.tokens


def _skips_padding(seen: TracedMatmul, extent: InputShape) -> bool:
    takes_them_all = seen.kind == "weight" and not seen.in_experts and seen.uses == sum(extent.documents)
    real = sum(extent.documents)
    # A packed recurrent layer meets each real token over several products.
    takes_them_in_turn = real and seen.all_uses % real == 0 and seen.all_uses % extent.tokens
    return bool(takes_them_all or takes_them_in_turn) and 0 < real < extent.tokens


def _with_all_uses(products: list[TracedMatmul]) -> list[TracedMatmul]:
    """A loss may apply the head in slices."""
    uses = defaultdict[object, float](float)
    for seen in products:
        uses[seen.stream, seen.weight] += seen.uses
    return [
        seen if seen.weight is None else replace(seen, all_uses=uses[seen.stream, seen.weight]) for seen in products
    ]


def _routed_shares(products: list[TracedMatmul], chosen: int) -> list[float]:
    """Of each product, the share that tokens were sent to, where experts run on buffers of a fixed size.

    They follow a router, which has an output for each of them. Each token fills `chosen` of their slots; if that is
    not known, as many as fit whole.
    """
    shares = [1.0] * len(products)
    done = 0
    for index, seen in enumerate(products):
        if seen.kind != "weight" or index < done or not seen.uses:
            continue
        earlier = [each for each in products[max(0, index - _ROUTER_REACH) : index] if each.kind == "weight"]
        if seen.stack > 1:
            routers = [each for each in earlier if each.outputs == seen.stack and each.stack == 1]
            done = index + 1
        else:  # each expert is a module of its own, and they run one after another
            unlike = (
                at for at in range(index, len(products)) if products[at].uses != seen.uses or products[at].stack > 1
            )
            done = next(unlike, len(products))
            routers = [each for each in earlier[-1:] if each.outputs > 1 and (done - index) % each.outputs == 0]
            routers = [each for each in routers if seen.uses < each.uses]
        if routers and (slots := routers[-1].outputs * seen.uses / routers[-1].uses) > 1:
            shares[index:done] = [min(1, (chosen or int(slots)) / slots)] * (done - index)
    return shares


def _as_on_own_slice(seen: TracedMatmul, extent: InputShape, ranks: int) -> TracedMatmul:
    """Under context parallelism, an attention over whole rows has the same cost for each pair as one over slices."""
    if ranks == 1 or seen.kind != "activations" or extent.width * ranks not in seen.dims[1:]:
        return seen
    dims = (extent.rows, extent.width, extent.width)
    return replace(seen, macs=seen.macs / ranks, dims=dims, fused_attention=True)


def attribute(products: list[TracedMatmul], extents: Mapping[str, InputShape], facts: ModelFacts) -> list[Term]:
    """A term for each product."""
    # Where a rank's pieces of documents are all that is known of them, attention is taken to keep them apart.
    honours_documents = facts.is_library_model or facts.context_parallel > 1
    products = [_as_on_own_slice(seen, extents[seen.stream], facts.context_parallel) for seen in products]
    products = _with_all_uses(products)
    in_layer = Counter(seen.layer for seen in products if seen.kind == "activations")
    terms = []
    for seen, share in zip(products, _routed_shares(products, facts.chosen_experts), strict=True):
        extent = extents[seen.stream]
        unit, count = _unit_of(seen, extents, in_layer[seen.layer])
        flops = 2 * seen.macs * share / count
        term = Term(unit, flops * (1 + seen.gradients), flops * seen.recomputed, seen.stream)
        if seen.macs and len(seen.weight_shape) > 1:
            rows = seen.macs * share / count / seen.experts / math.prod(seen.weight_shape)
            term = replace(term, matrices=((Matrix.of(seen.weight_shape, rows, seen.gradients), 1),))
        if unit == "pair" and seen.keys is not None:
            term = replace(term, keys=seen.keys)
        elif unit == "pair":
            pattern = _pattern_of(seen, extent)
            term = replace(term, pattern=replace(pattern, across_documents=False) if honours_documents else pattern)
        elif _skips_padding(seen, extent):
            term = replace(term, skips_padding=True)
        terms.append(term)
    return terms


def _pattern_of(seen: TracedMatmul, extent: InputShape) -> Pattern:
    shown = seen.shown_pattern(extent)
    if seen.stream == MEDIA:  # whose window would be in other units than its values
        return Pattern(causal=True) if (shown.causal if shown else seen.causal) else ALL_PAIRS
    if shown is None:
        return Pattern(bool(seen.causal), seen.window if seen.causal else None)
    # A window that no document of this batch reaches past cannot show.
    unseen = seen.window is not None and seen.window >= max(extent.documents or (seen.side,)) and shown.causal
    return replace(shown, window=seen.window) if unseen and shown.window is None else shown


def runs_along_rows(products: list[TracedMatmul], stream: str, extent: InputShape) -> bool:
    """Whether attention ran over what was taken for the batch dimension."""
    sides = {seen.side for seen in products if seen.stream == stream and seen.kind == "activations" and seen.layer}
    return extent.rows in sides and extent.width not in sides
