"""The running totals. Marks go in, and the numbers of a Snapshot come out."""

import math
from bisect import bisect_left
from collections.abc import Callable
from time import perf_counter, time
from typing import Any

from ..core.attainable import unless_exceeded
from ..core.divergence import Divergence
from ..core.evidence import ComparedStep, is_compared
from ..core.phases import PHASES
from ..core.records import ForwardCall, IntervalRecord, Mark, ParallelLayout, RunInfo, StepKind, StepRecord, Waits
from ..core.snapshot import STEP_BUCKETS_SECONDS
from ..flops.conventions import Convention
from ..version import __version__
from .attainable_meter import AttainableMeter
from .phase_times import PhaseTimeSplitter, StepGroup, times_of
from .step_work import StepWork, cross_entropy_of, loss_of, work_of_calls, work_of_user_counts
from .window import Window

_SUMMED = ("padding_flops", "recomputed_flops", "tokens", "padding_tokens", "samples")
# A narrower format can pass the peak of a wider one, by the ratio of their widths.
_BITS = {"fp4": 4, "fp8": 8}
_SHARES = ("mfu", "hfu", "goodput", "attainable", "attainable_mfu")
_RATES_OF_A_CYCLE = (*_SHARES, "achieved_flops_per_second", "tokens_per_second", "samples_per_second")
MAX_CARRIED_CALLS = 4096
LEAST_TIMED_SHARE = 0.9
COMPARED_EVERY_SECONDS, MAX_STRIDE = 0.25, 3**8
_MAX_EXPONENT = 700.0


