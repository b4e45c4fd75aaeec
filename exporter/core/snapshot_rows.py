"""The rows of a record that a snapshot stands for."""

import math
import os
import socket
import time
from collections.abc import Mapping
from typing import Any

from .run_record import TIME_PARTS, VERSION, End, Findings, Interval, Samples, Setup, WarmUp
from .snapshot import ENDED_STATES, Snapshot, memory_capacity

_PASSING_REASONS = ("warming_up", "idle")
_DIGITS = {"promised_flops": 11, "padding_flops": 8, "recomputed_flops": 8}  # the counts of work stay exact
_TIMES = (*TIME_PARTS, "forward", "graph")
_FINE_SECONDS = 600.0


def _shortened(tally: Mapping[str, float]) -> dict[str, Any]:
    """A day has ten thousand rows."""
    places = 4 if tally["seconds"] < _FINE_SECONDS else 1
    short = {name: amount for name, amount in tally.items() if amount or name not in _TIMES}
    short |= {name: round(amount, places) for name, amount in short.items() if name in (*_TIMES, "waited")}
    short |= {name: float(f"{tally[name]:.{digits}g}") for name, digits in _DIGITS.items() if name in tally}
    short["seconds"] = round(tally["seconds"], places + 2)
    return {name: int(amount) if amount < 1e15 and amount % 1 == 0 else amount for name, amount in short.items()}


def _stored_loss(loss: float | None) -> Any:
    if loss is None:
        return None
    return float(f"{loss:.6g}") if math.isfinite(loss) else str(float(loss))


def began_at(snapshot: Snapshot) -> float:
    """When its first counted step began, if there has been no pause since. With no step, it is when it failed."""
    return round(interval_of(snapshot).timestamp - snapshot.wall_seconds, 3)


def setup_of(snapshot: Snapshot, timestamp: float) -> Setup:
    return Setup(
        timestamp=timestamp,
        version=VERSION,
        run=snapshot.run,
        rank=snapshot.rank,
        world_size=snapshot.world_size,
        host=socket.gethostname(),
        pid=os.getpid(),
        info=dict(snapshot.info),
        devices=snapshot.devices,
        peak_flops_per_second=snapshot.peak_flops_per_second,
        unavailable=None if snapshot.unavailable in _PASSING_REASONS else snapshot.unavailable,
    )


def interval_of(snapshot: Snapshot) -> Interval:
    if not snapshot.steps or "all" not in snapshot.tallies:
        return Interval(timestamp=round(snapshot.failure_timestamp or time.time(), 3))
    timestamp = round(snapshot.tallied_at or time.time(), 3)
    return Interval(timestamp=timestamp, loss=_stored_loss(snapshot.loss), **_shortened(snapshot.tallies["all"]))


def warm_up_of(snapshot: Snapshot, began: float) -> WarmUp | None:
    """None while it lasts."""
    tally = snapshot.tallies.get("warm_up")
    return None if tally is None else WarmUp(timestamp=round(began + tally["seconds"], 3), **_shortened(tally))


def findings_row_of(snapshot: Snapshot, timestamp: float) -> Findings:
    evidence = snapshot.evidence
    settings = evidence.get("settings", {})
    return Findings(
        timestamp=timestamp,
        shares={cause: round(share, 4) for cause, share in snapshot.findings.items()},
        slowdown=evidence.get("slowdown"),
        stall=evidence.get("stall"),
        fusable_optimizer=settings.get("fusable_optimizer", False),
        allows_tf32=settings.get("allows_tf32", False),
        settings=settings,
        memory_bytes=memory_capacity(snapshot) or None,
        peak_memory_bytes=snapshot.allocator_peak_bytes,
        memory_growth=evidence.get("memory_growth"),
        host_memory=snapshot.host_memory,
        divergence=snapshot.divergence,
        attainable=snapshot.run_attainable,
    )


def samples_row_of(snapshot: Snapshot, timestamp: float) -> Samples | None:
    return Samples(timestamp=timestamp, **snapshot.evidence["sampled"]) if "sampled" in snapshot.evidence else None


def end_of(snapshot: Snapshot, timestamp: float) -> End | None:
    if snapshot.state not in ENDED_STATES:
        return None
    return End(
        timestamp=snapshot.failure_timestamp or timestamp, failure=snapshot.failure, ending=snapshot.ending or {}
    )
