"""Keeping a run's attainable MFU up to date, at a small share of its steps."""

import math

from ..core.attainable import Attainable, absent
from ..core.records import ParallelLayout, StepRecord
from ..flops.conventions import Convention
from .step_work import least_time_of, work_of_calls

EVERY_SECONDS = 1.0
MOST_CALLS = 64  # of a step with more, the first stand for all


class AttainableMeter:
    """The figure of one step stands for the steps of the second after it. Not safe for two threads at once."""

    def __init__(self, convention: Convention) -> None:
        self._convention = convention
        self._latest = absent("unknown_shapes")
        self._due_at = -math.inf
        self._basis: object = None
        self._flops = self._promised_flops = 0.0  # of the steps that had a figure, and what a tuned job needs for them

    def add(self, step: StepRecord, flops: float, ended_at: float) -> float | None:
        """`flops` are those of the steps that end with this one. Returns their attainable MFU."""
        basis = step.run_info, step.kind
        if ended_at >= self._due_at or basis != self._basis:
            self._due_at, self._basis = ended_at + EVERY_SECONDS, basis
            self._latest = absent("unknown_shapes")  # what stands if the next line fails
            self._latest = self._of_step(step)
        if (mfu := self._latest["mfu"]) is not None:
            self._flops += flops
            self._promised_flops += flops / mfu
        return mfu

    def _of_step(self, step: StepRecord) -> Attainable:
        info = step.run_info
        hardware, layout = info.hardware(), info.layout or ParallelLayout()
        if hardware.peak is None or (speeds := hardware.speeds(info.dtype)) is None:
            return absent("unknown_device")
        calls = step.calls[:MOST_CALLS]
        flops = work_of_calls(calls, layout, self._convention).flops
        sharing = info.ranks * max(1, len(step.calls)) / max(1, len(calls))  # the update comes once for all the calls
        if not flops or (least := least_time_of(calls, layout, speeds, sharing)) is None:
            return absent("unknown_shapes")
        mfu = flops * len(hardware.cards) / (least.seconds * hardware.peak.flops_per_second)
        if mfu > 1 and hardware.peak.source == "user":
            return absent("above_peak")
        return Attainable(mfu=mfu, unavailable=None, source=speeds.source, limit=least.limit)

    def over(self, flops: float, promised_flops: float) -> Attainable:
        """For steps of these FLOPs, which a tuned job would do in the time that promises those."""
        if self._latest["mfu"] is None or not promised_flops:
            return self._latest
        return {**self._latest, "mfu": flops / promised_flops}

    def over_the_run(self) -> Attainable:
        return self.over(self._flops, self._promised_flops)
