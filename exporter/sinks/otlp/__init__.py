"""The same metrics through OpenTelemetry."""

from ..interface import Sink, Source
from . import variables


def create(source: Source) -> Sink | None:
    if not variables.is_wanted(source.settings.otlp) and source.meter_provider is None:
        return None
    try:
        from .sink import OtlpSink

        return OtlpSink(source)
    except ImportError as error:
        source.errors.warn("otlp", f"OTLP is off ({error}). Install mfu-exporter with its `otlp` extra.")
        return None
