"""MLflow. Its active run belongs to one thread, and Lightning has none, so the run is learnt from the job's calls."""

import sys
import time
from typing import Any

from .interface import Sink, Source
from .logger import LoggerSink

_CLIENT = "mlflow.tracking.client"


class MlflowSink(LoggerSink):
    component, clients = "mlflow", ("mlflow",)
    watches = (
        *((_CLIENT, f"MlflowClient.{method}", "on_used") for method in ("log_batch", "log_metric", "log_param")),
        (_CLIENT, "MlflowClient.set_terminated", "on_end"),
        ("mlflow.tracking.fluent", "ActiveRun.__init__", "on_started"),
    )

    def __init__(self, source: Source) -> None:
        super().__init__(source)
        self._open: tuple[str, str] | None = None  # its tracking address and its id
        self._ended: str | None = None

    def start(self) -> None:
        super().start()
        if (mlflow := sys.modules.get("mlflow")) is not None and (run := mlflow.active_run()) is not None:
            self.on_started(None, run)

    def on_started(self, active: Any, run: Any) -> None:
        self._open, self._ended = (sys.modules["mlflow"].get_tracking_uri(), run.info.run_id), None

    def on_used(self, client: Any, run_id: str, *_: Any, **__: Any) -> None:
        if run_id != self._ended:
            self._open = client.tracking_uri, run_id

    def on_end(self, client: Any, run_id: str, *_: Any, **__: Any) -> None:
        if self._open is None:
            self.on_used(client, run_id)
        if self._open is not None and self._open[1] == run_id:
            self.before_closing()
            self._open, self._ended = None, run_id

    def write(self, values: dict[str, float], step: int) -> bool:
        if (run := self._open) is None:
            return False
        mlflow, now = sys.modules["mlflow"], int(1000 * time.time())
        metrics = [mlflow.entities.Metric(name, value, now, step) for name, value in values.items()]
        mlflow.MlflowClient(run[0]).log_batch(run[1], metrics, synchronous=True)
        return True


def create(source: Source) -> Sink | None:
    return MlflowSink.if_wanted(source)
