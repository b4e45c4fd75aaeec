"""Everything that the agent knows at one moment."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from html import escape
from time import time
from typing import Any

from .attainable import Attainable, attained_share
from .divergence import Divergence
from .ending import BriefVerdict, Ending
from .evidence import Evidence
from .memory import HostMemory
from .words import how_counted, percent, scaled

ENDED_STATES = ("finished", "failed")
WITHDRAWN = "withdrawn"  # the last word of a stand-in that makes room for the agent. It is never shown
STEP_BUCKETS_SECONDS = (0.025, 0.1, 0.25, 0.5, 1.0, 2.0, 4.0, 8.0, 16.0, 32.0, 64.0, 256.0)


def ending(failure: str | None, details: Ending | None = None) -> dict[str, Any]:
    """The fields of a snapshot that change as its run ends now."""
    if failure is None:
        return {"state": "finished", "ending": details}
    return {"state": "failed", "failure": failure, "failure_timestamp": time(), "ending": details}


def _live(**default: Any) -> Any:
    """A field that means something only while the rank is running and has been heard from lately."""
    return field(**(default or {"default": None}), metadata={"live": True})


@dataclass(frozen=True)
class Snapshot:
    """One rank's numbers. None is unknown, and while `mfu` is None, `unavailable` says why."""

    run: str
    rank: int
    world_size: int
    state: str

    # Over the last minute.
    mfu: float | None = _live()
    hfu: float | None = _live()
    achieved_flops_per_second: float | None = _live()
    peak_flops_per_second: float | None = None
    tokens_per_second: float | None = _live()
    samples_per_second: float | None = _live()
    step_seconds: float | None = None
    goodput: float | None = _live()
    padding_share: float | None = _live()
    recomputation_share: float | None = _live()
    implausible: bool | None = _live()
    unavailable: str | None = None

    # Since the start.
    steps: int = 0
    model_flops: float | None = None
    promised_flops: float | None = None
    padding_flops: float | None = None
    recomputed_flops: float | None = None
    tokens: float | None = None
    padding_tokens: float | None = None
    samples: float | None = None
    wall_seconds: float = 0.0
    step_counts: tuple[int, ...] = (0,) * (len(STEP_BUCKETS_SECONDS) + 1)  # in each bucket, then above the last
    phase_seconds: Mapping[str, float] = field(default_factory=dict)
    sync_wait_seconds: float | None = None
    gc_seconds: float | None = None
    recompilations: int | None = None
    errors: Mapping[str, int] = field(default_factory=dict)

    # The latest.
    last_step_timestamp: float | None = None
    failure: str | None = None  # an exception's class, a signal, an exit code, or "killed"
    failure_timestamp: float | None = None
    sync_waiting: bool | None = _live()
    loss: float | None = _live()
    perplexity: float | None = _live()
    devices: int | None = None
    info: Mapping[str, str] = field(default_factory=dict)
    gpus: Mapping[str, Mapping[str, float]] = _live(default_factory=dict)  # readings by UUID
    gpu_throttling: Mapping[str, Mapping[str, float]] = _live(default_factory=dict)  # 1 or 0 by UUID and reason
    process: Mapping[str, float] = _live(default_factory=dict)
    audit_ratio: float | None = None

    # Over the same steps as `mfu`.
    update_mfu: float | None = _live()
    wait_shares: Mapping[str, float] = _live(default_factory=dict)  # "communication", and a pipeline's "bubble"

    # Since the start.
    allocator_peak_bytes: int | None = None
    allocator_retries: int | None = None

    # Why it is slow. The evidence is for `explain`, and its layout may change.
    findings: Mapping[str, float] = _live(default_factory=dict)  # the share of time that each of the top causes loses
    evidence: Evidence = _live(default_factory=dict)  # noqa: RUF009

    phase_shares: Mapping[str, float] = _live(default_factory=dict)  # of wall time, over the same steps as `mfu`
    overdue_share: float | None = _live()  # of the time in the rates: that by which the next step is overdue
    step_number: int = 0  # the trainer's own, or else the updates since this training began

    # For the record, and their layout may change too. The tallies are of "all" steps, and of those of the "warm_up".
    run_number: int = 0  # 0 for the process's own run, and from 1 for those of `exporter.run()`
    tallies: Mapping[str, Mapping[str, float]] = _live(default_factory=dict)
    tallied_at: float | None = None  # when the device ended their last step, which the host may be steps ahead of

    mfu_floor: float | None = _live()  # the option of that name

    # For the verdict. They outlast the rank, and their layout may change.
    host: str = ""
    ending: Ending | None = None
    divergence: Divergence | None = None
    host_memory: HostMemory | None = None
    verdict: BriefVerdict | None = None  # once something is wrong, on the ranks that speak for the job
    is_victim: bool = False  # it failed only because it waited for another rank
    awaits_verdict: bool = False  # it has ended, and is still listening for the cause

    planned_steps_left: int | None = None

    # What a well-tuned job would get, over the same steps as `mfu`. The layout of the other two may change: the same
    # with its source or the reason for its absence, and that over all steps, for the record.
    attainable_mfu: float | None = _live()
    attainable: Attainable | None = _live()  # noqa: RUF009
    run_attainable: Attainable | None = _live()  # noqa: RUF009

    def _repr_html_(self) -> str:
        """What Jupyter shows."""
        rows = {
            "run": self.run + f", rank {self.rank} of {self.world_size}" * (self.world_size > 1),
            "state": f"{self.state} ({self.failure})" if self.failure else self.state,
            "MFU": f"absent: {self.unavailable}" if self.mfu is None else percent(self.mfu),
            "attainable": self.attainable_mfu and percent(self.attainable_mfu),
            "counted": self.mfu is not None and how_counted(self.info),
            "FLOP/s": self.achieved_flops_per_second and scaled(self.achieved_flops_per_second),
            "tokens/s": self.tokens_per_second and scaled(self.tokens_per_second),
            "step": self.step_seconds and f"{self.step_seconds:.3g} s",
            "steps": f"{self.steps:,}",
            "tokens": self.tokens and f"{self.tokens:,.0f}",
            "loses time to": ", ".join(f"{cause} {percent(share)}" for cause, share in self.findings.items()),
        }
        cells = (f"<tr><th>{name}</th><td>{escape(value)}</td></tr>" for name, value in rows.items() if value)
        return f"<table>{''.join(cells)}</table>"


