"""MLflow. Its active run belongs to one thread, and Lightning has none, so the run is learnt from the job's calls."""

import sys
import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from ..core.snapshot import Snapshot
from .interface import Sink, Source
from .logger import LoggerSink

MAX_RUNS = 64
CURVE_STEPS = 2  # with metrics, that make a curve
_CLIENT = "mlflow.tracking.client"


@dataclass
class _Run:
    """One that the job has opened, or has only logged metrics to."""

    uri: str
    id: str
    opened_at: float | None = None  # by this job
    is_active: bool = False  # by MLflow's own account, or it is a child of another
    thread: int = field(default_factory=threading.get_ident)
    steps: int = 0  # with metrics. It is cut back as another run opens, whose curve can then overtake it
    last_step: object = None
    is_running: bool | None = None  # as the server has said


class MlflowSink(LoggerSink):
    component, clients = "mlflow", ("mlflow",)
    watches = (
        (_CLIENT, "MlflowClient.create_run", "on_creating"),
        (_CLIENT, "MlflowClient.log_batch", "on_batch"),
        (_CLIENT, "MlflowClient.log_metric", "on_metric"),
        (_CLIENT, "MlflowClient.set_terminated", "on_end"),
        ("mlflow.tracking.fluent", "ActiveRun.__init__", "on_started"),
    )

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._runs: dict[str, _Run] = {}  # in the order in which they came

    def start(self) -> None:
        super().start()
        if (mlflow := sys.modules.get("mlflow")) is not None and (run := mlflow.active_run()) is not None:
            self.on_started(None, run)

    def _add(self, run: _Run) -> _Run:
        self._runs.pop(run.id, None)
        if len(self._runs) >= MAX_RUNS:
            oldest = min(self._runs.copy().values(), key=lambda each: each.opened_at is not None)
            self._runs.pop(oldest.id, None)
        self._runs[run.id] = run
        return run

    def _open(self, uri: str, run: Any, is_active: bool) -> None:
        for each in self._runs.copy().values():
            each.steps = min(each.steps, CURVE_STEPS)
        self._add(_Run(uri, run.info.run_id, time.time(), is_active))

    def on_started(self, active: Any, run: Any) -> None:
        self._open(sys.modules["mlflow"].get_tracking_uri(), run, is_active=True)

    def on_creating(self, client: Any, *_: Any, **__: Any) -> Callable[[Any], None]:
        return lambda run: self._open(client.tracking_uri, run, is_active="mlflow.parentRunId" in run.data.tags)

    def on_batch(self, client: Any, run_id: str, metrics: Sequence[Any] = (), *_: Any, **__: Any) -> None:
        if isinstance(metrics, Sequence) and metrics:
            self.on_metric(client, run_id, step=metrics[-1].step)

    def on_metric(self, client: Any, run_id: str, *given: Any, step: object = None, **_: Any) -> None:
        run = self._runs.get(run_id) or self._add(_Run(client.tracking_uri, run_id))
        step = given[3] if len(given) > 3 else step
        step = step if isinstance(step, int) else 0
        if not run.steps or step != run.last_step:
            run.steps, run.last_step = run.steps + 1, step

    def on_end(self, client: Any, run_id: str, *_: Any, **__: Any) -> None:
        """A short run of Lightning's that is older than the agent shows itself only now."""
        run = self._runs.get(run_id) or self._add(_Run(client.tracking_uri, run_id))
        if run.thread in self._threads():
            self.before_closing()
        self._runs.pop(run_id, None)

    def _threads(self) -> tuple[int | None, ...]:
        """Whose runs can be the job's. The main thread may have opened one for the thread that trains."""
        return self.source.training_thread(), threading.main_thread().ident

    def _own_run(self, last_step_at: float) -> _Run | None:
        """The one in which the latest step was made. So not one that is opened between steps, as for an evaluation."""
        known = self._runs.copy().values()
        by_thread = [[run for run in known if run.thread == thread] for thread in self._threads()]
        for runs in by_thread:
            if opened := [run for run in runs if run.opened_at is not None and run.opened_at < last_step_at]:
                return _foremost(opened, runs[: runs.index(opened[0])])
        runs = [run for runs in by_thread for run in runs]
        older = [run for run in reversed(runs) if run.opened_at is None]
        older.sort(key=lambda run: run.steps < CURVE_STEPS)
        # A run that Lightning resumes still reads as ended. A curve tells it from one that is only annotated.
        resumed = [run for run in older if run.steps >= CURVE_STEPS]
        later = [run for run in runs if run.opened_at is not None]
        return next(filter(_is_running, older), None) or next(iter(resumed + later), None)

    def write(self, values: dict[str, float], snapshot: Snapshot) -> bool:
        if (run := self._own_run(snapshot.last_step_timestamp or 0.0)) is None:
            return False
        mlflow, now = sys.modules["mlflow"], int(1000 * time.time())
        metrics = [mlflow.entities.Metric(name, value, now, snapshot.step_number) for name, value in values.items()]
        mlflow.MlflowClient(run.uri).log_batch(run.id, metrics, synchronous=True)
        return True


def _foremost(opened: list[_Run], earlier: list[_Run]) -> _Run:
    """The innermost active run, or else one with a curve from before. A later one must have a longer curve."""
    first = [run for run in opened if run.is_active][-1:]
    later = opened[opened.index(first[0]) + 1 :] if first else opened
    first = first or [run for run in earlier if run.steps >= CURVE_STEPS and _is_running(run)]
    return max(first + later[::-1], key=lambda run: run.steps if run.steps >= CURVE_STEPS else 0)


def _is_running(run: _Run) -> bool:
    if run.is_running is None:
        run.is_running = False  # if the server does not know it
        run.is_running = sys.modules["mlflow"].MlflowClient(run.uri).get_run(run.id).info.status == "RUNNING"
    return bool(run.is_running)


def create(source: Source) -> Sink | None:
    return MlflowSink.if_wanted(source)
