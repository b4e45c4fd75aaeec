"""Weights & Biases."""

import sys
from typing import Any

from ..core.snapshot import Snapshot
from .interface import Sink, Source
from .logger import PREFIX, LoggerSink

STEP = f"{PREFIX}step"


class WandbSink(LoggerSink):
    component, clients = "wandb", ("wandb",)
    watches = (
        ("wandb.sdk.wandb_run", "Run._finish", "on_finish"),
        ("wandb.sdk.lib.service.service_connection", "ServiceConnection.teardown", "on_exit"),
    )

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._defined: tuple[object, set[str]] = None, set()  # a run, and the names that it has been told of
        self._finished: object = None

    def on_finish(self, run: Any, /, *_: Any, **__: Any) -> None:
        if run is not None and run is _open_run():
            self.before_closing()
            self._finished = run

    def on_exit(self, *_: Any, **__: Any) -> None:
        self.on_finish(_open_run())

    def write(self, values: dict[str, float], snapshot: Snapshot) -> bool:
        if (run := _open_run()) is None or run is self._finished:
            return False
        defined = self._defined[1] if self._defined[0] is run else set()
        for name in values.keys() - defined:
            run.define_metric(name, step_metric=STEP)
        self._defined = run, defined | values.keys()
        # Uncommitted, it joins the job's next row, and moves no step counter.
        run.log(values | {STEP: snapshot.step_number}, commit=False)
        return True


def _open_run() -> Any:
    return getattr(sys.modules.get("wandb"), "run", None)


def create(source: Source) -> Sink | None:
    return WandbSink.if_wanted(source)
