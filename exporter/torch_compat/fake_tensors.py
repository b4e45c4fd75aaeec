"""Tensors that have shapes and no values, for the commands that size a model."""

import logging
from contextlib import AbstractContextManager

import torch

from . import capabilities


def fake_tensors() -> AbstractContextManager[object]:
    """It also stops torch from logging a traceback for each error of shapes, which is raised all the same."""
    if problem := capabilities.turned_off().get("sizing"):
        raise ValueError(f"torch {torch.__version__} cannot be used to size this model, since {problem}")
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
    mode: AbstractContextManager[object] = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    return mode