class RunTotals:
    """The counters since the start, and the gauges over the last minute. Not safe for two threads at once."""

    def __init__(self, convention: Convention, report: Callable[[str, Exception], None]) -> None:
        self._convention = convention
        self._report = report
        self._splitter = PhaseTimeSplitter()
        self._window = Window()
        self._attainable = AttainableMeter(convention)
        self._totals: dict[str, float] = {}
        self._phase_seconds = dict.fromkeys(PHASES, 0.0)
        self._step_counts = [0] * (len(STEP_BUCKETS_SECONDS) + 1)
        self._info: RunInfo | None = None
        self._last = StepWork()
        self._loss: float | None = None
        self._cross_entropy: float | None = None
        self._carried: list[ForwardCall] = []
        self._reason: str | None = None
        self._has_waited = False
        self._usual_step_seconds = math.inf
        self._is_new_window, self._trainings = True, 0
        self._warm_up: dict[str, float] | None = None  # the tally before the first steady step
        self._waits = Waits()  # since then
        self._tallied_at: float | None = None
        self.steps_taken = 0  # incomplete ones too
        self.divergence: Divergence | None = None  # a LossJudge replaces it, on the training thread

    def pause(self) -> None:
        self._splitter.pause()

    def begin_window(self) -> None:
        """The steps so far stay in the counters, and say nothing of the steps to come."""
        self._window = Window()
        self._is_new_window, self._loss, self._cross_entropy = True, None, None

    def add(self, marks: list[Mark]) -> list[IntervalRecord]:
        marks = [mark if mark[2] is None else self._unless_skipped(mark, mark[2]) for mark in marks]
        return list(filter(None, map(self._add_group, self._splitter.groups(marks))))

    def _unless_skipped(self, mark: Mark, step: StepRecord) -> Mark:
        """An update that was skipped ends no step: its work belongs to the next."""
        if self._carried:
            step.calls, self._carried = self._carried + step.calls, []
        if step.skipped is None or not step.skipped.value or len(step.calls) > MAX_CARRIED_CALLS:
            return mark
        self._carried = step.calls
        self.steps_taken += 1
        return mark[0], mark[1], None

    def _work_of(self, steps: list[StepRecord]) -> tuple[StepWork, str | None]:
        counts, info = steps[0].user_counts, steps[0].run_info
        calls = [call for step in steps for call in step.calls]
        layout = info.layout or ParallelLayout()
        try:
            if counts is not None:
                work = work_of_user_counts(counts, calls, layout, self._convention)
            else:
                work = work_of_calls(calls, layout, self._convention) if calls else StepWork()
        except Exception as error:
            self._report("accounting", error)
            return StepWork(), "internal_error"
        if info.layout is None:
            if counts is None or counts.flops is None:
                return StepWork(), "unknown_layout"
            work = StepWork(work.flops, source=work.source)
        if info.misses_work and work.flops is not None and counts is None:
            work.source = "estimate"
        if work.flops is None and any(call.call_cost.failed_audit for call in calls):
            return work, "audit_failed"
        if work.flops is None:
            return work, "unknown_model" if calls or (counts and counts.call_cost) else info.no_calls_reason
        return work, None if info.hardware().peak else "unknown_device"

    def _add_group(self, group: StepGroup) -> IntervalRecord | None:
        self.steps_taken += len(group.steps)
        phases = group.phase_seconds
        info, kind = group.steps[-1].run_info, group.steps[-1].kind
        previous, self._info = self._info, info
        peak = info.hardware().peak
        if kind is StepKind.INCOMPLETE or kind is StepKind.WARM_UP:
            self._window.leave_out(group)
        if kind is StepKind.INCOMPLETE:
            return None
        work, reason = self._work_of(group.steps)
        if reason != self._reason or (
            previous is not info and previous is not None and previous.hardware().peak != peak
        ):
            self._window.clear()  # it must not mix steps that were counted with steps that were not
        self._last, self._reason = work, reason
        if work.flops and peak:
            work.attainable_mfu = self._attainable_mfu(group, work.flops)
        if losses := next((step.losses for step in reversed(group.steps) if step.losses), None):
            self._loss = loss_of(losses)
            self._cross_entropy = cross_entropy_of(losses)

        if self._warm_up is None and kind is StepKind.STEADY:
            self._warm_up = self._tally()
        if self._warm_up is not None:
            self._waits.add(group.waits)
        self._tallied_at = time() - perf_counter() + group.end - group.steps[-1].clock_offset
        seconds = sum(group.durations)
        charged_seconds = min(seconds, self._usual_step_seconds) if kind is StepKind.PROFILED else seconds
        for duration in group.durations:
            self._step_counts[bisect_left(STEP_BUCKETS_SECONDS, duration)] += 1
        for phase, spent in phases.items():
            self._phase_seconds[phase] += spent
        totals = self._totals
        self._has_waited |= group.waits.total > 0
        if group.waits.total and not (info.layout and info.layout.pipelined):
            totals["sync_wait_seconds"] = totals.get("sync_wait_seconds", 0) + group.waits.total
        if work.flops is not None:
            totals["model_flops"] = totals.get("model_flops", 0) + work.flops
            if peak:
                totals["promised_flops"] = totals.get("promised_flops", 0) + peak.flops_per_second * charged_seconds
        for name in _SUMMED:
            if (amount := getattr(work, name)) is not None:
                totals[name] = totals.get(name, 0) + amount
        if kind is StepKind.STEADY:
            self._window.add(group, work)
            self._usual_step_seconds = seconds / len(group.steps)
        begins_window, self._is_new_window = self._is_new_window, False
        self._trainings += begins_window
        return IntervalRecord(
            step_seconds=group.durations,
            phase_seconds=phases,
            model_flops=work.flops,
            tokens=work.tokens,
            loss=self._loss,
            warm_up=kind is not StepKind.STEADY,
            steps_ended=self.steps_taken,
            waits=group.waits if self._has_waited else None,
            hides_waits=info.hides_waits,
            compared_steps=self._compared_steps(group, work) if group.waits_by_step else (),
            busy_spans=[span for step in group.steps for span in step.busy_spans],
            claimed_spans=group.claimed_spans,
            run=self,
            begins_window=begins_window,
        )

    def _attainable_mfu(self, group: StepGroup, flops: float) -> float | None:
        try:
            return self._attainable.add(group.steps[-1], flops, group.end)
        except Exception as error:
            self._report("accounting", error)
            return None

    def _compared_steps(self, group: StepGroup, work: StepWork) -> list[ComparedStep]:
        """A few steps a second, which every rank chooses alike."""
        first = self.steps_taken - len(group.steps)
        stride = 1
        while stride * self._usual_step_seconds < COMPARED_EVERY_SECONDS and stride < MAX_STRIDE:
            stride *= 3
        compared = []
        for index, (waited, outside) in group.waits_by_step.items():
            if is_compared(first + index, stride):
                own = work if len(group.steps) == 1 else self._work_of([group.steps[index]])[0]
                flops = (own.flops or 0) + (own.padding_flops or 0)
                compared.append((first + index, round(waited, 5), round(outside, 5), float(f"{flops:.3g}")))
        return compared

    def _tally(self) -> dict[str, float]:
        """The totals as a record has them. The waits that were timed stand for those of all steps since the warm-up."""
        tally = {name: float(amount) for name, amount in self._totals.items() if name != "sync_wait_seconds"}
        tally |= {"steps": sum(self._step_counts)}
        tally |= {"new_trainings": self._trainings - 1} if self._trainings > 1 else {}
        if self._warm_up is None or not self._has_waited:
            return tally | times_of(self._phase_seconds, None)
        return tally | times_of(self._phase_seconds, self._waits, self._warm_up["seconds"])

    def numbers(self, idle_seconds: float = 0.0, steps_in_flight: int = 0) -> dict[str, Any]:
        """Fields of a Snapshot, `idle_seconds` after the host ended its last step. Infinity leaves no rates."""
        numbers: dict[str, Any] = {
            **self._totals,
            **self._rates(idle_seconds, steps_in_flight),
            "steps": sum(self._step_counts),
            "step_counts": tuple(self._step_counts),
            "wall_seconds": sum(self._phase_seconds.values()),
            "tallies": {"all": self._tally()} | ({} if self._warm_up is None else {"warm_up": self._warm_up}),
            "tallied_at": self._tallied_at,
            # They appear with the FLOP counters, or a rate of them would cover a step that a rate of those misses.
            "phase_seconds": dict(self._phase_seconds) if any(self._step_counts) else {},
        }
        if self._window.has_only_updates:
            numbers = {name: value for name, value in numbers.items() if name not in _RATES_OF_A_CYCLE}
        if self._totals.get("promised_flops"):
            numbers["run_attainable"] = self._attainable.over_the_run()
        numbers["unavailable"] = None if "mfu" in numbers else self._reason or "warming_up"
        info = self._info or RunInfo()
        hardware = info.hardware()
        peak = hardware.peak
        numbers |= self._losses(info)
        numbers["devices"] = len(hardware.cards) or None
        numbers["peak_flops_per_second"] = peak.flops_per_second if peak else None
        numbers["info"] = {
            "model": info.model,
            "convention": self._convention.name,
            "flops_source": self._last.source,
            "peak_source": peak.source if peak else "",
            "dtype": info.dtype,
            "peak_dtype": peak.dtype if peak else "",
            "device": hardware.name,
            "version": __version__,
        }
        return numbers

    def _losses(self, info: RunInfo) -> dict[str, Any]:
        if (divergence := self.divergence) is not None:  # if its updates are skipped, the last step's loss is old
            return {"divergence": divergence, "loss": float(divergence["latest_value"]), "perplexity": None}
        numbers: dict[str, Any] = {"divergence": None}
        if self._loss is not None:
            numbers["loss"] = self._loss
        if info.language_model and self._cross_entropy is not None and self._cross_entropy < _MAX_EXPONENT:
            numbers["perplexity"] = math.exp(self._cross_entropy)
        return numbers

    def _rates(self, idle_seconds: float, steps_in_flight: int) -> dict[str, Any]:
        total = self._window.total(idle_seconds, steps_in_flight) if math.isfinite(idle_seconds) else None
        if total is None or self._info is None:
            return {}
        (sums, overdue), last, info = total, self._last, self._info
        seconds = sums.seconds + overdue
        rates: dict[str, Any] = {"step_seconds": sums.seconds / sums.steps, "overdue_share": overdue / seconds}
        rates["phase_shares"] = {phase: spent / sums.seconds for phase, spent in sums.phase_seconds.items()}
        if sums.compute_seconds:
            rates["goodput"] = sums.compute_seconds / seconds
        if self._has_waited:
            rates |= self._wait_shares(sums.waits, sums.seconds, bool(info.layout and info.layout.pipelined))
        if last.tokens is not None:
            rates["tokens_per_second"] = sums.tokens / seconds
        if last.samples is not None:
            rates["samples_per_second"] = sums.samples / seconds
        if last.flops is None:
            return rates
        rates["achieved_flops_per_second"] = sums.flops / seconds
        executed = sums.flops + sums.padding_flops + sums.recomputed_flops if last.padding_flops is not None else 0
        if executed:
            rates["padding_share"] = sums.padding_flops / executed
            rates["recomputation_share"] = sums.recomputed_flops / executed
        if peak := info.hardware().peak:
            promised = peak.flops_per_second * seconds
            rates["mfu"] = sums.flops / promised
            attainable = self._attainable.over(sums.attained_flops, sums.least_promised_flops)
            rates["attainable"] = unless_exceeded(attainable, rates["mfu"])
            rates["attainable_mfu"] = rates["attainable"]["mfu"]
            if (sums.rollout_seconds or self._window.has_only_updates) and sums.update_seconds > 0:
                rates["update_mfu"] = sums.flops / (peak.flops_per_second * (sums.update_seconds + overdue))
            rates["hfu"] = executed / promised if executed else None
            rates["implausible"] = rates["mfu"] > max(1, _BITS.get(peak.dtype, 16) / _BITS.get(info.dtype, 16))
        return rates

    def _wait_shares(self, waits: Waits, seconds: float, pipelined: bool) -> dict[str, Any]:
        """The counter has only the waits that were timed, so it is hidden while its rate would read low."""
        hides_counter = "sync_wait_seconds" in self._totals and waits.timed < LEAST_TIMED_SHARE * seconds
        parts = {"communication": waits.communication} | ({"bubble": waits.bubble} if pipelined else {})
        shares = {part: waited / waits.timed for part, waited in parts.items() if waits.timed}
        return {"wait_shares": shares} | ({"sync_wait_seconds": None} if hides_counter else {})
