"""The running totals. Marks go in, and the numbers of a Snapshot come out."""

import math
from bisect import bisect_left
from collections.abc import Callable
from typing import Any

from exporter.accounting.phase_times import PhaseTimeSplitter, StepGroup
from exporter.accounting.step_work import StepWork, loss_of, work_as_given, work_of_calls
from exporter.accounting.window import Window
from exporter.core.phases import COMPUTE_PHASES, PHASES
from exporter.core.records import PARTIAL, STEADY, Mark, ParallelLayout, RunInfo, Step
from exporter.core.snapshot import STEP_BUCKETS_SECONDS
from exporter.flops.conventions import Convention
from exporter.version import __version__

_SUMMED = ("padding_flops", "recomputed_flops", "tokens", "padding_tokens", "samples")
# A narrower format can pass the peak of a wider one, by the ratio of their widths.
_BITS = {"fp4": 4, "fp8": 8}
_MAX_EXPONENT = 700.0


class RunTotals:
    """Not safe for two threads at once."""

    def __init__(self, convention: Convention, report: Callable[[str, Exception], None]) -> None:
        self.on_steps: Callable[[list[float]], None] | None = None  # is told the seconds of each
        self._convention = convention
        self._report = report
        self._clock = PhaseTimeSplitter()
        self._window = Window()
        self._totals: dict[str, float] = {}
        self._phase_seconds = dict.fromkeys(PHASES, 0.0)
        self._step_counts = [0] * (len(STEP_BUCKETS_SECONDS) + 1)
        self._setup: RunInfo | None = None
        self._last = StepWork()
        self._losses: list[tuple[Any, float | None]] = []
        self._reason: str | None = None
        self.steps_taken = 0  # partial ones too

    def add(self, marks: list[Mark]) -> None:
        for span in self._clock.spans(marks):
            self._add_span(span)

    def _work_of(self, steps: list[Step]) -> tuple[StepWork, str | None]:
        _, _, given, setup, _ = steps[0]
        calls = [call for step in steps for call in step[0]]
        layout = setup.layout or ParallelLayout()
        try:
            if given is not None:
                work = work_as_given(given, calls, layout, self._convention)
            else:
                work = work_of_calls(calls, layout, self._convention) if calls else StepWork()
        except Exception as error:
            self._report("accounting", error)
            return StepWork(), "unknown_model"
        if setup.layout is None:
            if given is None or given.flops is None:
                return StepWork(), "unknown_layout"
            work = StepWork(work.flops, source=work.source)
        if setup.misses_work and work.flops is not None and given is None:
            work.source = "estimate"
        if work.flops is None:
            return work, "unknown_model" if calls or (given and given.price) else setup.no_calls_reason
        return work, None if setup.peak else "unknown_device"

    def _add_span(self, span: StepGroup) -> None:
        self.steps_taken += len(span.steps)
        phases, wait_seconds = span.phase_seconds, span.wait_seconds
        _, _, _, setup, kind = span.steps[-1]
        previous, self._setup = self._setup, setup
        if kind == PARTIAL:
            return
        work, reason = self._work_of(span.steps)
        if reason != self._reason or (previous is not setup and previous is not None and previous.peak != setup.peak):
            self._window.clear()  # it must not mix steps that were counted with steps that were not
        self._last, self._reason = work, reason
        self._losses = next((step[1] for step in reversed(span.steps) if step[1]), self._losses)

        seconds = sum(span.durations)
        for duration in span.durations:
            self._step_counts[bisect_left(STEP_BUCKETS_SECONDS, duration)] += 1
        if self.on_steps is not None:
            self.on_steps(span.durations)
        for phase, spent in phases.items():
            self._phase_seconds[phase] += spent
        totals = self._totals
        if wait_seconds and not (setup.layout and setup.layout.pipelined):
            totals["sync_wait_seconds"] = totals.get("sync_wait_seconds", 0) + wait_seconds
        if work.flops is not None:
            totals["model_flops"] = totals.get("model_flops", 0) + work.flops
            if setup.peak:
                totals["promised_flops"] = totals.get("promised_flops", 0) + setup.peak.flops_per_second * seconds
        for name in _SUMMED:
            if (amount := getattr(work, name)) is not None:
                totals[name] = totals.get(name, 0) + amount
        if kind <= STEADY:
            self._window.add(span.end, span.durations, sum(phases[phase] for phase in COMPUTE_PHASES), work)

    def numbers(self, idle_seconds: float = 0.0, steps_in_flight: int = 0) -> dict[str, Any]:
        """Fields of a Snapshot, `idle_seconds` after the host ended its last step."""
        numbers: dict[str, Any] = {
            **self._totals,
            **self._rates(idle_seconds, steps_in_flight),
            "steps": sum(self._step_counts),
            "step_counts": tuple(self._step_counts),
            "wall_seconds": sum(self._phase_seconds.values()),
            # They appear with the FLOP counters, or a rate of them would cover a step that a rate of those misses.
            "phase_seconds": dict(self._phase_seconds) if any(self._step_counts) else {},
        }
        numbers["unavailable"] = None if "mfu" in numbers else self._reason or "warming_up"
        setup = self._setup or RunInfo()
        if self._losses and (loss := loss_of(self._losses)) is not None:
            numbers["loss"] = loss
            if setup.language_model and loss < _MAX_EXPONENT:
                numbers["perplexity"] = math.exp(loss)
        numbers["devices"] = setup.devices
        numbers["peak_flops_per_second"] = setup.peak.flops_per_second if setup.peak else None
        numbers["info"] = {
            "model": setup.model,
            "convention": self._convention.name,
            "flops_source": self._last.source,
            "peak_source": setup.peak.source if setup.peak else "",
            "dtype": setup.dtype,
            "peak_dtype": setup.peak.dtype if setup.peak else "",
            "device": setup.device,
            "version": __version__,
        }
        return numbers

    def _rates(self, idle_seconds: float, steps_in_flight: int) -> dict[str, Any]:
        total = self._window.total(idle_seconds, steps_in_flight)
        if total is None or self._setup is None:
            return {}
        (sums, overdue), last, setup = total, self._last, self._setup
        seconds = sums.seconds + overdue
        rates: dict[str, Any] = {"step_seconds": sums.seconds / sums.steps}
        if sums.compute_seconds:
            rates["goodput"] = sums.compute_seconds / seconds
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
        if setup.peak:
            promised = setup.peak.flops_per_second * seconds
            rates["mfu"] = sums.flops / promised
            rates["hfu"] = executed / promised if executed else None
            rates["implausible"] = rates["mfu"] > max(1, _BITS.get(setup.peak.dtype, 16) / _BITS.get(setup.dtype, 16))
        return rates
