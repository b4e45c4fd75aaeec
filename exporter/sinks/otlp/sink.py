"""The catalogue as OpenTelemetry instruments, on the user's MeterProvider or on one that exports over OTLP."""

import os
import time
from collections.abc import Callable, Iterator

from opentelemetry.metrics import CallbackOptions, Observation

from ...core.metrics import METRICS, STEP_DURATION, Metric
from ...core.records import IntervalRecord
from ...core.snapshot import STEP_BUCKETS_SECONDS, Snapshot
from ...runtime.stderr import unwritten_text_dropped
from ...version import __version__
from ..interface import PushSink, Source
from . import variables

_SAME_COLLECTION_SECONDS = 0.05  # the callbacks of one collection share a snapshot, so that its counters agree


class OtlpSink(PushSink):
    """Reports every metric to a MeterProvider: the user's, which collects by itself, or its own, which it flushes."""

    component = "otlp"

    def __init__(self, source: Source) -> None:
        self._owns_provider = source.meter_provider is None
        super().__init__(source, variables.interval_seconds(source.errors) if self._owns_provider else 1.0)
        self._provider = source.meter_provider
        # The agent's own buckets cannot be made exponential.
        self._records_steps = not self._owns_provider or variables.wants_exponential_histogram()
        self._sums_go_on = self._owns_provider and variables.temporality() == "delta"
        self._sums: dict[object, tuple[int, float, float]] = {}  # a run's number, and its sum's start and latest value
        if self._owns_provider:
            from .provider import StepHistogram, own_provider

            histogram = None if self._records_steps else StepHistogram(self._collected_runs, self._attributes)
            self._provider = own_provider(histogram, source.errors)
        self._pid, self._labels = os.getpid(), source.labels()
        self._shared: tuple[float, Snapshot] | None = None
        self._beside: list[Snapshot] = []  # the process's other runs, at the same moment
        meter = self._provider.get_meter("mfu-exporter", __version__)
        # A provider keeps the first instrument of each name for good, so its callbacks look up who reports now.
        _reporters[id(meter)] = self
        self._histogram = meter.create_histogram(
            STEP_DURATION.otel_name,
            STEP_DURATION.unit,
            STEP_DURATION.help,
            explicit_bucket_boundaries_advisory=STEP_BUCKETS_SECONDS,
        )
        for metric in METRICS:
            if metric is not STEP_DURATION:
                create = meter.create_observable_counter if metric.kind == "counter" else meter.create_observable_gauge
                create(metric.otel_name, [_callback(id(meter), metric)], metric.unit, metric.help)
        self._meter = meter

    def push(self, snapshot: Snapshot, intervals: list[IntervalRecord], is_last: bool) -> None:
        self._labels = self.source.labels()
        if self._records_steps:  # here, since in a callback the SDK holds a lock that recording may need
            labels = self._attributes(snapshot)
            for interval in intervals:
                for seconds in interval.step_seconds:
                    self._histogram.record(seconds, labels)
        if self._owns_provider or is_last:
            self._shared = time.monotonic(), snapshot
            with unwritten_text_dropped():  # the SDK logs its failures
                self._provider.force_flush()

    def _collected_runs(self) -> list[Snapshot]:
        return [self._shared[1], *self._beside] if self._shared else []

    def _without_resets(self, series: object, run_number: int, value: float) -> float:
        """A run can take an earlier one's name. The SDK would send the drop of their sum as a negative delta."""
        number, start, latest = self._sums.get(series, (run_number, 0.0, 0.0))
        start = start if number == run_number else latest
        self._sums[series] = run_number, start, max(latest, start + value)
        return max(latest, start + value)

    def _attributes(self, snapshot: Snapshot) -> dict[str, str]:
        (snapshot,) = self.source.for_a_fleet([snapshot])
        return {"run": snapshot.run, "rank": str(snapshot.rank), **self._labels}

    def close(self) -> None:
        if _reporters.get(id(self._meter)) is self:
            del _reporters[id(self._meter)]
        if self._owns_provider:
            self._provider.shutdown()  # which also ends the retries of an export

    def observe(self, metric: Metric) -> Iterator[Observation]:
        if os.getpid() != self._pid:
            return
        with self.source.errors.guard("otlp"):
            fresh = self._shared is not None and time.monotonic() - self._shared[0] < _SAME_COLLECTION_SECONDS
            reuse = fresh and (self._owns_provider or metric is not METRICS[0])
            snapshot = self._shared[1] if self._shared and reuse else self.source.snapshot()
            self._shared = time.monotonic(), snapshot
            if metric is METRICS[0] or not reuse:
                self._beside = self.source.runs_beside(snapshot)
            for run in (snapshot, *self._beside):
                common = self._attributes(run)
                for labels, value in metric.points(run):
                    if self._sums_go_on and metric.kind == "counter":
                        value = self._without_resets((metric.name, run.run, labels), run.run_number, value)
                    yield Observation(float(value), {**common, **dict(zip(metric.labels, labels, strict=True))})


_reporters: dict[int, OtlpSink] = {}


def _callback(meter: int, metric: Metric) -> Callable[[CallbackOptions], list[Observation]]:
    return lambda _: list(sink.observe(metric)) if (sink := _reporters.get(meter)) else []
