"""The /metrics page, on one port for all the ranks of a host."""

from exporter.sinks.interface import Sink, Source
from exporter.sinks.prometheus.server import NodeMetricsServer


def create(source: Source) -> Sink:
    return NodeMetricsServer(source)
