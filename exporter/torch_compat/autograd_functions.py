"""Telling whether the running code is inside a custom autograd function or a checkpoint."""

import inspect
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from types import CodeType, FrameType
from typing import Any

import torch

_C: Any = torch._C


@dataclass(frozen=True)
class RunningFunction:
    """The forward of a `torch.autograd.Function` that has not returned."""

    frame: FrameType

    @property
    def is_checkpoint(self) -> bool:
        code = self.frame.f_code
        return "checkpoint" in (getattr(code, "co_qualname", "") + code.co_filename.rpartition("/")[2]).lower()

    def arguments(self) -> tuple[Any, ...]:
        names, rest, _, values = inspect.getargvalues(self.frame)
        return (*map(values.get, names), *values.get(rest or "", ()))


def _forwards_of(kind: type[Any]) -> Iterator[CodeType]:
    for subclass in kind.__subclasses__():
        code = getattr(inspect.unwrap(subclass.forward), "__code__", None)  # a decorator's is shared with other code
        if isinstance(code, CodeType):
            yield code
        yield from _forwards_of(subclass)


class FunctionFinder:
    """Knows a function's forward by its code. `Function.apply` will not do: from torch 2.14.1 it has no frame."""

    def __init__(self) -> None:
        self._forwards: set[CodeType] = set()

    def enclosing(self) -> RunningFunction | None:
        """The innermost."""
        # A function's forward turns off both kinds of gradient, where no_grad() turns off one.
        if torch.is_grad_enabled() or _C._is_fwd_grad_enabled() or torch.is_inference_mode_enabled():
            return None
        if (found := self._on_stack()) is not None:
            return found
        self._forwards = set(_forwards_of(torch.autograd.Function))  # it may have been defined since
        return self._on_stack()

    def _on_stack(self) -> RunningFunction | None:
        frame = sys._getframe().f_back
        while frame is not None and frame.f_code not in self._forwards:
            frame = frame.f_back
        return None if frame is None else RunningFunction(frame)


def packing_hook() -> object:
    """The function that is given each tensor which is saved for backward now, if there is one."""
    hooks = _C._autograd._top_saved_tensors_default_hooks(False)
    return None if hooks is None else hooks[0]


def in_plain_checkpoint() -> bool:
    """Whether a non-re-entrant checkpoint is dropping the activations made now."""
    return "_checkpoint_hook" in getattr(packing_hook(), "__qualname__", "")
