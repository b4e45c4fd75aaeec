"""The run's history, kept in a folder."""

from ..interface import Sink, Source


def create(source: Source) -> Sink | None:
    if source.settings.record is None:
        return None
    from .sink import RecordSink

    return RecordSink(source, source.settings.record)
