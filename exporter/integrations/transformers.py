"""MFU in the logs of a Hugging Face `Trainer`, and so of TRL's trainers."""

import sys
from typing import Any

from transformers.trainer_callback import CallbackHandler, TrainerCallback

from .. import api
from ..core.logged import logged_values
from .options import check_options

__all__ = ["MFUCallback"]


class MFUCallback(TrainerCallback):
    """Starts the agent, with the options of `exporter.start()`, and adds MFU and its kin to the trainer's logs."""

    def __init__(self, **options: Any) -> None:
        check_options(options)
        self._options = options

    def on_train_begin(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        api.start(kwargs.get("model"), **self._options)
        # Reporting integrations come before users' callbacks, and would get each log before it is added to.
        # A callback is not given the list that it is in, but its caller holds it.
        handler = sys._getframe(1).f_locals.get("self")
        if isinstance(handler, CallbackHandler):
            handler.callbacks = [self, *(callback for callback in handler.callbacks if callback is not self)]

    def on_log(self, args: Any, state: Any, control: Any, **kwargs: Any) -> None:
        logs, agent = kwargs.get("logs"), api.running()
        if agent is not None and logs and ("loss" in logs or "train_loss" in logs):
            values = logged_values(agent.snapshot())
            logs.update(values)
            if state.log_history:
                state.log_history[-1].update(values)
