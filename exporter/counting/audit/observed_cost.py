"""Building a cost model from the products that an audit saw."""

import math
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from itertools import combinations

from ...flops.cost import DECODER, MEDIA, TEXT, Matrix, Term, merged
from ..products.attention_masks import AttentionClue
from ..products.custom_operators import without_padded_values
from ..products.model_facts import ModelFacts
from ..products.operator_rules import Attention, Convolution, Product, Work
from ..products.terms import InputShape, TracedMatmul, attribute
from .backward_matching import Family, match
from .gaps import HiddenUse, hidden_convolution, hidden_uses, hides_weight_gradients, kernel_that_may_multiply
from .parsed_log import LoggedProduct, ParsedLog
from .weights import Sides, WeightInventory, sides_of

_NEGLIGIBLE = 0.015  # of a call's work
_LOOK_BACK = 4  # products between an attention's two, such as those of relative positions


@dataclass
class Observation:
    """What an audit saw of one call, and how far that can be trusted."""

    terms: tuple[Term, ...]
    was_reached: bool  # by a backward; if not, its gradients are assumed
    hidden: tuple[Term, ...] = ()  # weights that must have been multiplied out of sight, taken once for each token
    in_kernels: tuple[Term, ...] = ()  # weights that kernels were given, taken once for each of their rows
    hidden_head: tuple[Term, ...] = ()  # of which there is no doubt
    misses_products: bool = False  # of unknown size
    unaccounted: str = ""  # names the first weight or kernel that makes the view partial
    unpriced: str = ""  # names work that no prediction can have counted either
    backwards: int = 1
    macs_in_kernels: float = 0  # of the forward
    has_activation_products: bool = False
    guessed: tuple[Term, ...] = ()  # those of the terms whose pattern was not seen
    doubts: list[str] = field(default_factory=list)

    @property
    def is_partial(self) -> bool:
        return bool(self.hidden or self.in_kernels or self.hidden_head or self.misses_products)


@dataclass(frozen=True)
class _WeightUse:
    """A product, as one by a weight."""

    sides: Sides
    uses: int
    outputs: int
    stack: int = 1


