"""What a rank that has stopped making progress knows of itself."""

from typing import TypedDict

GRACE_SECONDS = 30.0  # for which any rank may stand still

# What the training thread can be doing, whatever its phase.
RUNNING, COMPILING, AWAITING_RANKS, AWAITING_DEVICE = "running", "compiling", "awaiting_ranks", "awaiting_device"


class LoaderWait(TypedDict, total=False):
    """A DataLoader that gives no batch. It is empty if the loader has no workers, or none is known to owe one."""

    worker: int
    pid: int


class _Always(TypedDict):
    seconds: float  # since the last sign of life, without the time for which the process was suspended
    location: str | None
    activity: str
    collectives: dict[str, int]  # entered so far, by process group


class Stall(_Always, total=False):
    """Training has stopped making progress, and nothing works towards it."""

    loader: LoaderWait
    is_routine: bool  # it is in the model or in a trainer's own code, where ranks wait in any step
    handling: str  # an exception that it has caught, or is cleaning up after
