"""Finding the pattern that an attention ran with, from its flags and the values of its mask."""

import math
import re
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...core.records import Reading
from ...flops.cost import ALL_PAIRS, CAUSAL, Pattern
from ...introspection.arguments import Read
from ...introspection.block_masks import MaskRule, rule_in_graph
from ...torch_compat import compiled_code, private_api

MAX_READ_PAIRS = 2**22  # of one mask; a larger one is read for evenly spaced queries
HIDING_SCORE = -5_000.0  # a score below this is masked out: masks add -10,000 or less
_MAY_ATTEND = re.compile(r"softmax|att(n|ention)|fwd|forward")
_SDPA_ARGUMENTS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
_HEADS_READ = 4  # of probabilities, so that dropout's zeros are not taken for the mask's

Allowed = Callable[[Tensor], Tensor | None]  # from some queries, for each row: whether each of them sees each key


@dataclass(frozen=True)
class MaskCounts:
    """For each row of a mask and each query that was read: how many keys it sees, itself, and any later one."""

    side: int
    stride: int  # between the queries
    keys: Any
    sees_itself: Any
    sees_later: Any

    @property
    def are_sound(self) -> bool:
        """They are not if no query sees a key, as when the scores have overflowed."""
        least = np.minimum(self.sees_itself, self.sees_later).min()
        fit = (self.sees_itself <= 1) & (self.sees_later <= self.keys - self.sees_itself) & (self.keys <= self.side)
        return bool(least >= 0 and fit.all() and self.keys.any())


@dataclass(frozen=True)
class AttentionClue:
    """What one call showed of its attention."""

    pattern: Pattern | None = None  # where its flags say it all
    counts: Reading | None = None  # of MaskCounts
    shape: tuple[int, int] | None = None  # (queries, keys), for scores or probabilities that were seen on their own
    has_bounds: bool = False  # the kernel was told where the documents end
    is_rough: bool = False  # it comes from probabilities, which can also be zero by being tiny

    def resolve(self, documents: Sequence[int], rows: int) -> Pattern | None:
        """None if it shows no pattern. `documents` are the real lengths, if the attention is over the whole batch."""
        if self.counts is None:
            return self.pattern and replace(
                self.pattern, across_documents=len(documents) > rows and not self.has_bounds
            )
        if self.counts.value is None or not self.counts.value.are_sound:
            return None
        pattern = _fit(self.counts.value, documents, rows)
        return None if self.is_rough and pattern.density != 1 else pattern