class _Builder:
    """Describes each product of the forward as a trace would."""

    def __init__(
        self, extents: Mapping[str, InputShape], facts: ModelFacts, inventory: WeightInventory, reached: bool
    ) -> None:
        self.products: list[TracedMatmul] = []
        self._extents, self._facts, self._inventory, self._reached = extents, facts, inventory, reached
        self._stream = MEDIA if MEDIA in extents else next(iter(extents))  # of the latest product
        self._media_weights: set[Sides | None] = set()
        self._uses = defaultdict[tuple[str, Sides | None], list[int]](list)  # the products by each size of weight
        self._whole = {weight.sides for weight in inventory.weights if weight.is_whole_here}
        if all(weight.is_whole_here for weight in inventory.weights):
            self._whole = set()  # under tensor parallelism, plain weights can only be this rank's slices

    def _stream_of(self, size: float, of_rows: bool) -> str:
        """The stream whose tokens, or whose width, is that many."""
        sizes = {name: each.tokens if of_rows else each.width for name, each in self._extents.items() if name != MEDIA}
        fitting = [name for name, own in sizes.items() if own == size]
        return self._stream if self._stream in fitting or not fitting else fitting[0]

    def add(self, forward: list[LoggedProduct], families: Mapping[object, Family]) -> None:
        partners = self._attention_pairs(forward)
        for index, seen in enumerate(forward):
            family, work = families[seen.work.family], seen.work
            gradients = family.gradients / len(family.forward) if self._reached else 2 - (index == 0)
            base = TracedMatmul("weight", work.macs, gradients, family.recomputed / len(family.forward), self._stream)
            if isinstance(work, Attention):
                self._add_fused(base, without_padded_values(work, self._facts.attention_sizes), seen, index + 1)
            elif seen.note is not None and seen.note.density != 1:
                self.products.append(replace(base, kind="activations", macs=work.macs * seen.note.density))
            elif isinstance(work, Convolution):
                self._add_weight(replace(base, uses=work.macs / math.prod(work.weight), weight_shape=work.weight), None)
            elif not isinstance(work, Product):
                continue  # `match` has replaced a recurrence by its products
            elif index in partners:
                first, second = partners[index]
                self._add_unfused(base, forward[first].work, forward[first].clue or forward[second].clue, first + 1)  # type: ignore[arg-type]
            elif work.stack > 1 and self._facts.expert_parallel > 1 and self._facts.chosen_experts:
                # These experts ran for all ranks' tokens. This rank's share is the experts that its own were sent to.
                uses = self._extents[self._stream].tokens * self._facts.chosen_experts
                own = replace(base, macs=uses * work.inner * work.columns, uses=uses, outputs=work.columns)
                self._add_weight(own, sides_of(work.inner, work.columns))
            elif (weight := self._as_weight(work)) is not None:
                used = replace(base, uses=weight.uses, outputs=weight.outputs, stack=weight.stack)
                self._add_weight(replace(used, experts=max(weight.stack, work.stack)), weight.sides)
            elif not (self._inventory.recurrence_macs or (work.inner == 1 and not family.gradients)):
                self._add_other(base, work, bool(partners) or any(isinstance(each.work, Attention) for each in forward))
        if macs := self._inventory.recurrence_macs:
            stream = DECODER if DECODER in self._extents else TEXT if TEXT in self._extents else MEDIA
            self.products.append(TracedMatmul("weight", macs * self._extents[stream].tokens, 2, 0, stream))

    def _as_weight(self, work: Product) -> _WeightUse | None:
        """Which of its operands is a weight, and how that was used."""
        inventory = self._inventory
        for uses, outputs in ((work.rows, work.columns), (work.columns, work.rows)):
            sides = sides_of(work.inner, outputs)
            if (work.batch, sides) in inventory.stacks:
                return _WeightUse(sides, uses, outputs, work.batch)
            if sides in inventory.matrices and (work.batch == 1 or self._is_rows(work.batch * uses)):
                return _WeightUse(sides, work.batch * uses, outputs)
        if work.is_batched or (inventory.recurrence_macs and 1 in (work.rows, work.columns)):  # a step of the scan
            return None
        return _WeightUse(sides_of(work.inner, work.columns), work.rows, work.columns)

    def _is_rows(self, count: int) -> bool:
        """Whether a batched product by a weight's shape is that weight, given once for each row or chosen expert."""
        chosen = self._facts.chosen_experts
        return any(count in (each.tokens, each.tokens * chosen) for each in self._extents.values())

    def _attention_pairs(self, forward: list[LoggedProduct]) -> dict[int, tuple[int, int]]:
        """For each product of an unfused attention, the indices of its two products."""
        partners: dict[int, tuple[int, int]] = {}
        widths = {each.width * ranks for each in self._extents.values() for ranks in (1, self._facts.context_parallel)}
        for index, seen in enumerate(forward):
            if not isinstance(values := seen.work, Product):
                continue
            for at in range(index - 1, max(index - 1 - _LOOK_BACK, -1), -1):
                scores = forward[at].work
                if not isinstance(scores, Product) or at in partners:
                    continue
                fits = (scores.batch, scores.rows, scores.columns) == (values.batch, values.rows, values.inner)
                if fits and forward[at].clue is not None:
                    is_attention = scores.batch > 1 or scores.rows == scores.columns
                elif (
                    fits and not self._inventory.recurrence_macs and (scores.batch > 1 or scores.rows == scores.columns)
                ):
                    weight = self._as_weight(scores)
                    is_weight = weight is not None and weight.sides in self._inventory.matrices
                    is_attention = not is_weight and (scores.rows == scores.columns or scores.columns in widths)
                else:
                    continue
                if is_attention:
                    partners[at] = partners[index] = at, index
                    break
        return partners

    def _add_weight(self, product: TracedMatmul, sides: Sides | None) -> None:
        if sides is not None and not (self._stream == MEDIA and sides in self._media_weights):
            self._stream = self._stream_of(product.uses, of_rows=True)
        if self._stream == MEDIA:
            self._media_weights.add(sides)
        if sides in self._inventory.state_matrices:  # as in the formula, the first state counts as needing a gradient
            product = replace(product, gradients=product.gradients and 2 - (sides in self._inventory.frozen_matrices))
        self._uses[self._stream, sides].append(len(self.products))
        tensor = self._facts.tensor_parallel
        on_a_slice = product.uses * tensor == self._extents[self._stream].tokens  # as under sequence parallelism
        split = 1 if sides is None or (sides in self._whole and not on_a_slice) else tensor
        in_experts = bool(self._facts.chosen_experts) and sides is not None
        product = replace(product, weight_shape=sides or product.weight_shape)
        self.products.append(
            replace(product, macs=product.macs * split, stream=self._stream, in_experts=in_experts, weight=sides)
        )

    def _add_attention(self, product: TracedMatmul, dims: tuple[int, int, int], layer: int) -> None:
        shown = product.clue and product.clue.resolve((), dims[0])
        if shown and shown.causal and DECODER in self._extents:
            self._stream = DECODER
        stream = self._stream = self._stream_of(dims[1], of_rows=False)
        keys = None
        if stream == DECODER and not (shown.causal if shown else dims[1] == dims[2]):
            keys = TEXT if TEXT in self._extents else MEDIA if MEDIA in self._extents else None
        causal = {MEDIA: False, DECODER: True}.get(stream, self._facts.is_causal)
        self.products.append(
            replace(
                product,
                kind="activations",
                macs=product.macs * self._facts.tensor_parallel,
                stream=stream,
                keys=keys,
                dims=dims,
                layer=layer,
                fused_attention=True,
                causal=causal,
            )
        )

    def _add_fused(self, base: TracedMatmul, work: Attention, seen: LoggedProduct, layer: int) -> None:
        pairs, clue = work.batch * work.queries * work.keys, seen.clue
        query, key, value = (seen.note and seen.note.needs_gradient) or (True, True, True)
        for macs, wanted in ((work.score_macs, query + key), (work.value_macs, (query or key) + value)):
            part = replace(base, macs=pairs * macs, gradients=base.gradients * wanted / 2, clue=clue)
            self._add_attention(part, (work.batch, work.queries, work.keys), layer)

    def _add_unfused(self, base: TracedMatmul, scores: Product, clue: AttentionClue | None, layer: int) -> None:
        """Its batch also counts the heads, and so do its rows where they share their keys."""
        queries = clue.shape[0] if clue and clue.shape else scores.rows
        rows = self._extents[self._stream_of(queries, of_rows=False)].rows
        batch = rows if scores.batch % rows == 0 else scores.batch
        self._add_attention(replace(base, clue=clue), (batch, queries, scores.columns), layer)

    def _add_other(self, base: TracedMatmul, work: Product, beside_attention: bool) -> None:
        """A product of activations with no partner, as an indexer or relative positions make."""
        width, sizes = self._extents[self._stream].width, (work.batch, work.rows, work.inner, work.columns)
        is_square = beside_attention and width in sizes[1:] and sum(size % width == 0 for size in sizes) > 1
        dims, macs = (width, width) if is_square else (), base.macs * self._facts.tensor_parallel
        self.products.append(replace(base, kind="activations", macs=macs, dims=dims, causal=None))

    def find_head(self) -> None:
        """A fused loss may run the head in slices, on the labelled tokens alone, or on all but each row's last."""
        if (head := self._inventory.head) is None:
            return
        slices = [
            index
            for (stream, sides), indices in self._uses.items()
            if stream != MEDIA
            and sides
            and (sides == head or (sides not in self._inventory.matrices and set(sides) & set(head)))
            for index in indices
        ]
        if not slices:
            return
        extent = self._extents[self.products[slices[-1]].stream]
        uses = sum(self.products[index].macs for index in slices) / (head[0] * head[1])
        for index in slices:
            product = self.products[index]
            if uses == extent.tokens - extent.rows:
                self.products[index] = replace(product, macs=product.macs * extent.tokens / uses, uses=extent.tokens)
            elif extent.is_labelled_count(uses):
                self.products[index] = replace(
                    product, macs=product.macs * extent.labels / uses, uses=extent.labels, in_experts=False
                )

    def settle_causality(self) -> None:
        """What showed no pattern of its own follows the attention that did."""
        shown = [each.shown_pattern(self._extents[each.stream]) for each in self.products if each.stream == TEXT]
        causal = all(pattern.causal for pattern in filter(None, shown)) if any(shown) else self._facts.is_causal
        self.products = [replace(each, causal=causal) if each.causal is None else each for each in self.products]


