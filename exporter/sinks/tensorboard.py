"""TensorBoard, through the job's own `SummaryWriter`. A second file in its folder would hide the first from readers."""

import weakref
from collections.abc import Callable
from typing import Any

from ..core.records import IntervalRecord
from ..core.snapshot import Snapshot
from .interface import Sink, Source
from .logger import LoggerSink

_LISTENERS = {"__init__": "on_made", "close": "on_close"}
_LISTENERS |= dict.fromkeys(("add_scalar", "add_scalars", "add_hparams"), "on_used")


def _none() -> None:
    return None


class TensorBoardSink(LoggerSink):
    """Of several writers it keeps to the first that gets a scalar, until another training comes with a new one."""

    component, clients = "tensorboard", ("tensorboard", "tensorboardX")
    watches = tuple(
        (module, f"SummaryWriter.{method}", listener)
        for module in ("torch.utils.tensorboard.writer", "tensorboardX.writer")
        for method, listener in _LISTENERS.items()
    )

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._chosen: Callable[[], Any] = _none
        self._is_settled = False  # or else it has only been made
        self._next: Callable[[], Any] = _none  # the first that was made after that
        self._trainings = 0

    def _writer(self) -> Any:
        return next(filter(_is_open, (self._chosen(), self._next())), None)

    def on_made(self, writer: Any, /, *_: Any, **__: Any) -> None:
        if not _is_open(self._chosen()):
            self._chosen, self._is_settled = weakref.ref(writer), False
        elif self._is_settled and not _is_open(self._next()):
            self._next = weakref.ref(writer)

    def on_used(self, writer: Any, /, *_: Any, **__: Any) -> None:
        if not (self._is_settled and _is_open(self._chosen())):
            self._chosen, self._is_settled = weakref.ref(writer), True

    def on_close(self, writer: Any) -> None:
        if self._writer() is None:
            self.on_used(writer)
        if _is_open(writer) and writer in (self._chosen(), self._next()):
            self.before_closing()

    def push(self, snapshot: Snapshot, intervals: list[IntervalRecord], is_last: bool) -> None:
        self._trainings += (begun := sum(interval.begins_window for interval in intervals))
        if begun and self._trainings > 1 and _is_open(self._next()):
            self._chosen, self._next = self._next, _none
        super().push(snapshot, intervals, is_last)

    def write(self, values: dict[str, float], snapshot: Snapshot) -> bool:
        if (writer := self._writer()) is None:
            return False
        self._is_settled = True
        for name, value in values.items():
            writer.add_scalar(name, value, snapshot.step_number)
        writer.flush()
        return True


def _is_open(writer: Any) -> bool:
    """Writing to one that is closed would open it again."""
    return bool(getattr(writer, "all_writers", None))


def create(source: Source) -> Sink | None:
    return TensorBoardSink.if_wanted(source)
