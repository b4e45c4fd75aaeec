"""MFU in the loggers of a Lightning `Trainer`."""

import sys
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from .. import api
from ..core.logged import logged_values
from .options import check_options

# Lightning is published under two names, and a Trainer accepts only the callbacks of its own.
if (
    TYPE_CHECKING
    or "lightning.pytorch" in sys.modules
    or ("pytorch_lightning" not in sys.modules and find_spec("lightning"))
):
    from lightning.pytorch import Callback
else:
    from pytorch_lightning import Callback

__all__ = ["MFUCallback"]


class MFUCallback(Callback):
    """Starts the agent, with the options of `exporter.start()`, and logs MFU and its kin.

    It logs as often as the trainer does, and once more when training ends.
    """

    def __init__(self, **options: Any) -> None:
        check_options(options)
        self._options = options
        self._logged_step = 0
        self._history: list[tuple[int, float, float]] = []  # (steps, model FLOPs, seconds), ever more sparsely

    def on_train_start(self, trainer: Any, pl_module: Any) -> None:
        api.start(pl_module, **self._options)
        self._history = []

    def on_train_batch_end(self, trainer: Any, pl_module: Any, outputs: Any, batch: Any, batch_idx: int) -> None:
        step, agent = trainer.global_step, api.running()
        if agent is None or step == self._logged_step:
            return
        self._logged_step = step
        logs = trainer.log_every_n_steps and step % trainer.log_every_n_steps == 0
        # A point for every 2% more steps is enough to find the run's middle, however long it turns out.
        if logs or not self._history or step >= 1.02 * self._history[-1][0]:
            snapshot = agent.snapshot()
            if not self._history or step >= 1.02 * self._history[-1][0]:
                self._history.append((step, snapshot.model_flops or 0, snapshot.wall_seconds))
            if logs:
                _log(trainer, logged_values(snapshot))

    def on_train_end(self, trainer: Any, pl_module: Any) -> None:
        """Logs MFU and TFLOP/s as averages over the second half of the steps, as `mfu-exporter report` does."""
        agent = api.running()
        if agent is None or not self._history or (last := agent.snapshot()).model_flops is None:
            return
        middle = (self._history[0][0] - 1 + trainer.global_step) // 2
        _, flops, seconds = min(self._history, key=lambda point: abs(point[0] - middle))
        if last.wall_seconds > seconds:
            rate = (last.model_flops - flops) / (last.wall_seconds - seconds)
            values = logged_values(last) | {"tflops_per_sec_per_gpu": rate / (last.devices or 1) / 1e12}
            _log(trainer, values | ({"mfu": rate / last.peak_flops_per_second} if last.peak_flops_per_second else {}))


def _log(trainer: Any, values: dict[str, float]) -> None:
    for logger in trainer.loggers if values else ():
        logger.log_metrics(values, step=trainer.global_step)
