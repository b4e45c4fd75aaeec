"""This rank's share of the work in one step."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.attainable import LeastTime, TunedStep
from ..core.records import BatchInput, CallCost, ForwardCall, Loss, ParallelLayout, Reading, StepLosses, UserStepCounts
from ..devices.speeds import Speeds
from ..flops.conventions import Convention
from ..flops.cost import MEDIA, SOURCES, TEXT, ZERO_COST, InputLengths, text_batch

_ROUNDING = 0.01  # of a loss in bf16


@dataclass(slots=True)
class StepWork:
    """The amounts of work in one or more steps. None is unknown."""

    flops: float | None = None
    padding_flops: float | None = None
    recomputed_flops: float | None = None
    tokens: float | None = None
    padding_tokens: float | None = None
    samples: float | None = None
    source: str = ""
    attainable_mfu: float | None = None


@dataclass(slots=True)
class _Pool:
    """Inputs of one stream that are costed as one batch, as large as that of all the context-parallel ranks."""

    stream: str
    logits_kept: int
    context: int
    rows: int = 0
    real: list[int] = field(default_factory=list)
    as_run: list[int] = field(default_factory=list)
    continued: list[tuple[int, int]] = field(default_factory=list)
    all_read: bool = True
    labels: int | None = 0
    samples: float = 0  # of images and other media; NaN where a batch does not say

    def add(self, item: BatchInput) -> "_Pool":
        self.rows += item.rows
        if item.samples is None:
            self.samples += item.rows
        else:
            self.samples += math.nan if item.samples.value is None else item.samples.value
        labels = item.labels.value if item.labels else None
        self.labels = None if labels is None or self.labels is None else self.labels + self.context * labels
        lengths, context = item.lengths.value if item.lengths else None, self.context
        if lengths is None:
            self.all_read &= item.lengths is None
            self.real += [context * item.width] * item.rows
            self.as_run += [context * item.width] * item.rows
        elif context == 1 or lengths.is_whole:
            self.real += lengths.real
            self.as_run += lengths.as_run
        elif lengths.continued is None:
            self.real += [context * length for length in lengths.real]
            self.as_run += [context * length for length in lengths.as_run]
        else:  # its own pieces stand in for the other ranks'
            self.real += context * lengths.real
            self.as_run += context * lengths.as_run
            self.continued += context * list(lengths.continued)
        return self

    def whole(self, lengths: list[int]) -> InputLengths:
        return InputLengths(lengths, self.rows, self.logits_kept, self.real, self.labels, self.continued)


def _pool_for(item: BatchInput, context: int) -> _Pool:
    return _Pool(item.stream, item.logits_kept, 1 if item.stream == MEDIA else context)


def _pooled(calls: list[ForwardCall], context: int) -> Iterator[tuple[CallCost, list[_Pool], float]]:
    """Calls with one input and one additive cost are quicker to cost together, for the same result.

    Each comes with a weight, which is 1 unless its rows are sliced over other ranks than the layout's `context`.
    """
    shared: dict[tuple[CallCost, str, int], _Pool] = {}
    for call in calls:
        call_cost, inputs = call.call_cost, call.inputs
        ranks = (inputs[0].context if inputs else None) or context
        if len(inputs) == 1 and ranks == context and (call_cost.cost is None or call_cost.cost.additive):
            item = inputs[0]
            if (key := (call_cost, item.stream, item.logits_kept)) not in shared:
                shared[key] = _pool_for(item, context)
            shared[key].add(item)
        else:
            yield call_cost, [_pool_for(item, ranks).add(item) for item in inputs], context / ranks
    for (call_cost, _, _), pool in shared.items():
        yield call_cost, [pool], 1


def work_of_calls(calls: list[ForwardCall], layout: ParallelLayout, convention: Convention) -> StepWork:
    flops = executed = recomputed = 0.0
    source: str | None = SOURCES[0]
    batches: dict[int, tuple[float, float, float]] = {}  # for each model: tokens, slots, samples
    given_data: set[int] = set()  # those models that were given the batch itself, and not only what others made of it
    lookups: set[int] = set()
    for call_cost, pools, weight in _pooled(calls, layout.context):
        real = {pool.stream: pool.whole(pool.real) for pool in pools}
        padded = {pool.stream: pool.whole(pool.as_run) for pool in pools}
        certain = all(pool.all_read for pool in pools)
        if call_cost.cost is None or not real or source is None:
            source = None
        else:
            source = max(source, call_cost.cost.source if certain else "estimate", key=SOURCES.index)
            with_padding, again = call_cost.cost.flops_x2(padded, convention)
            flops += weight * (with_padding if real == padded else call_cost.cost.flops_x2(real, convention)[0])
            executed += weight * with_padding
            recomputed += weight * again
        if call_cost.counts_batch and real:
            tokens, slots, samples = batches.get(call_cost.model, (0, 0, 0))
            documents = None
            for name, stream in real.items():
                if name != MEDIA:
                    tokens += weight * sum(stream.lengths)
                    slots += weight * sum(padded[name].lengths)
                    documents = documents or len(stream.lengths) - len(stream.continued)
            samples += weight * (pools[0].samples if documents is None else documents)
            batches[call_cost.model] = tokens, slots, samples
            if not call_cost.takes_activations:
                given_data.add(call_cost.model)
            if call_cost.cost is ZERO_COST:
                lookups.add(call_cost.model)

    work, sharers = StepWork(), layout.tensor * layout.context
    if batches and not any(tokens or not slots for tokens, slots, _ in batches.values()):
        return work  # a step that trained had tokens, so its masks were misread
    if source is not None and any(call.call_cost.cost is not ZERO_COST for call in calls):
        halves = 2 * sharers
        work = StepWork(flops / halves, max(executed - flops, 0) / halves, recomputed / halves, source=source)
    if batches and layout.first_stage:
        # Several models see one batch, and a discriminator sees it more than once.
        seen = [batches[model] for model in given_data or batches]
        tokens, slots, _ = max(seen)
        # A table of positions is looked up for one row, however many the batch has.
        counts = [batches[model][2] for model in (given_data or batches) if model not in lookups] or [max(seen)[2]]
        work.samples = None if math.isnan(sum(counts)) else min(counts) / sharers
        if slots:
            work.tokens, work.padding_tokens = tokens / sharers, (slots - tokens) / sharers
    return work


def least_time_of(calls: list[ForwardCall], layout: ParallelLayout, speeds: Speeds, ranks: float) -> LeastTime | None:
    """Of one step's calls, on one device. Each is costed alone, since a micro-batch sets the size of the products."""
    step = TunedStep(speeds)
    for call in calls:
        if call.call_cost.cost is not None and call.inputs:
            context = call.inputs[0].context or layout.context
            pools = [_pool_for(item, context).add(item) for item in call.inputs]
            batch = {pool.stream: pool.whole(pool.real) for pool in pools}
            step.add(call.call_cost.cost, batch, call.call_cost.model, 1 / (layout.tensor * context))
    return step.least_time(ranks)


