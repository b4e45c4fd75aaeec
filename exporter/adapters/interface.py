"""What an adapter can declare about a library."""

import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, NamedTuple

from ..core.records import ParallelLayout
from ..flops.cost import CostModel

Args = tuple[Any, ...]
Kwargs = dict[str, Any]


def argument(args: Args, kwargs: Kwargs, place: int, name: str, default: Any = None) -> Any:
    """One argument of a patched function, however it was passed."""
    return args[place] if len(args) > place else kwargs.get(name, default)


def with_gradients(_: Args) -> bool:
    return bool(sys.modules["torch"].is_grad_enabled())


class Role(Enum):
    """What a call of a patched function means, where that needs no more than a name."""

    BACKWARD = "runs backward"
    FETCH = "fetches a batch"
    WAIT = "waits for other ranks"
    COLLECTIVE = "waits for other ranks, unless it is asynchronous"
    TRANSFER = "begins to send or receive, as the stages of a pipeline do"
    RECORDS_EVENT = "may mark the end of communication on another stream"
    AWAITS_EVENT = "may wait for such a mark"
    AWAITS_STREAM = "may wait for such a stream"
    BEGINS_CAPTURE = "begins to capture a graph"
    ENDS_CAPTURE = "ends the capture of a graph"
    REPLAYS = "runs what a graph captured"
    RESETS_GRAPH = "empties a graph"
    LIMITS_RECOMPILES = "says whether the compiler gives up on a function"
    BEGINS_TRAINING = "begins a training"
    SCALES_LOSS = "multiplies a loss by a factor that is no part of it"
    DISCARDS_LOSSES = "discards the losses of an update that was skipped"


@dataclass(frozen=True)
class InPhase:
    """The time in the function belongs to this phase, in the calls whose positional arguments pass `when`."""

    phase: str
    when: Callable[[Args], bool] | None = None


@dataclass(frozen=True)
class BeginsPhase:
    """The phase lasts from a call of the function until the process is next seen to do something else."""

    phase: str


@dataclass(frozen=True)
class GivesModels:
    """The method is about to train the models that `find` gets from its object."""

    find: Callable[[Any], Iterable[Any]]


@dataclass(frozen=True)
class GivesStep:
    """`find` gets an object from the function's arguments, whose `attribute` is the trainer's own step number.

    From that object, `planned` gets the step number at which training is to end, or None. Any thread may call it.
    """

    find: Callable[[Args, Kwargs], Any]
    attribute: str
    planned: Callable[[Any], int | None] = lambda _: None
    counts_open_step: bool = False  # the number goes up as a step begins, and not after its update


class FoundLoss(NamedTuple):
    """The loss of one micro-batch, as a trainer has it."""

    loss: Any  # None: what this process gives to backward is not the job's loss
    weight: float | None = 1.0  # in the step's loss; None takes the mean of the micro-batches
    tokens: Any = None  # a tensor that it has yet to be divided by


@dataclass(frozen=True)
class GivesLoss:
    """The function is handed a micro-batch's loss. Where several are handed the same one, the innermost counts."""

    find: Callable[[Args, Kwargs], FoundLoss | None]


@dataclass(frozen=True)
class ReturnsLoss:
    """The function's result, which `find` is also given, holds a micro-batch's loss."""

    find: Callable[[Args, Kwargs, Any], FoundLoss | None]


@dataclass(frozen=True)
class GivesLossFactor:
    """The function multiplies the step's gradients, and so the loss that it descends, by what `find` gets."""

    find: Callable[[Args, Kwargs], Any]


@dataclass(frozen=True)
class Updates:
    """The method makes one update of a model, however many optimizers it steps and on whatever copies of the weights.

    Both functions are given the object whose method it is, and `was_skipped` its result too.
    """

    parameters: Callable[[Any], Iterable[Any]]  # the model's own
    was_skipped: Callable[[Any, Any], bool]


@dataclass(frozen=True)
class RunsForward:
    """The function runs a model's forward where it cannot be seen. `find` returns the model and its batch, or None."""

    find: Callable[[Args, Kwargs], tuple[Any, Args] | None]


@dataclass(frozen=True)
class HandsOffWork:
    """The function has other processes do the work. Until this one trains, `reason` says why it has no MFU."""

    reason: str
    when: Callable[[], bool]
    advice: Callable[[], str | None]  # what to tell the user, if anything


RoleWithDetails = (
    InPhase
    | BeginsPhase
    | GivesModels
    | GivesStep
    | GivesLoss
    | ReturnsLoss
    | GivesLossFactor
    | Updates
    | RunsForward
    | HandsOffWork
)


@dataclass(frozen=True)
class Patch:
    """One function to wrap, once `module` is imported. A version that lacks it is left alone, with a warning."""

    module: str
    attribute: str  # a name in the module, or "Class.method"
    role: Role | RoleWithDetails
    optional: bool = False  # only some versions have it, so its absence is no news
    only: Callable[[str, object], bool] | None = None  # with "Class.*", picks the methods by their names and selves


@dataclass(frozen=True)
class TrainerInfo:
    """What a trainer says about the model that it trains."""

    model: Any
    loss_is_cross_entropy: bool  # if the model is a language model


@dataclass(frozen=True)
class Adapter:
    """All that the agent knows of one library. Classes are given by name, so that nothing need be imported.

    A function answers None or False for an object that is not its library's.
    """

    library: str
    patches: Sequence[Patch] = ()
    tested_with: str = ""  # its versions

    # Kinds of module.
    model_classes: Sequence[str] = ()  # whole models with a config, whose own calls are the ones to count
    wrapper_classes: Sequence[str] = ()  # a call of one runs the model in it once
    transparent_wrappers: Mapping[str, str] = field(default_factory=dict)  # these always call the named child
    reducing_classes: Sequence[str] = ()  # they wait for other ranks' gradients at the very end of backward
    sharding_classes: Sequence[str] = ()  # they shard weights over ranks, and may keep them on the host
    class_name_prefix: str = ""  # that the library adds to the name of a model's class

    # Questions about a module.
    is_own_reference: Callable[[Any], bool] | None = None  # it can also act as its own frozen reference model
    is_training_module: Callable[[Any], bool] | None = None  # it holds the training code, and calls its parts
    compiles_training_step: Callable[[Any], bool] | None = None  # so only a RunsForward patch sees its forward
    redirects_call: Callable[[Any], bool] | None = None  # this call of a training module is no forward
    frozen_phase: Callable[[Any, Any], str | None] | None = None  # of its forwards, beside a model that is trained
    formula: Callable[[Any], CostModel | None] | None = None  # of its own layers, before tensor parallelism
    # By the full name of a class: from a module and a call's arguments, those that transformers would be given.
    restated_arguments: Mapping[str, Callable[[Any, Kwargs], Kwargs]] = field(default_factory=dict)

    # Questions about all the modules of a model.
    layout: Callable[[Sequence[Any]], ParallelLayout | None] | None = None  # where the weights do not show it
    compute_dtype: Callable[[Sequence[Any]], Any] | None = None  # where it is not the weights' or autocast's

    # Questions about a parameter.
    parameter_shape: Callable[[Any], Sequence[int] | None] | None = None  # where it is stored in another
    hides_gradient: Callable[[Any], bool] | None = None  # its `grad` is None even after backward

    # Questions about the process.
    trainer_classes: Sequence[str] = ()  # `describe_trainer` is asked about each instance
    describe_trainer: Callable[[Any], TrainerInfo] | None = None
