"""Noticing what changes a model's cost mid-run: weights that are frozen or thawed, and checkpointing."""

import math
import weakref
from time import perf_counter

from torch import nn

from ..introspection.memo import modules_of
from ..torch_compat import private_api

ALWAYS_CHECKED_PARAMETERS = 64
CHECK_SECONDS = 0.02  # between looks, in a larger model


class TrainableState:
    """Which of a model's weights are trained, and whether it checkpoints. It keeps no part of the model alive."""

    def __init__(self, root: nn.Module) -> None:
        self._slots = [
            (weakref.ref(module), name)
            for module in modules_of(root)
            for name, value in private_api.parameter_table(module).items()
            if value is not None
        ]
        switchable = [
            module
            for module in modules_of(root)
            if hasattr(type(module), "gradient_checkpointing") or "gradient_checkpointing" in vars(module)
        ]
        self._checkpointing = weakref.ref(switchable[-1]) if switchable else None
        self._checked_at = -math.inf
        self._check_seconds = 0.0 if len(self._slots) <= ALWAYS_CHECKED_PARAMETERS else CHECK_SECONDS
        self.state: list[bool] = []  # whether each weight is trained, and then whether layers are checkpointed

    @property
    def trains(self) -> bool:
        return any(self.state[:-1]) or not self._slots

    def changed(self) -> bool:
        """True at the first look, too."""
        if self._check_seconds:
            if (now := perf_counter()) - self._checked_at < self._check_seconds:
                return False
            self._checked_at = now
        state = private_api.needs_gradients(self._slots)
        layer = self._checkpointing() if self._checkpointing else None
        state.append(layer is not None and layer.training and vars(layer).get("gradient_checkpointing") is True)
        if state == self.state:
            return False
        if self.state:
            self._check_seconds = 0.0  # a GAN does this within each step
        self.state = state
        return True
