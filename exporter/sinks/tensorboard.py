"""TensorBoard, through the job's own `SummaryWriter`. A second file in its folder would hide the first from readers."""

import weakref
from collections.abc import Callable
from typing import Any

from ..core.records import IntervalRecord
from ..core.snapshot import Snapshot
from .interface import Sink, Source
from .logger import LoggerSink


def _none() -> None:
    return None


class TensorBoardSink(LoggerSink):
    """Of several writers it takes the first that gets a scalar in each training, and until then the latest made."""

    component, clients = "tensorboard", ("tensorboard", "tensorboardX")
    watches = tuple(
        (module, f"SummaryWriter.{method}", listener)
        for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer")
        for method, listener in (("__init__", "on_made"), ("add_scalar", "on_used"), ("close", "on_close"))
    )

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._latest: Callable[[], Any] = _none
        self._used: Callable[[], Any] = _none
        self._trainings = 0

    def on_made(self, writer: Any, /, *_: Any, **__: Any) -> None:
        self._latest = weakref.ref(writer)

    def on_used(self, writer: Any, /, *_: Any, **__: Any) -> None:
        if not _is_open(self._used()):
            self._used = weakref.ref(writer)

    def on_close(self, writer: Any) -> None:
        if self._writer() is None:
            self.on_used(writer)
        if writer is self._writer():
            self.before_closing()

    def _writer(self) -> Any:
        return next(filter(_is_open, (self._used(), self._latest())), None)

    def push(self, snapshot: Snapshot, intervals: list[IntervalRecord], is_last: bool) -> None:
        self._trainings += (begun := sum(interval.begins_window for interval in intervals))
        if begun and self._trainings > 1 and _is_open(self._latest()):
            self._used = _none
        super().push(snapshot, intervals, is_last)

    def write(self, values: dict[str, float], step: int) -> bool:
        if (writer := self._writer()) is None:
            return False
        for name, value in values.items():
            writer.add_scalar(name, value, step)
        writer.flush()
        return True


def _is_open(writer: Any) -> bool:
    """Writing to one that is closed would open it again."""
    return bool(getattr(writer, "all_writers", None))


def create(source: Source) -> Sink | None:
    return TensorBoardSink.if_wanted(source)