def _numbers(name: str, reading: Any) -> list[float] | None:
    """The values of an argument of `step()`, which may have been a tensor or a list of them."""
    value = reading.value if isinstance(reading, Reading) else reading
    if value is None:
        return None
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, list):
        parts = [_numbers(name, item) for item in value]
        return None if None in parts else [number for part in parts for number in part or ()]
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} of step() must not be {value!r}")
    return [value]


def work_of_user_counts(
    counts: UserStepCounts, calls: list[ForwardCall], layout: ParallelLayout, convention: Convention
) -> StepWork:
    """`seq_lens` and `tokens` describe the batch that this rank shares; `flops` is its own."""
    work, sharers = StepWork(), layout.tensor * layout.context
    lengths, tokens = _numbers("seq_lens", counts.seq_lens), _numbers("tokens", counts.tokens)
    counted = tokens if tokens is not None else lengths
    if counted is not None and layout.first_stage:
        work.tokens = sum(counted) / sharers
        work.samples = None if lengths is None else sum(length > 0 for length in lengths) / sharers
    cost = counts.call_cost.cost if counts.call_cost else None
    if cost is not None and cost.formula is None and all(term.stream != TEXT for term in cost.terms):
        cost = None  # lengths say nothing of an image model
    if (flops := _numbers("flops", counts.flops)) is not None:
        work.flops, work.source = sum(flops), "user"
    elif cost is not None and lengths is not None:
        half = cost.flops_x2(text_batch([int(length) for length in lengths]), convention)[0]
        work.flops, work.source = half / 2 / sharers, cost.source
    elif cost is not None and tokens is not None:
        # Attention needs lengths. A row that was seen stands in for them, or else attention is left out.
        width = next((item.width for call in calls for item in call.inputs if item.stream == TEXT), 1)
        work.flops = cost.flops_x2(text_batch([width]), convention)[0] / 2 * sum(tokens) / width / sharers
        by_token_alone = cost.formula is None and all(term.unit in ("token", "logit") for term in cost.terms)
        work.source = cost.source if by_token_alone else "estimate"
    if cost is not None and flops is None and work.source not in ("", "user"):
        models = {call.call_cost.model for call in calls if call.call_cost.cost is not ZERO_COST}
        if len(models) > 1 or any(term.stream != TEXT for term in cost.terms):
            work.source = "estimate"  # the lengths describe only part of the work
    return work


def _total(losses: Sequence[Loss]) -> float | None:
    if any(loss.reading.value is None for loss in losses):
        return None
    return float(sum(loss.reading.value * (1 / len(losses) if loss.weight is None else loss.weight) for loss in losses))


def _of_model(losses: StepLosses) -> list[Loss]:
    return [each.whole for each in losses.of_model if each.whole is not None]


def loss_of(losses: StepLosses) -> float | None:
    """A trainer knows it best. The model's own is for loops that get their gradients without `backward`."""
    best = losses.of_trainer or losses.of_backward or _of_model(losses)
    total = _total(best) if best else None
    if total is None or losses.factor is None or best is not losses.of_backward:
        return total
    return None if losses.factor.value is None else total * float(losses.factor.value)


def cross_entropy_of(losses: StepLosses) -> float | None:
    """The mean over tokens, if the model's loss is a cross entropy."""
    parts = losses.of_trainer or _of_model(losses)
    whole = _total(parts) if parts else None
    auxiliary = _total([each.auxiliary for each in losses.of_model if each.auxiliary is not None])
    if whole is None or auxiliary is None:
        return None
    is_known = bool(losses.of_trainer) or len(parts) == 1 or all(each.is_token_mean for each in losses.of_model)
    # Otherwise the micro-batches' losses are means if the loop has divided them by their number.
    if is_known or math.isclose(whole, loss_of(losses) or 0, rel_tol=_ROUNDING):
        return whole - auxiliary
    return None