def _add_hidden(result: Observation, use: HiddenUse, stream: str, extent: InputShape, facts: ModelFacts) -> None:
    weight = use.weight
    macs = use.times * weight.sides[0] * weight.sides[1] * min(facts.chosen_experts or weight.stack, weight.stack)
    split = 1 if weight.is_whole_here else facts.tensor_parallel
    term = Term("sample" if stream == MEDIA else "token", 2 * macs * split * (2 + weight.trained), stream=stream)
    term = replace(term, matrices=((Matrix.of(weight.sides, 1, 1 + weight.trained), 1),))
    result.unaccounted = result.unaccounted or use.where
    if weight.is_head:
        result.hidden_head += (replace(term, unit="logit"),)
    elif use.rows and (weight.stack == 1 or facts.chosen_experts):
        result.macs_in_kernels += macs * use.rows
        result.in_kernels += (replace(term.scaled(use.rows / extent.tokens), unit="token"),)
    else:
        result.hidden += (term,)


def _unclaimed_macs(found: ParsedLog, inventory: WeightInventory) -> int:
    """Less those by the model's own weights, which are billed from their gradients."""

    def is_by_weight(work: Work) -> bool:
        if not isinstance(work, Product):
            return not isinstance(work, Attention)
        pairs = combinations((work.rows, work.inner, work.columns), 2)
        return any(sides_of(*pair) in inventory.matrices for pair in pairs)

    return sum(work.macs for work in found.unclaimed if not is_by_weight(work))


