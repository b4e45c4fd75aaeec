"""Every metric, once. Prometheus, OTLP and the reference page are all made from this table."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from operator import attrgetter
from time import time
from typing import Literal

from .evidence import hotspots
from .ledger import Row, restored, shares_of, summed, with_attainable, with_wasted_flops
from .phases import PAUSE_PHASES
from .profile import device_time_shares
from .snapshot import ENDED_STATES, Snapshot, recently_attained_share

Kind = Literal["gauge", "counter", "histogram"]
Points = Iterable[tuple[tuple[str, ...], float]]  # (values of the metric's own labels, value)

MAX_LEDGER_SERIES = 10
INFO_LABELS = ("model", "convention", "flops_source", "peak_source", "dtype", "peak_dtype", "device", "version")
# What Prometheus appends to an OTLP name for each unit. Units in braces add nothing.
_SUFFIXES = {"1": "_ratio", "s": "_seconds", "By": "_bytes", "W": "_watts", "J": "_joules", "Hz": "_hertz"}
_SUFFIXES |= {"Cel": "_celsius", "{flop}/s": "_per_second"}


@dataclass(frozen=True)
class Metric:
    """One metric, and how to read its points from a snapshot."""

    otel_name: str
    kind: Kind
    unit: str
    help: str
    points: Callable[[Snapshot], Points]
    labels: tuple[str, ...] = ()

    @cached_property
    def name(self) -> str:
        return self.otel_name.replace(".", "_") + _SUFFIXES.get(self.unit, "") + "_total" * (self.kind == "counter")


def _field(otel_name: str, kind: Kind, unit: str, name: str, help: str) -> Metric:
    read = attrgetter(name)
    return Metric(otel_name, kind, unit, help, lambda s: () if (value := read(s)) is None else (((), value),))


def _by_label(values: Mapping[str, float]) -> Points:
    return [((label,), value) for label, value in values.items()]


def _alive_at(snapshot: Snapshot) -> Points:
    moment = {"finished": None, "failed": snapshot.failure_timestamp}.get(snapshot.state, time())
    return () if moment is None else (((), moment),)


def _verdict(snapshot: Snapshot) -> Points:
    if (verdict := snapshot.verdict) is None:
        return ()
    culprits = list(map(str, verdict["culprits"])) or [""]
    return [((verdict["kind"], culprit, verdict["location"] or ""), 1) for culprit in culprits]


def _quiet(snapshot: Snapshot) -> Points:
    seconds = None if snapshot.state in ENDED_STATES else snapshot.evidence.get("quiet_seconds")
    return () if seconds is None else (((), seconds),)


def _data_wait(snapshot: Snapshot) -> Points:
    training = sum(share for phase, share in snapshot.phase_shares.items() if phase not in PAUSE_PHASES)
    if training <= 0 or "data" not in snapshot.phase_shares:
        return ()
    return (((), snapshot.phase_shares["data"] / training),)


def _ledger(snapshot: Snapshot) -> Points:
    """Of many rows, the smallest count as other work."""
    if "recent" not in snapshot.evidence:
        return ()
    ledger = restored(snapshot.evidence["recent"]["ledger"])
    ledger = with_wasted_flops(ledger, snapshot.padding_share, snapshot.recomputation_share)
    shares = shares_of(with_attainable(ledger, recently_attained_share(snapshot)))
    kept = sorted(shares, key=shares.__getitem__)[1 - MAX_LEDGER_SERIES :]
    rows = summed((row if row in kept else Row("other"), share) for row, share in shares.items())
    return [((row.part, row.location or ""), share) for row, share in rows.items()]


def _attainable_info(snapshot: Snapshot) -> Points:
    if (own := snapshot.attainable) is None:
        return ()
    return (((own["source"] or "", own["limit"] or "", own["unavailable"] or ""), 1),)


def _gpu(otel_name: str, kind: Kind, unit: str, key: str, help: str) -> Metric:
    def points(snapshot: Snapshot) -> Points:
        return [((uuid,), values[key]) for uuid, values in snapshot.gpus.items() if key in values]

    return Metric(f"training.gpu.{otel_name}", kind, unit, help, points, ("gpu_uuid",))


def _process(otel_name: str, kind: Kind, unit: str, key: str, help: str) -> Metric:
    def points(snapshot: Snapshot) -> Points:
        own = (("main", key), ("workers", f"worker_{key}"))
        return [((process,), snapshot.process[name]) for process, name in own if name in snapshot.process]

    return Metric(f"training.process.{otel_name}", kind, unit, help, points, ("process",))


# fmt: off
STEP_DURATION = Metric(
    "training.step.duration", "histogram", "s", "Wall time from one step's end to the next.", lambda s: ())
LIFECYCLE_METRICS = (
    Metric("training.state", "gauge", "", "What the process is doing now.", lambda s: [((s.state,), 1)], ("state",)),
    Metric("training.failure", "gauge", "", "Present only once the rank has failed, to say how.",
           lambda s: [((s.failure,), 1)] if s.failure else (), ("cause",)),
    Metric("training.alive.timestamp", "gauge", "s",
           "Unix time at which the rank was last known to be running: now, or just before it failed.", _alive_at),
    Metric("training.verdict", "gauge", "",
           "Present only once something is wrong, on the ranks that know it: the job's verdict, and the rank to blame.",
           _verdict, ("kind", "culprit", "location")),
    Metric("training.victim", "gauge", "", "Present only on a rank that failed because it waited for another.",
           lambda s: [((), 1)] if s.is_victim else ()),
)
METRICS = (
    _field("training.mfu", "gauge", "1", "mfu",
           "Model FLOPs over promised FLOPs, for the last minute's steps. It falls while a step is overdue."),
    _field("training.attainable_mfu", "gauge", "1", "attainable_mfu",
           "The MFU that a well-tuned job of this model and batch gets on this device."),
    Metric("training.attainable_mfu.info", "gauge", "",
           "Where the device's speeds are from, what keeps the attainable MFU low if it is, or why it is absent.",
           _attainable_info, ("source", "limit", "reason")),
    _field("training.update_mfu", "gauge", "1", "update_mfu",
           "In reinforcement learning, the same over the time of the updates alone."),
    _field("training.hfu", "gauge", "1", "hfu", "MFU for executed FLOPs, with padding and recomputation."),
    _field("training.achieved_flops", "gauge", "{flop}/s", "achieved_flops_per_second", "MFU's numerator."),
    _field("training.peak_flops", "gauge", "{flop}/s", "peak_flops_per_second", "MFU's denominator."),
    # With a real unit this would share the counter's name, or get its suffix twice.
    _field("training.tokens.per_second", "gauge", "{token_per_second}", "tokens_per_second", "Real tokens a second."),
    _field("training.goodput", "gauge", "1", "goodput", "Share of wall time in forward, backward and optimizer."),
    Metric("training.data_wait", "gauge", "1",
           "Share of wall time spent waiting for batches, evaluation and checkpoints apart.", _data_wait),
    _field("training.padding", "gauge", "1", "padding_share", "Share of executed FLOPs spent on padding."),
    _field("training.recomputation", "gauge", "1", "recomputation_share",
           "Share of executed FLOPs spent on recomputation."),
    _field("training.mfu.floor", "gauge", "1", "mfu_floor", "The run's own floor for TrainingMFULow, if it set one."),
    _field("training.mfu.implausible", "gauge", "", "implausible", "1 while MFU is above what the device can do."),
    Metric("training.mfu.unavailable", "gauge", "", "Present only while MFU is absent, to say why.",
           lambda s: [((s.unavailable,), 1)] if s.unavailable else (), ("reason",)),
    _field("training.flops_audit", "gauge", "1", "audit_ratio",
           "At the last audit, the executed FLOPs that the count predicted over those observed."),
    *LIFECYCLE_METRICS,
    Metric("training.info", "gauge", "", "How the number was made.",
           lambda s: [(tuple(s.info.get(label, "") for label in INFO_LABELS), 1)], INFO_LABELS),
    _field("training.world_size", "gauge", "{rank}", "world_size", "Ranks in the job."),
    _field("training.devices", "gauge", "{device}", "devices", "Devices that this rank computes on."),
    _field("training.model_flops", "counter", "{flop}", "model_flops", "FLOPs that the real tokens needed."),
    _field("training.promised_flops", "counter", "{flop}", "promised_flops",
           "Peak times step wall time. It advances only with the model FLOPs."),
    _field("training.padding_flops", "counter", "{flop}", "padding_flops", "FLOPs spent on padding."),
    _field("training.recomputed_flops", "counter", "{flop}", "recomputed_flops",
           "FLOPs run again by activation checkpointing."),
    _field("training.tokens", "counter", "{token}", "tokens", "Real tokens."),
    _field("training.padding_tokens", "counter", "{token}", "padding_tokens", "Padded slots."),
    _field("training.samples", "counter", "{sample}", "samples", "Samples. Each packed document is one."),
    _field("training.steps", "counter", "{step}", "steps", "Optimizer updates."),
    _field("training.planned_steps_left", "gauge", "{step}", "planned_steps_left",
           "Steps that the trainer still means to make, if it says. At 0, no further step is expected."),
    Metric("training.quiet", "gauge", "s",
           "How long the rank has shown no sign of life. It is 0 while it works, also outside steps.", _quiet),
    STEP_DURATION,
    _field("training.last_step.timestamp", "gauge", "s", "last_step_timestamp", "Unix time of the last step's end."),
    Metric("training.phase", "counter", "s", "Wall time by phase. It advances when a step ends.",
           lambda s: _by_label(s.phase_seconds), ("phase",)),
    _field("training.sync_wait", "counter", "s", "sync_wait_seconds",
           "Time spent waiting for other ranks, outside evaluation and checkpoints. The slowest rank waits least."),
    Metric("training.wait", "gauge", "1",
           "Share of wall time in which the step's stream waits for other ranks: `communication`, or a `bubble`.",
           lambda s: _by_label(s.wait_shares), ("part",)),
    _field("training.sync_waiting", "gauge", "", "sync_waiting", "1 while the host is waiting for other ranks."),
    Metric("training.ledger", "gauge", "1", "Where the recent training time went, by part and line. The rows sum to 1.",
           _ledger, ("part", "location")),
    Metric("training.finding", "gauge", "1", "Share of time lost to each of the rank's three largest known causes.",
           lambda s: _by_label(s.findings), ("cause",)),
    Metric("training.hotspot", "gauge", "1",
           "Only during a slowdown or a hang: the share of wall time that this line of code has gained.",
           lambda s: _by_label(hotspots(s.evidence, s.world_size == 1)), ("location",)),
    Metric("training.collectives", "gauge", "{collective}",
           "Only during a hang: the collectives that the rank has entered. The one that is waited for has fewest.",
           lambda s: _by_label(s.evidence["stall"]["collectives"]) if "stall" in s.evidence else (), ("group",)),
    Metric("training.device_time", "gauge", "1", "Share of the device's time in the last profile.",
           lambda s: _by_label(device_time_shares(s.evidence.get("profile"))), ("kind",)),
    _field("training.gc_pause", "counter", "s", "gc_seconds", "Time in Python's garbage collector."),
    _field("training.recompilations", "counter", "{compilation}", "recompilations",
           "Times that torch.compile compiled a function again."),
    _field("training.loss", "gauge", "", "loss", "This rank's loss in the last step."),
    _field("training.perplexity", "gauge", "", "perplexity", "The exponential of a language model's loss."),
    Metric("training.agent.errors", "counter", "{error}", "Errors that the agent caught in itself.",
           lambda s: _by_label(s.errors), ("component",)),
    _field("training.allocator.peak", "gauge", "By", "allocator_peak_bytes",
           "The most device memory that tensors have held. Well below the capacity, a larger batch may fit."),
    _field("training.allocator.retries", "counter", "{retry}", "allocator_retries",
           "Times that the allocator ran out of memory and had to empty its cache, which stalls the step."),
    _gpu("power", "gauge", "W", "power_watts", "Power draw."),
    _gpu("power_limit", "gauge", "W", "power_limit_watts", "Enforced power limit."),
    _gpu("energy", "counter", "J", "energy_joules", "Energy used since the driver was loaded."),
    _gpu("clock", "gauge", "Hz", "clock_hertz", "SM clock."),
    _gpu("max_clock", "gauge", "Hz", "max_clock_hertz", "Highest SM clock."),
    _gpu("temperature", "gauge", "Cel", "temperature_celsius", "Die temperature."),
    _gpu("memory_used", "gauge", "By", "memory_used_bytes", "Device memory in use."),
    _gpu("memory_capacity", "gauge", "By", "memory_capacity_bytes", "Device memory installed."),
    _gpu("tensor_active", "gauge", "1", "tensor_active_ratio",
         "Share of time with the tensor pipes busy, on Hopper and later: the hardware's own view of HFU."),
    Metric("training.gpu.throttled", "gauge", "", "1 while the clock is lowered for this reason.",
           lambda s: [((uuid, why), on) for uuid, reasons in s.gpu_throttling.items() for why, on in reasons.items()],
           ("gpu_uuid", "reason")),
    _process("cpu", "counter", "s", "cpu_seconds", "CPU time of the training process, and of its loader workers."),
    _process("memory", "gauge", "By", "memory_bytes", "Resident memory of the training process, and of its workers."),
)
# fmt: on
