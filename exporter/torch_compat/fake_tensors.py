"""Tensors that have shapes and no values, for the commands that size a model and replay its step."""

import logging
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from . import capabilities


def fake_tensors() -> AbstractContextManager[object]:
    """It also stops torch from logging a traceback for each error of shapes, which is raised all the same."""
    if problem := capabilities.turned_off().get("sizing"):
        raise ValueError(f"torch {torch.__version__} cannot be used to size this model, since {problem}")
    logging.getLogger("torch._subclasses.fake_tensor").setLevel(logging.CRITICAL)
    mode: AbstractContextManager[object] = torch._subclasses.FakeTensorMode(allow_non_fake_inputs=True)
    return mode


def is_fake(tensor: torch.Tensor) -> bool:
    return isinstance(tensor, torch._subclasses.FakeTensor)


class AroundOperators(TorchDispatchMode):
    """Has `around(name, operator, args, kwargs)` run each operator, in backward too. A name reads `aten::mm`."""

    def __init__(self, around: Callable[[str, Any, tuple[Any, ...], dict[str, Any]], Any]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._around = around

    def __torch_dispatch__(self, operator: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        return self._around(operator._schema.name, operator, args, kwargs or {})


def writes_in_place(operator: Any) -> bool:
    return bool(operator._schema.is_mutable)
