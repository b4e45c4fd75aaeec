"""This rank's share of the work in one step."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from exporter.accounting.sequence_lengths import as_keep_mask, document_lengths
from exporter.core.records import Call, CallCost, EitherWay, Input, ParallelLayout, Pending, UserStepCounts, value_of
from exporter.flops.conventions import Convention
from exporter.flops.cost import MEDIA, SOURCES, TEXT, ZERO_COST, InputLengths, text_batch


@dataclass(slots=True)
class StepWork:
    """None is unknown."""

    flops: float | None = None
    padding_flops: float | None = None
    recomputed_flops: float | None = None
    tokens: float | None = None
    padding_tokens: float | None = None
    samples: float | None = None
    source: str = ""


def _streams(inputs: tuple[Input, ...], context: int) -> tuple[dict[str, InputLengths], dict[str, InputLengths], bool]:
    """(real batch, padded batch, whether every value could be read)."""
    real, padded, certain = {}, {}, True
    for name, rows, width, mask, positions, bounds, logits in inputs:
        if mask is None and positions is None and bounds is None:
            lengths = slots = [width] * rows
        else:
            either_way = type(mask) is EitherWay
            mask = mask.reading if either_way else mask
            if Pending in (type(mask), type(positions), type(bounds)):
                readings = (mask, positions, bounds)
                certain &= all(reading is None or value_of(reading) is not None for reading in readings)
                mask, positions, bounds = map(value_of, readings)
            if either_way and mask is not None:
                mask = as_keep_mask(mask)
            if context > 1:
                positions = bounds = None  # they describe the whole sequence, of which this rank holds slices
            lengths, slots = document_lengths(rows, width, mask, positions, bounds)
        if context > 1 and name != MEDIA:
            lengths, slots = [context * length for length in lengths], [context * length for length in slots]
        real[name] = InputLengths(lengths, rows, logits)
        padded[name] = real[name] if slots == lengths else InputLengths(slots, rows, logits)
    return real, padded, certain


def _coalesced(calls: list[Call]) -> list[Call]:
    """Calls of one width at one price cost what they would as one batch."""
    rest, batches = [], dict[tuple[CallCost, str, int, int, bool], list[Any]]()
    for call in calls:
        price, inputs = call
        if len(inputs) == 1 and (price.cost is None or price.cost.additive):
            name, rows, width, mask, positions, bounds, logits = inputs[0]
            if positions is None and bounds is None and (mask is None or type(mask) is tuple):
                batch = batches.setdefault((price, name, width, logits, mask is None), [0, []])
                batch[0] += rows
                batch[1] += mask or ()
                continue
        rest.append(call)
    for (price, name, width, logits, unmasked), (rows, mask) in batches.items():
        rest.append((price, ((name, rows, width, None if unmasked else tuple(mask), None, None, logits),)))
    return rest


def work_of_calls(calls: list[Call], layout: ParallelLayout, convention: Convention) -> StepWork:
    flops = executed = recomputed = 0.0
    source: str | None = SOURCES[0]
    batches: dict[int, tuple[int, int, int]] = {}  # for each model: tokens, slots, samples
    for price, inputs in _coalesced(calls):
        real, padded, certain = _streams(inputs, layout.context)
        if price.cost is None or not real or source is None:
            source = None
        else:
            source = max(source, price.cost.source if certain else "estimate", key=SOURCES.index)
            with_padding, again = price.cost.flops_x2(padded, convention)
            flops += with_padding if real == padded else price.cost.flops_x2(real, convention)[0]
            executed += with_padding
            recomputed += again
        if price.counts_batch and real:
            tokens, slots, samples = batches.get(price.model, (0, 0, 0))
            documents = None
            for name, stream in real.items():
                if name != MEDIA:
                    tokens += sum(stream.lengths)
                    slots += sum(padded[name].lengths)
                    documents = documents or len(stream.lengths)
            batches[price.model] = tokens, slots, samples + (real[MEDIA].rows if documents is None else documents)

    work, sharers = StepWork(), layout.tensor * layout.context
    if source is not None and any(price.cost is not ZERO_COST for price, _ in calls):
        halves = 2 * sharers
        work = StepWork(flops / halves, max(executed - flops, 0) / halves, recomputed / halves, source=source)
    if batches and layout.first_stage:
        # Several models see one batch, and a discriminator sees it more than once.
        tokens, slots, _ = max(batches.values())
        work.samples = min([samples for _, _, samples in batches.values()]) / sharers
        if slots:
            work.tokens, work.padding_tokens = tokens / sharers, (slots - tokens) / sharers
    return work


def _numbers(name: str, reading: Any) -> list[float] | None:
    """The values of an argument of `step()`, which may have been a tensor or a list of them."""
    value = value_of(reading)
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


def work_as_given(given: UserStepCounts, calls: list[Call], layout: ParallelLayout, convention: Convention) -> StepWork:
    """`seq_lens` and `tokens` describe the batch that this rank shares; `flops` is its own."""
    work, sharers = StepWork(), layout.tensor * layout.context
    lengths, tokens = _numbers("seq_lens", given.seq_lens), _numbers("tokens", given.tokens)
    counted = tokens if tokens is not None else lengths
    if counted is not None and layout.first_stage:
        work.tokens = sum(counted) / sharers
        work.samples = None if lengths is None else sum(length > 0 for length in lengths) / sharers
    cost = given.price.cost if given.price else None
    if cost is not None and cost.formula is None and all(term.stream != TEXT for term in cost.terms):
        cost = None  # lengths say nothing of an image model
    if (flops := _numbers("flops", given.flops)) is not None:
        work.flops, work.source = sum(flops), "user"
    elif cost is not None and lengths is not None:
        half = cost.flops_x2(text_batch([int(length) for length in lengths]), convention)[0]
        work.flops, work.source = half / 2 / sharers, cost.source
    elif cost is not None and tokens is not None:
        # Attention needs lengths. A row that was seen stands in for them, or else attention is left out.
        width = next((item[2] for _, inputs in calls for item in inputs if item[0] == TEXT), 1)
        work.flops = cost.flops_x2(text_batch([width]), convention)[0] / 2 * sum(tokens) / width / sharers
        by_token_alone = cost.formula is None and all(term.unit in ("token", "logit") for term in cost.terms)
        work.source = cost.source if by_token_alone else "estimate"
    if cost is not None and flops is None and work.source not in ("", "user"):
        models = {price.model for price, _ in calls if price.cost is not ZERO_COST}
        if len(models) > 1 or any(term.stream != TEXT for term in cost.terms):
            work.source = "estimate"  # the lengths describe only part of the work
    return work


def loss_of(losses: list[tuple[Any, float | None]]) -> float | None:
    total = 0.0
    for reading, weight in losses:
        value = value_of(reading)
        if value is None:
            return None
        if type(value) is not float:
            value = float(np.mean(value))  # nn.DataParallel gives one for each device
        total += value * (1 / len(losses) if weight is None else weight)
    return total
