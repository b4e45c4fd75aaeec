"""The catalogue as OpenTelemetry instruments, on the user's MeterProvider or on one that exports over OTLP."""

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from opentelemetry.metrics import CallbackOptions, Observation

from exporter.core.metrics import METRICS, STEP_DURATION, Metric
from exporter.core.snapshot import STEP_BUCKETS_SECONDS, Snapshot
from exporter.runtime.errors import ErrorReporter
from exporter.version import __version__

DEFAULT_INTERVAL_SECONDS = 15.0
FLUSH_SECONDS = 1.2
_SAME_COLLECTION_SECONDS = 0.05  # the callbacks of one collection share a snapshot, so that its counters agree


def _interval_seconds(errors: ErrorReporter) -> float:
    text = os.environ.get("OTEL_METRIC_EXPORT_INTERVAL", "").strip()
    if text.isdecimal() and int(text) > 0:
        return int(text) / 1000
    if text:
        errors.warn("interval", f"OTEL_METRIC_EXPORT_INTERVAL is ignored: it must be in milliseconds, not {text!r}")
    return DEFAULT_INTERVAL_SECONDS


class OtlpSink:
    def __init__(self, provider: Any, errors: ErrorReporter, snapshot: Callable[[], Snapshot]) -> None:
        self.durations: deque[float] = deque(maxlen=65_536)  # of steps that a user's provider has not been told of
        self._errors, self._snapshot = errors, snapshot
        self._owns_provider = provider is None
        if provider is None:
            from exporter.sinks.otlp.provider import own_provider

            provider = own_provider(lambda: self._shared[1] if self._shared else None)
        self._provider = provider
        self._interval_seconds = _interval_seconds(errors) if self._owns_provider else 1.0
        self._pid = os.getpid()
        self._shared: tuple[float, Snapshot] | None = None
        self._stop = threading.Event()
        self._thread = threading.Thread(target=self._run, name="mfu-exporter-otlp", daemon=True)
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

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        """Flushes the last values, and gives up on a collector that does not answer."""
        self._stop.set()
        self._thread.join(FLUSH_SECONDS)
        if self._owns_provider and _reporters.get(id(self._meter)) is self:
            del _reporters[id(self._meter)]

    def _run(self) -> None:
        stopping = False
        while not stopping:
            stopping = self._stop.wait(self._interval_seconds)
            with self._errors.guard("otlp"):
                snapshot = self._snapshot()
                while self.durations:  # here, since in a callback the SDK holds a lock that recording may need
                    self._histogram.record(self.durations.popleft(), {"run": snapshot.run, "rank": str(snapshot.rank)})
                if self._owns_provider or stopping:
                    self._shared = time.monotonic(), snapshot
                    self._provider.force_flush()
        if self._owns_provider:
            with self._errors.guard("otlp"):
                self._provider.shutdown()

    def observe(self, metric: Metric) -> Iterator[Observation]:
        if os.getpid() != self._pid or (self._stop.is_set() and not self._thread.is_alive()):
            return
        with self._errors.guard("otlp"):
            fresh = self._shared is not None and time.monotonic() - self._shared[0] < _SAME_COLLECTION_SECONDS
            reuse = fresh and (self._owns_provider or metric is not METRICS[0])
            snapshot = self._shared[1] if self._shared and reuse else self._snapshot()
            self._shared = time.monotonic(), snapshot
            common = {"run": snapshot.run, "rank": str(snapshot.rank)}
            for labels, value in metric.points(snapshot):
                yield Observation(float(value), {**common, **dict(zip(metric.labels, labels, strict=True))})


_reporters: dict[int, OtlpSink] = {}


def _callback(meter: int, metric: Metric) -> Callable[[CallbackOptions], list[Observation]]:
    return lambda _: list(_reporters[meter].observe(metric)) if meter in _reporters else []
