"""What a rank knows of why it is slow. These are plain dicts, since they travel between processes as JSON."""

from typing import TypedDict

from .job_settings import JobSettings
from .memory import MemoryGrowth
from .profile import Profile
from .stall import AWAITING_DEVICE, AWAITING_RANKS, Stall

BURST_STEPS = 27  # that are compared in a row, so that no rhythm of the loop hides from the comparison

# A step's number, the seconds in which it waited for other ranks, those outside the model and such waits, its FLOPs.
ComparedStep = tuple[int, float, float, float]
StoredRow = tuple[str, str | None, str | None, float]  # a row of a ledger, then its seconds
StoredSighting = tuple[str, str, str | None, float]  # a sighting, then the seconds that it stands for


def is_compared(step: int, stride: int) -> bool:
    """`stride` is a power of three, so the steps of a larger one are among those of a smaller one."""
    return step // BURST_STEPS % stride == 0


class Sampled(TypedDict):
    """What a run's totals need beside them to make its ledger."""

    sightings: list[StoredSighting]
    compared_steps: list[ComparedStep]
    hides_waits: bool


class Recent(TypedDict):
    """The last minutes of training; in a slowdown, the time since it began."""

    ledger: list[StoredRow]
    steps: int
    compared_steps: list[ComparedStep]


class _OfNewSync(TypedDict, total=False):
    uncovered: list[str]  # lines whose work the device hid, until the first hotspot began to wait for it


class Slowdown(_OfNewSync):
    """Steps have become slower than they were. Each ratio is a share of the time that they take now."""

    lost_ratio: float
    activity: str  # that took the added time
    phase: str  # that grew most
    hotspots: dict[str, float]  # what each location gained, largest first. Those that only wait are left out
    waits_at: str | None  # where the wait for other ranks grew most
    seconds: float  # of training, since it began


class Evidence(TypedDict, total=False):
    """All of it, for one rank. A rank that is being heard from always has `token`."""

    token: str  # names the socket on which its user can ask for a profile
    recent: Recent
    sampled: Sampled  # over the whole run
    startup: list[StoredRow]
    ledger_began: float  # in seconds since 1970, as is the next
    idle_at: float  # when it was last between trainings
    settings: JobSettings
    slowdown: Slowdown
    quiet_seconds: float  # without a sign of life. It is left out by a rank that cannot tell a hang
    stall: Stall
    memory_growth: MemoryGrowth
    profile: Profile
    trace: str  # the name of its file, in the cache's folder of traces


def hotspots(evidence: Evidence, is_alone: bool) -> dict[str, float]:
    """Where there are other ranks, a device that does not answer may only be waiting for them."""
    if (stall := evidence.get("stall")) is not None:
        is_cause = is_alone or stall["activity"] not in (AWAITING_RANKS, AWAITING_DEVICE)
        return {stall["location"]: 1.0} if stall["location"] and is_cause else {}
    return evidence["slowdown"]["hotspots"] if "slowdown" in evidence else {}