_BLANK = Snapshot("", 0, 0, "")
_NOT_LIVE = {each.name: getattr(_BLANK, each.name) for each in fields(Snapshot) if each.metadata}


def without_live_fields(snapshot: Snapshot) -> Snapshot:
    return replace(snapshot, **_NOT_LIVE)


def without_samples(snapshot: Snapshot) -> Snapshot:
    """They are its largest part, and only a record and the closing lines need them."""
    evidence = snapshot.evidence.copy()
    evidence.pop("sampled", None)
    return replace(snapshot, evidence=evidence)


def memory_capacity(snapshot: Snapshot) -> float:
    """The bytes of the rank's smallest GPU, or 0 if that is unknown."""
    return min((gpu.get("memory_capacity_bytes", 0) for gpu in snapshot.gpus.values()), default=0)


def recently_attained_share(snapshot: Snapshot) -> float | None:
    """Of the recent ledger's time, what a tuned job needs. That ledger is seldom of the same steps as the MFU."""
    share, recent = attained_share(snapshot.mfu, snapshot.attainable), snapshot.evidence.get("recent")
    if not (share and recent and snapshot.step_seconds):
        return None
    of_a_step = share * snapshot.step_seconds / (1 - (snapshot.overdue_share or 0))
    return of_a_step * recent["steps"] / (sum(seconds for *_, seconds in recent["ledger"]) or math.inf)


def counters_only(snapshot: Snapshot) -> Snapshot:
    """What is still true of a rank or a run that has ended."""
    return replace(snapshot, **_NOT_LIVE, unavailable=None, peak_flops_per_second=None, devices=None)
