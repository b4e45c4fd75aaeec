"""Answering each question about a module once while a model is examined, which matters with 50,000 of them."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, TypeVar

from torch import nn

from ..runtime.collector import collector_paused
from ..torch_compat import private_api

T = TypeVar("T")

_answers: ContextVar[defaultdict[object, dict[int, Any]] | None] = ContextVar("mfu-exporter memo", default=None)


@contextmanager
def cached_inspection() -> Iterator[None]:
    """A stretch in which no module is changed or freed. Nothing is remembered after it."""
    token = _answers.set(defaultdict(dict) if (outer := _answers.get()) is None else outer)
    try:
        with collector_paused():  # a look makes an object or two for each module, and no cycle
            yield
    finally:
        _answers.reset(token)


def remembered(question: Callable[[nn.Module], T]) -> Callable[[nn.Module], T]:
    @functools.wraps(question)
    def ask(module: nn.Module) -> T:
        if (answers := _answers.get()) is None:
            return question(module)
        own: dict[int, T] = answers[question]
        if id(module) not in own:
            own[id(module)] = question(module)
        return own[id(module)]

    return ask


@remembered
def named_modules_of(root: nn.Module) -> list[tuple[str, nn.Module]]:
    return list(root.named_modules())


@remembered
def modules_of(root: nn.Module) -> list[nn.Module]:
    return [module for _, module in named_modules_of(root)]


@remembered
def one_of_each_class(root: nn.Module) -> list[nn.Module]:
    """For questions whose answer depends only on a module's class."""
    return list({type(module): module for module in modules_of(root)}.values())


@remembered
def parameters_of(root: nn.Module) -> list[nn.Parameter]:
    tables = map(private_api.parameter_table, modules_of(root))
    return list({id(each): each for table in tables for each in table.values() if each is not None}.values())
