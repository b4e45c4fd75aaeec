"""What recording hands to accounting: one ordered queue of marks, some of which carry a finished step."""

from array import array
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from ..devices.hardware import Hardware
from ..flops.cost import CostModel
from .evidence import ComparedStep


@dataclass(slots=True)
class Reading:
    """Something worked out from tensors' values. It is None until they reach the host, and for good if they cannot."""

    value: Any = None


@dataclass(slots=True)
class SequenceLengths:
    """The lengths of the documents in one input."""

    real: "array[int]"
    as_run: "array[int]"  # as the device runs them, padding included
    # Under context parallelism a rank holds slices. Its lengths may be those of all the ranks' slices together. Or
    # they are of its own pieces of documents, and these are the (start, length) of those that begin on another rank.
    is_whole: bool = False
    continued: Sequence[tuple[int, int]] | None = None

    @property
    def nbytes(self) -> int:
        return self.real.itemsize * (len(self.real) + len(self.as_run))


@dataclass(slots=True)
class BatchInput:
    """One input of a forward: its text, its decoder's text, or its images or sound."""

    stream: str
    rows: int
    width: int
    lengths: Reading | None = None  # of SequenceLengths; None where every row is one full document
    logits_kept: int = 0  # positions of each row that reach the output head; 0 is all
    is_patches: bool = False  # it is the patches of several images, end to end
    labels: Reading | None = None  # how many tokens have one, where the head may run on those alone
    context: int | None = None  # ranks that each hold a slice of its rows, where that is chosen for each batch
    samples: Reading | None = None  # where a row is only a part of one; its value is None if the batch does not say


@dataclass(eq=False)
class CallCost:
    """What one kind of forward costs. Its resolver may complete it until its step is handed on."""

    cost: CostModel | None
    model: int = 0  # tells the models of one step apart
    has_targets: bool = False  # so a number that it returns beside its predictions is the loss
    counts_batch: bool = True  # False for a frozen model that only passes gradients through
    failed_audit: bool = False  # which is why there is no cost
    takes_activations: bool = False  # its input needs a gradient, so it may be another model's output


@dataclass(slots=True)
class Loss:
    """The loss of one micro-batch."""

    reading: Reading
    weight: float | None  # in the step's loss; None takes the mean of the micro-batches


@dataclass(slots=True)
class ModelLoss:
    """What one forward returned of its loss."""

    whole: Loss | None  # None where a trainer gives it
    auxiliary: Loss | None  # the part of it that is no cross entropy
    is_token_mean: bool  # as its library defines it, where a hand-written model's may be divided by anything
    node: int | None = None  # the number of its autograd node


@dataclass(slots=True)
class StepLosses:
    """The losses of one step's micro-batches, from each place that showed them."""

    of_trainer: tuple[Loss, ...] = ()
    of_backward: tuple[Loss, ...] = ()
    of_model: tuple[ModelLoss, ...] = ()
    factor: Reading | None = None  # of those that backward was given


@dataclass(slots=True, eq=False)
class ForwardCall:
    """One forward with gradients. It is training once a backward has reached it."""

    call_cost: CallCost
    inputs: tuple[BatchInput, ...]
    nodes: range = range(0)  # the numbers of the autograd nodes that it made
    loss: ModelLoss | None = None
    step: int = 0  # the number of the one that it ran in
    takes_gradients: bool = False  # some argument needs one, so it may lead to another call that waits
    searches: int = 0  # by backwards that did not reach it
    is_billed: bool = False


@dataclass(frozen=True)
class ParallelLayout:
    """How many ranks share this rank's batch."""

    tensor: int = 1
    context: int = 1
    first_stage: bool = True
    pipelined: bool = False  # its stages wait unequally by design, so waiting says nothing of a slow rank
    expert: int = 1  # ranks that hold the experts which its tokens are sent to


