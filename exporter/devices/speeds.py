"""How long a device takes for a product, an attention or a pass over memory.

The coefficients are fitted by `benchmarks/kernels.py` to the kernels that ai-dynamo/aiconfigurator@095f58a51 timed on
five cards. `cards.csv` says which of those stands for each other card.
"""

import csv
import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from .peaks import table_peak, whole_card

USUAL_HEAD_WIDTH = 128
STREAMING_SHARE = 0.85  # of the memory's bandwidth, that a kernel gets which only reads and writes
ATTENTION_BACKWARD = 2.5  # forwards, since it works the scores out again
_VALUE_BYTES = {"fp32": 4, "tf32": 4, "fp8": 1, "fp4": 0.5}


@dataclass(frozen=True)
class Kernels:
    """What the best kernels make of a card."""

    least_seconds: float  # that any kernel takes
    product_share: float  # of the peak, that large products keep up
    operand_share: float  # of the bandwidth, at which a product gets its operands. Caches can take it above 1
    attention_share: float  # of the peak, with long rows and heads of the usual width
    ramp_keys: float  # a query that sees this many keys gets half of that
    softmax_width: float  # the softmax of a pair costs as much as this much more width of its head
    # How much longer a kernel takes in a training than when it is timed alone. `benchmarks/plan.py` fits this for the
    # A100 and the H100. The L40S has the first's, and the newer cards the second's.
    training_slowdown: float
    tile: int = 64  # rows and columns of a result, which a kernel computes whole


KERNELS = {
    "A100-80GB-SXM": Kernels(4.6e-6, 0.87, 0.65, 0.59, 260, 22, 1.15),
    "H100-SXM": Kernels(2.6e-6, 0.80, 0.87, 0.68, 570, 53, 1.26),
    "H200-SXM": Kernels(2.7e-6, 0.78, 0.73, 0.68, 570, 56, 1.26),
    "B200": Kernels(2.4e-6, 0.70, 0.74, 0.55, 690, 127, 1.26),
    "L40S": Kernels(2.1e-6, 0.63, 1.55, 0.54, 320, 22, 1.15),
}
# Bytes a second that each of up to 2, 4 and 8 devices of a node receives in a large all-gather.
LINKS = {
    "NVLink 3": {2: 143e9, 4: 182e9, 8: 193e9},
    "NVLink 4": {2: 245e9, 4: 305e9, 8: 322e9},
    "NVLink 5": {2: 420e9, 4: 548e9, 8: 598e9},
    "PCIe": {2: 19e9, 4: 5e9, 8: 2e9},
}


@dataclass(frozen=True)
class Speeds:
    """One device in one precision. `source` is "table", "measured", or "scaled from" and a card."""

    kernels: Kernels
    peak_flops_per_second: float
    bytes_per_second: float
    value_bytes: float
    source: str

    @property
    def product_flops_per_second(self) -> float:
        return self.kernels.product_share * self.peak_flops_per_second

    def product_seconds(self, rows: float, inner: float, columns: float, values: float) -> float:
        """Without the kernel's least time. It reads and writes `values`, which overlaps its arithmetic only in part."""
        tile = self.kernels.tile
        flops = 2 * inner * math.ceil(rows / tile) * math.ceil(columns / tile) * tile**2
        moving = values * self.value_bytes / (self.kernels.operand_share * self.bytes_per_second)
        return math.hypot(flops / self.product_flops_per_second, moving)

    def attention_seconds(self, flops: float, keys: float, head_width: float = USUAL_HEAD_WIDTH) -> float:
        """`flops` are those of the pairs that the mask keeps, and a query sees `keys` on average."""
        kernels = self.kernels
        for_width = (1 + kernels.softmax_width / head_width) / (1 + kernels.softmax_width / USUAL_HEAD_WIDTH)
        for_length = 1 + kernels.ramp_keys / keys
        return flops * for_width * for_length / (kernels.attention_share * self.peak_flops_per_second)

    def streaming_seconds(self, size_bytes: float) -> float:
        return size_bytes / (STREAMING_SHARE * self.bytes_per_second)


@dataclass(frozen=True)
class Card:
    """One row of `cards.csv`."""

    name: str  # as in the table of peaks
    timed_card: str  # whose kernels stand for its own
    bytes_per_second: float
    memory_bytes: int  # that CUDA offers
    links: Mapping[int, float]

    def speeds(self, dtype: str) -> Speeds | None:
        """None for a precision that it lacks."""
        if (peak := table_peak(self.name, dtype)) is None:
            return None
        source = "table" if self.timed_card == self.name else f"scaled from {self.timed_card}"
        value_bytes = _VALUE_BYTES.get(dtype, 2)
        return Speeds(KERNELS[self.timed_card], peak.flops_per_second, self.bytes_per_second, value_bytes, source)


@cache
def cards() -> dict[str, Card]:
    with Path(__file__).with_name("cards.csv").open(encoding="utf-8", newline="") as file:
        rows = list(csv.DictReader(file))
    return {
        row["device"]: Card(
            row["device"],
            row["timed_card"],
            float(row["gigabytes_per_second"]) * 1e9,
            round(float(row["gibibytes"]) * 2**30),
            LINKS[row["links"]],
        )
        for row in rows
    }


def card_named(name: str, sm_count: int | None = None) -> Card | None:
    """None for one with no basis, and for a slice of a card."""
    return cards().get(whole_card(name, sm_count) or "")


@cache
def speeds_of(name: str, sm_count: int | None, dtype: str) -> Speeds | None:
    card = card_named(name, sm_count)
    return None if card is None else card.speeds(dtype)
