"""A model's size and cost from its config, and what a run of it will take."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

from ...flops.conventions import CONVENTIONS, Convention
from ...flops.cost import Batch, CostModel, InputLengths, Term, merged, text_batch
from ...flops.formula import Architecture, terms_of

SECONDS_A_DAY = 86_400
SCORES = "attention scores"
UNSPLIT = "all"  # the group of every term, where a count does not tell the modules apart
_MULTIPLES = {"": 1, "K": 1e3, "M": 1e6, "B": 1e9, "G": 1e9, "T": 1e12}


@dataclass(frozen=True)
class ModelSize:
    """By group of modules: embedding, attention, mlp, experts, head and so on."""

    parameters: Mapping[str, int]  # a tied table stands under "embedding" alone
    terms: Mapping[str, list[Term]]  # of a training step
    forward: list[Term]
    sample: Batch
    source: str
    idle_parameters: int  # of the experts that a token is not sent to
    token_table: int
    trainable_parameters: int

    @property
    def non_embedding_parameters(self) -> int:
        return sum(count for group, count in self.parameters.items() if group not in ("embedding", "head"))

    def cost_model(self, terms: Iterable[Term]) -> CostModel:
        core = self.non_embedding_parameters - self.idle_parameters
        return CostModel(merged(terms), self.source, self.token_table, core)


def sizing_of(architecture: Architecture, seq_length: int) -> ModelSize:
    parameters, terms, forward = defaultdict[str, int](int), defaultdict[str, list[Term]](list), []
    for part in (architecture.embedding, *architecture.core, architecture.head):
        parameters[part.group] += part.parameters
        for term in terms_of([part]):
            terms[SCORES if term.unit == "pair" else part.group].append(term)
            forward.append(term if part.forward_only else replace(term, flops=term.flops // 3))
    parameters["head"] -= architecture.tied * architecture.token_table
    idle, total = sum(part.idle for part in architecture.core), sum(parameters.values())
    sample = text_batch([seq_length])
    return ModelSize(parameters, terms, forward, sample, "formula", idle, architecture.token_table, total)


def batch_figures(sizing: ModelSize, batch_size: int, convention: Convention) -> dict[str, Any]:
    def of_batch(cost: CostModel, each: Convention = convention) -> int:
        """A few products, such as those that make a table of positions, run once for the whole batch."""
        two = {stream: InputLengths(2 * list(own.lengths), 2) for stream, own in sizing.sample.items()}
        first = cost.flops(sizing.sample, each)
        return first + (batch_size - 1) * (cost.flops(two, each) - first)

    cost, total = sizing.cost_model(chain(*sizing.terms.values())), sum(sizing.parameters.values())
    by_convention = {name: of_batch(cost, each) for name, each in CONVENTIONS.items()}
    # What a convention bills beside the products, it bills at 6 FLOPs a weight, of which the forward's are 2.
    forward_cost, billed = sizing.cost_model(sizing.forward), of_batch(sizing.cost_model(()))
    forward = of_batch(forward_cost) - billed + billed // 3
    modules = {}
    for group in dict.fromkeys([*sizing.parameters, *sizing.terms]):
        count, outside = sizing.parameters.get(group, 0), group in ("embedding", "head")
        core = 0 if outside else count - sizing.idle_parameters * (group == "experts")
        own = CostModel(
            merged(sizing.terms.get(group, ())), sizing.source, sizing.token_table * (group == "embedding"), core
        )
        modules[group] = {"parameters": count, "training_flops": of_batch(own)}
    return {
        "convention": convention.name,
        "flops_source": sizing.source,
        "forward_flops": forward,
        "macs": forward // 2,
        "training_flops": by_convention[convention.name],
        "parameters": total,
        "non_embedding_parameters": sizing.non_embedding_parameters,
        "active_parameters": total - sizing.idle_parameters,
        "trainable_parameters": sizing.trainable_parameters,
        "modules": modules,
        "conventions": by_convention,
    }


def amount(name: str, text: str) -> float:
    """A count as people write it: 15T, 300B, 2.5e9 or 1_000_000."""
    match = re.fullmatch(r"(\d+\.?\d*(?:E[+]?\d+)?) ?([KMBGT]?)", text.strip().upper().replace("_", ""))
    value = float(match[1]) * _MULTIPLES[match[2]] if match else 0
    if not 0 < value < 1e24:
        raise ValueError(f"{name} must be a positive count such as 15T, 300B or 2.5e9, not {text!r}")
    return value


def peak_of(device: str) -> float:
    from ...devices.hardware import Device

    peak = Device("accelerator", device).peak()
    if peak is None:
        raise ValueError(f"no peak is known for --device {device!r}. Name it as its driver does, or as in H100-SXM")
    return peak.flops_per_second


def rate_doubt(has_device: bool) -> str:
    what = "an MFU above 100%" if has_device else "a rate above every known card's peak"
    return f"{what} is implausible outside FP8: check the batch size, the length, the devices and the step time"


def run_figures(
    unit: str,
    flops_each: float,
    count: float | None,
    count_a_second: float | None,
    device: str | None,
    devices: int,
    mfu: float | None,
) -> dict[str, float]:
    """`unit` is "tokens" or "samples"."""
    if mfu is not None and not 1e-9 < mfu <= 1:
        raise ValueError(f"--mfu must be a share above 0 and at most 1, such as 0.4, not {mfu}")
    if mfu is not None and count_a_second is not None:
        raise ValueError(f"give --mfu or --{unit}-per-second, since each follows from the other")
    if device is None and (mfu is not None or count_a_second is not None):
        raise ValueError(f"--mfu and --{unit}-per-second need --device")
    figures, rate = {}, math.nan
    if device is not None:
        peak = figures["peak_flops_per_second"] = peak_of(device) * devices
        if mfu is not None or count_a_second is not None:
            rate = mfu * peak if mfu is not None else (count_a_second or 0) * flops_each
            figures |= {"mfu": rate / peak, f"{unit}_per_second": rate / flops_each}
    if count is not None:
        total = count * flops_each
        figures |= {"total_flops": total, "petaflops_days": total / 1e15 / SECONDS_A_DAY}
        if not math.isnan(rate):
            figures |= {"gpu_hours": total / rate * devices / 3600, "days": total / rate / SECONDS_A_DAY}
    return figures
