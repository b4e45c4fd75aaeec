"""The same metrics through OpenTelemetry."""

from ...settings import otlp_requested
from ..interface import Sink, Source


def create(source: Source) -> Sink | None:
    asked = otlp_requested() if source.settings.otlp is None else source.settings.otlp
    if not asked and source.meter_provider is None:
        return None
    try:
        from .sink import OtlpSink

        return OtlpSink(source)
    except ImportError as error:
        source.errors.warn("otlp", f"OTLP is off ({error}). Install mfu-exporter with its `otlp` extra.")
        return None