@dataclass(frozen=True)
class RunInfo:
    """What is known of the run when a step ends."""

    model: str = ""
    dtype: str = ""
    hardware: Callable[[], Hardware] = Hardware  # the first call may wait briefly for NVML
    layout: ParallelLayout | None = field(default_factory=ParallelLayout)  # None: it cannot be worked out
    language_model: bool = False
    misses_work: bool = False
    hides_waits: bool = False  # some of its waits for other ranks cannot be seen
    no_calls_reason: str = "model_not_found"
    ranks: int = 1


@dataclass(frozen=True)
class UserStepCounts:
    """The arguments of `exporter.step()`. Each is None, a number, a Reading, or a list of those."""

    seq_lens: Any
    tokens: Any
    flops: Any
    call_cost: CallCost | None = None


class StepKind(Enum):
    """Where a step is counted."""

    STEADY = auto()  # in the counters and the gauges
    WARM_UP = auto()  # in the counters only
    PROFILED = auto()  # the same, and it is promised no more FLOPs than a usual step
    INCOMPLETE = auto()  # in neither, since part of it was not seen


@dataclass(slots=True)
class StepRecord:
    """One finished step."""

    calls: list[ForwardCall]
    losses: StepLosses | None
    user_counts: UserStepCounts | None
    run_info: RunInfo
    kind: StepKind
    compute_timed: bool = True  # if not, its forward, backward and update are marked as "other"
    waits_timed: bool = True  # if not, how long it waited for other ranks is unknown
    skipped: Reading | None = None  # true if a fused optimizer made no update, because the gradients overflowed
    busy_spans: Sequence[tuple[float, float]] = ()  # on the host's clock, in which the device still had earlier work
    clock_offset: float = 0.0  # by which the clock of its marks is ahead of the host's


class WaitEdge(Enum):
    """The beginning or end of a wait for other ranks, inside whatever phase is running."""

    BEGINS = auto()
    BUBBLE_BEGINS = auto()  # a wait of one stage of a pipeline for its neighbour
    ENDS = auto()


class Change:
    """A change to the accounting that must keep its place among the marks. The Accountant makes and reads it."""


# (seconds, kind, step). If the kind is the name of a phase, time belongs to that from `seconds` on. A step other than
# None ends there. It stays a tuple because a step can have hundreds.
Mark = tuple[float, str | WaitEdge | Change, StepRecord | None]


@dataclass(slots=True)
class Waits:
    """The seconds spent waiting for other ranks, in steps whose waits were all timed."""

    timed: float = 0.0  # the length of those steps
    total: float = 0.0
    # Of the total, the parts outside the phases that have their own share in "where the peak went".
    communication: float = 0.0
    bubble: float = 0.0
    in_compute: float = 0.0  # of those two, the part inside forward or backward
    in_forward: float = 0.0

    def add(self, other: "Waits", weight: float = 1) -> None:
        self.timed += weight * other.timed
        self.total += weight * other.total
        self.communication += weight * other.communication
        self.bubble += weight * other.bubble
        self.in_compute += weight * other.in_compute
        self.in_forward += weight * other.in_forward


@dataclass(frozen=True)
class IntervalRecord:
    """Finished steps that were accounted for together: one step, or up to a second of quick ones. None is unknown."""

    step_seconds: Sequence[float]  # of each
    phase_seconds: Mapping[str, float]
    model_flops: float | None
    tokens: float | None
    loss: float | None  # the latest that was read
    warm_up: bool  # or profiled
    steps_ended: int  # so far, incomplete ones too
    waits: Waits | None  # None for a rank that has never waited for another
    hides_waits: bool
    compared_steps: Sequence[ComparedStep]
    busy_spans: Sequence[tuple[float, float]]  # as a step's
    claimed_spans: Sequence[tuple[float, float, str]]  # on the same clock, whose gaps turned out to be of that phase
    run: object  # the same for all intervals of one run
    begins_window: bool = False  # it is the first of a new model, trainer or run