def _pairs(pattern: Pattern, lengths: Sequence[int]) -> int:
    """Counted one by one, where the cost model takes the area of the triangle."""
    if (chunk := pattern.chunk) is not None:
        pieces = [piece for length in lengths for piece in (*[chunk] * (length // chunk), length % chunk)]
        return _pairs(replace(pattern, chunk=None), pieces)
    total = 0
    for length in lengths:
        reach = min(length, length if pattern.window is None else pattern.window + (not pattern.causal))
        behind = length * reach - reach * (reach - 1) // 2
        total += behind if pattern.causal else 2 * behind - length
    return total


def _fit(mask: MaskCounts, documents: Sequence[int], rows: int) -> Pattern:
    """The simplest pattern that keeps as many pairs as the mask does."""
    real = mask.sees_itself.astype(bool)  # padding is hidden, even from itself
    used = real if real.any() else mask.keys > 0
    causal = not mask.sees_later[used].any()
    most = int(mask.keys[used].max())
    packed = len(documents) > rows
    copies = rows / len(real)
    by_row = [min(int(count) * mask.stride, mask.side) for count in real.sum(1)]
    of_real = float(mask.keys[real].sum()) * mask.stride
    of_all = float(mask.keys.sum()) * mask.stride
    # What the mask may be spanning: its lengths, its pairs, and whether that crosses documents.
    spans = [(documents, of_real * copies, False), (documents, of_all * copies, False)] if documents else []
    spans += [(by_row, of_real, packed), ([mask.side] * len(real), of_all, packed)]
    plain = Pattern(causal)
    forms = (plain, Pattern(causal, most if causal else max(most // 2, 1)), Pattern(causal, chunk=most))
    tolerance = 0.002 if mask.stride == 1 else 0.1
    for form in forms:
        for lengths, pairs, across in spans:
            if pairs and math.isclose(_pairs(form, lengths), pairs, rel_tol=tolerance):
                return replace(form, across_documents=across)
    lengths, pairs, across = spans[0] if documents else spans[0 if real.any() else 1]
    return Pattern(causal, density=(pairs or of_all * copies) / max(_pairs(plain, lengths), 1), across_documents=across)


def _by_row(tensor: Tensor, rows: int) -> Tensor:
    """As (rows or 1, heads, queries, keys)."""
    if tensor.ndim == 3:
        return torch.unflatten(tensor, 0, (rows if len(tensor) % rows == 0 else len(tensor), -1))
    while tensor.ndim > 4:
        tensor = tensor[:, 0]
    return tensor[(None,) * (4 - tensor.ndim)]


def _is_square(tensor: object) -> bool:
    return type(tensor) is Tensor and tensor.ndim > 1 and tensor.shape[-1] == tensor.shape[-2] > 1


class MaskReader:
    """Reads the masks of one forward. The device does the counting, and nothing waits for it."""

    def __init__(self, read: Read, rows: int, capturing: Callable[[], bool]) -> None:
        self._read = read
        self._rows = rows
        self._capturing = capturing
        self._known: dict[int, tuple[weakref.ref[Any], Reading]] = {}  # by the id of a mask, which layers share

    def clue(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AttentionClue | None:
        """For a call of a torch function, if that is an attention or its softmax."""
        if not _MAY_ATTEND.search(name):
            return None
        args = args or tuple(kwargs.values())[:1]
        if not args or not isinstance(args[0], Tensor) or args[0].is_nested:
            return None
        return self._clue(function, name, args, kwargs)

    @private_api.unobserved
    @torch.no_grad()
    def _clue(self, function: Any, name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> AttentionClue | None:
        if "softmax" in name:
            if (scores := args[0]).ndim < 2 or "log" in name:
                return None
            if scores.shape[-1] == scores.shape[-2] + 1:  # the last is a sink, and no key
                scores = scores[..., :-1]
            counts = self._count_mask(scores) if _is_square(scores) else None
            return AttentionClue(counts=counts, shape=(scores.shape[-2], scores.shape[-1]))
        if name == "flex_attention":
            if len(args) < 5 or not isinstance(args[4], tuple) or args[0].shape[-2] != args[1].shape[-2]:
                return None
            return self.of_block_mask(rule_in_graph(args[4], args[8] if len(args) > 8 else ()), args[0].shape[-2])
        if name == "scaled_dot_product_attention":
            return self._of_arguments(dict(zip(_SDPA_ARGUMENTS, args, strict=False)) | kwargs)
        named = compiled_code.named_operands(function, args, kwargs)
        return self._of_arguments(named) if named and ("is_causal" in named or "causal" in named) else None

    def _of_arguments(self, named: dict[str, Any]) -> AttentionClue:
        mask = next((named[name] for name in ("attn_mask", "attn_bias") if named.get(name) is not None), None)
        left, right = named.get("window_size") or (named.get("window_size_left"), named.get("window_size_right"))
        if named.get("is_causal") or named.get("causal") or right == 0:
            pattern = CAUSAL if left is None or left < 0 else Pattern(True, left + 1)
        elif mask is not None and mask.ndim > 1 and mask.shape[-2] > 1:
            return AttentionClue(counts=self._count_mask(mask) if _is_square(mask) else None)
        else:
            pattern = ALL_PAIRS if left is None or left < 0 else Pattern(False, left)
        bounds = (value for name, value in named.items() if name.startswith(("cu_seq", "cum_seq")))
        return AttentionClue(pattern, has_bounds=any(value is not None for value in bounds))

    @private_api.unobserved
    @torch.no_grad()
    def of_block_mask(self, rule: MaskRule, side: int) -> AttentionClue:
        device = rule.block_counts.device

        def allowed(queries: Tensor) -> Tensor | None:
            return rule.keeps(queries[:, None], torch.arange(side, device=device))

        # Its function may work in 64-bit numbers, so fewer pairs are read.
        return AttentionClue(counts=self._count(rule.block_counts, allowed, 4 * len(rule.block_counts), side, device))

    @private_api.unobserved
    @torch.no_grad()
    def of_probabilities(self, weights: Tensor) -> AttentionClue | None:
        """Where compiled code has fused the softmax, its result still shows the mask as zeros."""
        if not _is_square(weights):
            return None
        heads = _by_row(weights, self._rows)[:, :_HEADS_READ]
        side = weights.shape[-1]
        counts = self._count(
            None, lambda queries: heads.index_select(2, queries).any(1), _HEADS_READ * len(heads), side, weights.device
        )
        return AttentionClue(counts=counts, shape=(side, side), is_rough=True)

    def _count_mask(self, mask: Tensor) -> Reading:
        first = _by_row(mask, self._rows)[:, 0]

        def allowed(queries: Tensor) -> Tensor:
            values = first.index_select(1, queries)
            return values > HIDING_SCORE if values.is_floating_point() else values.bool()

        return self._count(mask if mask.dtype is torch.bool else None, allowed, len(first), mask.shape[-1], mask.device)

    def _count(self, owner: Any, allowed: Allowed, rows: int, side: int, device: torch.device) -> Reading:
        if (known := self._known.get(id(owner))) is not None and known[0]() is owner:
            return known[1]
        if device.type == "meta" or self._capturing() or private_api.in_function_transform():
            return Reading()
        stride = math.ceil(rows * side * side / MAX_READ_PAIRS) | 1  # odd, to be out of step with chunks
        queries = torch.arange(min(stride // 2, side - 1), side, stride, device=device)
        if (seen := allowed(queries)) is None:
            return Reading()
        keys = torch.arange(side, device=device)
        parts = seen, seen & (keys == queries[:, None]), seen & (keys > queries[:, None])
        counts = torch.stack([part.sum(-1, dtype=torch.int32) for part in parts])
        reading = self._read(lambda values: MaskCounts(side, stride, *np.array(values)), counts)
        if owner is not None:
            self._known[id(owner)] = weakref.ref(owner), reading
        return reading
