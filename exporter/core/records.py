"""What capture hands to accounting: one ordered stream of marks.

A mark is `(seconds, phase, step)`. From `seconds` on, time belongs to `phase`; a `step` other than None ends
there. Whatever is built on every step is a plain tuple, because the training thread pays for it.
"""

from dataclasses import dataclass, field
from typing import Any

from exporter.devices.peaks import Peak
from exporter.flops.cost import CostModel

# Not phases: they bracket a wait for other ranks, inside whatever phase is running.
WAIT_BEGINS, WAIT_ENDS = "wait begins", "wait ends"


class Pending:
    """A tensor's values on their way from a device. `value` stays None if they cannot be had without waiting."""

    __slots__ = ("value",)

    def __init__(self) -> None:
        self.value: Any = None


@dataclass(frozen=True)
class EitherWay:
    """The reading of a mask whose name does not say whether it marks tokens or padding."""

    reading: Any


def value_of(reading: Any) -> Any:
    return reading.value if type(reading) is Pending else reading


@dataclass(frozen=True)
class ParallelLayout:
    """How many ranks share this rank's batch."""

    tensor: int = 1
    context: int = 1
    first_stage: bool = True
    pipelined: bool = False  # its stages wait unequally by design, so waiting says nothing of a slow rank


@dataclass(eq=False)
class CallCost:
    """What one kind of call costs. Capture may complete it until the step that first uses it ends."""

    cost: CostModel | None
    model: int = 0  # tells the models of one step apart
    has_targets: bool = False  # so a number that it returns beside its predictions is the loss
    counts_batch: bool = True  # False for a frozen model that only passes gradients through


@dataclass(frozen=True)
class RunInfo:
    """What is known of the run when a step ends."""

    model: str = ""
    dtype: str = ""
    device: str = ""
    devices: int | None = None
    peak: Peak | None = None
    layout: ParallelLayout | None = field(default_factory=ParallelLayout)  # None: it cannot be worked out
    language_model: bool = False
    misses_work: bool = False
    no_calls_reason: str = "model_not_found"


@dataclass(frozen=True)
class UserStepCounts:
    """The arguments of `exporter.step()`, as readings."""

    seq_lens: Any
    tokens: Any
    flops: Any
    price: CallCost | None


# (stream, rows, width, reading of the mask, of position ids, of cumulative lengths or a patch grid, logits kept)
# In place of a mask's reading there may be a tuple of its rows' sums.
Input = tuple[str, int, int, Any, Any, Any, int]
Call = tuple[CallCost, tuple[Input, ...]]
# (calls, losses as (reading, weight or None for "average them"), given, setup, kind)
Step = tuple[list[Call], list[tuple[Any, float | None]], UserStepCounts | None, RunInfo, int]
Mark = tuple[float, str, Step | None]

# Kinds of step.
LEAN = -1  # steady, and so short that its forward, backward and update were not timed apart
STEADY = 0
WARM_UP = 1  # in the counters, but not in the gauges
PARTIAL = 2  # not seen whole, so in neither
