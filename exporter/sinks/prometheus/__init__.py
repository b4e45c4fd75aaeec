"""The /metrics page, on one port for all the ranks of a host."""

from ..interface import Sink, Source
from .server import NodeMetricsServer


def create(source: Source) -> Sink:
    return NodeMetricsServer(source)
