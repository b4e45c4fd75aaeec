"""What one forward and backward did: its kernels, and when it took and freed memory."""

from dataclasses import dataclass, replace
from typing import NamedTuple

ROOT = -1  # the block of the weights that are in none


class Kernel(NamedTuple):
    """One launch. `kind` is "product", "attention", "streaming", or "sync" for a value that the host waits for."""

    kind: str
    value_bytes: int = 0
    # A product's count, rows, inner size and columns. Attention's FLOPs, keys of a query and width of a head.
    # The bytes that any other reads and writes.
    sizes: tuple[float, ...] = ()


class Event(NamedTuple):
    """`kind` is "take" or "free" with a tensor's number, or "enter" with a block whose weights come into use."""

    kind: str
    number: int


class Weight(NamedTuple):
    """One parameter or buffer."""

    values: int
    value_bytes: int
    block: int
    gradient: int | None  # the number of that tensor


@dataclass(frozen=True)
class Step:
    """Of one micro-batch."""

    batch_size: int
    kernels: list[Kernel]
    events: list[Event]
    tensor_bytes: list[float]  # by number
    weights: list[Weight]


def _on_line(one: float, other: float, along: float) -> float:
    return max(0.0, one + along * (other - one))


def at_batch_size(smaller: Step, larger: Step, batch_size: int) -> Step:
    """Every size in a step is a constant plus a multiple of the batch, so two that are alike give any other."""
    along = (batch_size - smaller.batch_size) / (larger.batch_size - smaller.batch_size)
    kernels = [
        one._replace(sizes=tuple(_on_line(*pair, along) for pair in zip(one.sizes, other.sizes, strict=True)))
        for one, other in zip(smaller.kernels, larger.kernels, strict=True)
    ]
    sizes = [_on_line(*pair, along) for pair in zip(smaller.tensor_bytes, larger.tensor_bytes, strict=True)]
    return replace(smaller, batch_size=batch_size, kernels=kernels, tensor_bytes=sizes)


def are_alike(one: Step, other: Step) -> bool:
    return one.events == other.events and [each.kind for each in one.kernels] == [each.kind for each in other.kernels]
