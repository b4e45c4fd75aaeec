"""The agent's own MeterProvider, set up from the standard OTEL_* variables."""

import math
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opentelemetry.sdk.metrics import AlwaysOffExemplarFilter, MeterProvider
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    Histogram,
    HistogramDataPoint,
    Metric,
    MetricsData,
    PeriodicExportingMetricReader,
)
from opentelemetry.sdk.resources import OTELResourceDetector, Resource

from ...core.metrics import STEP_DURATION
from ...core.snapshot import STEP_BUCKETS_SECONDS, Snapshot
from ...runtime.errors import ErrorReporter
from . import variables

Latest = Callable[[], list[Snapshot]]  # gives the runs that the collection in progress is made from
Attributes = Callable[[Snapshot], dict[str, str]]


class StepHistogram:
    """The SDK has no observable histogram, and recording each step in one costs more than all else the agent does."""

    def __init__(self, latest: Latest, attributes: Attributes) -> None:
        self._latest, self._attributes = latest, attributes
        self._is_delta = variables.temporality() in ("delta", "lowmemory")
        self._since = time.time_ns()
        self._sent: dict[int, tuple[float, tuple[int, ...]]] = {}  # what deltas have covered, by the run's number

    def _point(self, run: Snapshot, now: int) -> HistogramDataPoint:
        seconds, counts = self._sent.get(run.run_number, (0.0, (0,) * len(run.step_counts)))
        added = [count - earlier for count, earlier in zip(run.step_counts, counts, strict=True)]
        totals = sum(added), run.wall_seconds - seconds, added, STEP_BUCKETS_SECONDS
        return HistogramDataPoint(self._attributes(run), self._since, now, *totals, None, None)

    def added_to(self, data: MetricsData) -> MetricsData:
        runs, now = self._latest(), time.time_ns()
        points = [self._point(run, now) for run in runs]
        if self._is_delta:
            self._sent |= {run.run_number: (run.wall_seconds, run.step_counts) for run in runs}
            self._since = now
        temporality = AggregationTemporality.DELTA if self._is_delta else AggregationTemporality.CUMULATIVE
        metric = Metric(STEP_DURATION.otel_name, STEP_DURATION.help, STEP_DURATION.unit, Histogram(points, temporality))
        (resource,) = data.resource_metrics
        scopes = [
            replace(each, metrics=[*each.metrics, metric]) if each.scope.name == "mfu-exporter" else each
            for each in resource.scope_metrics
        ]
        return MetricsData([replace(resource, scope_metrics=scopes)])


def _exporter(errors: ErrorReporter) -> Any:
    """It reads the headers, the certificates and the preferences by itself."""
    timeout = variables.timeout_seconds(errors)
    if variables.protocol(errors) == "grpc":
        from grpc import Compression  # type: ignore[import-untyped]
        from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as over_grpc

        return over_grpc.OTLPMetricExporter(
            endpoint=variables.otlp_variable("ENDPOINT") or "http://localhost:4317",
            insecure=variables.is_insecure(),
            timeout=timeout,
            compression=Compression.Gzip if variables.is_compressed(errors) else Compression.NoCompression,
        )
    from opentelemetry.exporter.otlp.proto.http import metric_exporter as over_http

    return over_http.OTLPMetricExporter(timeout=timeout)


def _resource() -> Resource:
    own = {"service.name": "mfu-exporter", "service.instance.id": str(uuid.uuid4())}
    given = OTELResourceDetector().detect().attributes
    return Resource.create({name: value for name, value in own.items() if not given.get(name)})


def own_provider(histogram: StepHistogram | None, errors: ErrorReporter) -> MeterProvider:
    exporter = _exporter(errors)
    # With a finite interval the reader runs a thread of its own, which it starts again in every forked child.
    reader = PeriodicExportingMetricReader(exporter, export_interval_millis=math.inf, export_timeout_millis=math.inf)
    if histogram is not None:
        export = exporter.export
        exporter.export = lambda data, *args, **kwargs: export(histogram.added_to(data), *args, **kwargs)
    return MeterProvider([reader], _resource(), AlwaysOffExemplarFilter(), shutdown_on_exit=False)
