"""What the rules of diagnosis are told of one rank, whether that comes from a running job, a record or a trace."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from time import time

from ..core.divergence import Divergence
from ..core.ending import Ending
from ..core.evidence import ComparedStep, Slowdown
from ..core.job_settings import JobSettings
from ..core.ledger import Ledger, by_part, restored, shares_of
from ..core.memory import HostMemory, MemoryGrowth
from ..core.profile import Profile
from ..core.snapshot import ENDED_STATES, Snapshot, memory_capacity, recently_attained_share
from ..core.stall import Stall

NORMAL_THROTTLING = "power_cap"


@dataclass(frozen=True)
class RankEvidence:
    """All that is known of why one rank is slow. None, or an empty mapping, is unknown."""

    rank: int
    world_size: int = 1
    state: str = "training"
    is_heard: bool = True  # not so for a rank that has ended, is stopped, or holds its GIL
    slowdown: Slowdown | None = None
    stall: Stall | None = None
    profile: Profile | None = None
    memory_growth: MemoryGrowth | None = None

    ledger: Ledger = field(default_factory=dict)  # of the training that is judged
    compared_steps: Sequence[ComparedStep] = ()
    padding_share: float | None = None  # of the FLOPs that ran, as is the next
    recomputation_share: float | None = None
    attained_share: float | None = None  # of the time, that a tuned job needs for the same work
    memory_share: float | None = None  # the most of the device's memory that tensors have filled
    throttled_share: float | None = None  # the time that a lowered clock costs at most
    settings: JobSettings = field(default_factory=JobSettings)

    device: str = ""
    dtype: str = ""
    device_peak_flops_per_second: float | None = None  # of one device
    hfu: float | None = None

    host: str = ""
    step_number: int | None = None
    heard_at: float = 0.0  # when it failed, or was last known to run
    failure: str | None = None
    message: str | None = None  # of its exception, which only its own log and record have
    ending: Ending = field(default_factory=Ending)
    divergence: Divergence | None = None
    host_memory: HostMemory | None = None

    @cached_property
    def shares(self) -> Ledger:
        return shares_of(self.ledger)

    @cached_property
    def time_shares(self) -> Mapping[str, float]:
        """By part of the ledger."""
        return by_part(self.shares)

    @classmethod
    def of(cls, snapshot: Snapshot) -> "RankEvidence":
        evidence = snapshot.evidence
        recent, ending = evidence.get("recent"), snapshot.ending or {}
        return cls(
            snapshot.rank,
            snapshot.world_size,
            snapshot.state,
            is_heard=bool(evidence),
            slowdown=evidence.get("slowdown"),
            stall=ending.get("stall") if snapshot.state in ENDED_STATES else evidence.get("stall"),
            profile=evidence.get("profile"),
            memory_growth=evidence.get("memory_growth"),
            ledger=restored(recent["ledger"]) if recent else {},
            compared_steps=recent["compared_steps"] if recent else (),
            padding_share=snapshot.padding_share,
            recomputation_share=snapshot.recomputation_share,
            attained_share=recently_attained_share(snapshot),
            memory_share=quotient(snapshot.allocator_peak_bytes, memory_capacity(snapshot)),
            throttled_share=_throttled_share(snapshot),
            settings=evidence.get("settings", {}),
            device=snapshot.info.get("device", ""),
            dtype=snapshot.info.get("dtype", ""),
            device_peak_flops_per_second=quotient(snapshot.peak_flops_per_second, snapshot.devices or 1),
            hfu=snapshot.hfu,
            host=snapshot.host,
            step_number=snapshot.step_number,
            heard_at=snapshot.failure_timestamp or time(),
            failure=snapshot.failure,
            ending=ending,
            divergence=snapshot.divergence,
            host_memory=snapshot.host_memory,
        )


def quotient(part: float | None, whole: float | None) -> float | None:
    return part / whole if part and whole else None


def _throttled_share(snapshot: Snapshot) -> float | None:
    losses = [
        1 - gpu["clock_hertz"] / gpu["max_clock_hertz"]
        for uuid, gpu in snapshot.gpus.items()
        if "clock_hertz" in gpu
        and gpu.get("max_clock_hertz")
        and any(on for reason, on in snapshot.gpu_throttling.get(uuid, {}).items() if reason != NORMAL_THROTTLING)
    ]
    return max(losses) * (snapshot.goodput or 0) if losses else None