def observe(
    found: ParsedLog, own_nodes: range, extents: Mapping[str, InputShape], facts: ModelFacts, inventory: WeightInventory
) -> Observation | None:
    """`own_nodes` are the numbers of the autograd nodes that the call made. None if the log cannot be read."""
    if (matched := match(found.products, own_nodes, inventory)) is None:
        return None
    forward, families = matched
    reached = not own_nodes or any(node in own_nodes or node == -1 for node in found.nodes)
    builder = _Builder(extents, facts, inventory, reached)
    builder.add(forward, families)
    builder.find_head()
    builder.settle_causality()
    products = builder.products
    terms = attribute(products, extents, facts)
    guessed = [
        term
        for product, term in zip(products, terms, strict=True)
        if term.unit == "pair" and term.stream != MEDIA and product.side and not term.keys
        if product.shown_pattern(extents[product.stream]) is None
    ]
    # Gradients of no known forward, as where inductor pads a product in one pass alone.
    stream = next(name for name in (DECODER, TEXT, MEDIA) if name in extents)
    strays = sum(
        work.macs * count for each in families.values() if not each.forward for work, count in each.orders.items()
    )
    terms.append(Term("token", 2 * strays * facts.tensor_parallel / extents[stream].tokens, stream=stream))

    result = Observation(merged(terms), reached, guessed=merged(guessed), doubts=list(found.doubts))
    result.has_activation_products = any(product.kind == "activations" for product in products)
    for use in hidden_uses(forward, found, inventory):
        _add_hidden(result, use, stream, extents[stream], facts)
    saw_nothing = not forward and bool(own_nodes) and (facts.has_convolution or bool(inventory.weights))
    of_unknown_size = (
        "a kernel of inductor's" if found.hidden_products else None,
        hidden_convolution(forward, inventory),
        "its weights" if saw_nothing and not result.in_kernels else None,
        "the gradients of its weights" if hides_weight_gradients(families, inventory) else None,
    )
    result.misses_products = any(of_unknown_size)
    result.unaccounted = next(filter(None, (*of_unknown_size, result.unaccounted)), "")
    result.backwards = found.backwards
    result.unpriced = kernel_that_may_multiply(found, inventory) or ""
    if _unclaimed_macs(found, inventory) > _NEGLIGIBLE * sum(each.macs * each.gradients for each in products):
        result.unpriced = "what is multiplied between its calls"
    if not reached:
        result.doubts.append("its backward, which runs in a later step,")
    return result
