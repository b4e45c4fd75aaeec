"""The agent's own MeterProvider, set up from the standard OTEL_* variables."""

import math
import os
import time
import uuid
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import (
    AggregationTemporality,
    Histogram,
    HistogramDataPoint,
    Metric,
    MetricsData,
    PeriodicExportingMetricReader,
)
from opentelemetry.sdk.resources import Resource

from ...core.metrics import STEP_DURATION
from ...core.snapshot import STEP_BUCKETS_SECONDS, Snapshot

Latest = Callable[[], Snapshot | None]  # gives the snapshot that the collection in progress is made from
Attributes = Callable[[Snapshot], dict[str, str]]


def _with_histogram(export: Callable[..., Any], latest: Latest, attributes: Attributes) -> Callable[..., Any]:
    """The SDK has no observable histogram, and recording each step in one costs more than all else the agent does."""
    began = time.time_ns()

    def export_with_histogram(data: MetricsData, *args: Any, **kwargs: Any) -> Any:
        if (snapshot := latest()) is not None:
            totals = snapshot.steps, snapshot.wall_seconds, snapshot.step_counts, STEP_BUCKETS_SECONDS
            point = HistogramDataPoint(attributes(snapshot), began, time.time_ns(), *totals, None, None)
            histogram = Histogram([point], AggregationTemporality.CUMULATIVE)
            metric = Metric(STEP_DURATION.otel_name, STEP_DURATION.help, STEP_DURATION.unit, histogram)
            (resource,) = data.resource_metrics
            scopes = [
                replace(each, metrics=[*each.metrics, metric]) if each.scope.name == "mfu-exporter" else each
                for each in resource.scope_metrics
            ]
            data = MetricsData([replace(resource, scope_metrics=scopes)])
        return export(data, *args, **kwargs)

    return export_with_histogram


def otlp_variable(name: str) -> str:
    general = os.environ.get(f"OTEL_EXPORTER_OTLP_{name}", "")
    return (os.environ.get(f"OTEL_EXPORTER_OTLP_METRICS_{name}") or general).strip()


def otlp_protocol() -> str:
    on_grpc_port = otlp_variable("ENDPOINT").rstrip("/").endswith(":4317")
    protocol = otlp_variable("PROTOCOL") or ("grpc" if on_grpc_port else "http/protobuf")
    if protocol not in ("grpc", "http/protobuf"):
        raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be grpc or http/protobuf, not {protocol!r}")
    return protocol


def own_provider(latest: Latest, attributes: Attributes) -> MeterProvider:
    exporter: Any
    if otlp_protocol() == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import metric_exporter as over_grpc

        exporter = over_grpc.OTLPMetricExporter()
    else:
        from opentelemetry.exporter.otlp.proto.http import metric_exporter as over_http

        exporter = over_http.OTLPMetricExporter()
    resource = Resource.create({"service.instance.id": str(uuid.uuid4())})
    if str(resource.attributes.get("service.name")).startswith("unknown_service"):
        resource = resource.merge(Resource({"service.name": "mfu-exporter"}))
    # With a finite interval the reader runs a thread of its own, which it starts again in every forked child.
    reader = PeriodicExportingMetricReader(exporter, export_interval_millis=math.inf)
    exporter.export = _with_histogram(exporter.export, latest, attributes)
    return MeterProvider([reader], resource, shutdown_on_exit=False)
