"""Replacing attributes of classes and modules, and putting them back."""

import sys
from collections.abc import Callable
from typing import Any

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_INHERITED = object()


class Patcher:
    def __init__(self) -> None:
        self._applied: dict[tuple[Any, str], tuple[object, object]] = {}

    def apply(self, owner: Any, name: str, wrap: Wrap) -> None:
        if (owner, name) not in self._applied:
            before, wrapper = vars(owner).get(name, _INHERITED), wrap(getattr(owner, name))
            setattr(owner, name, wrapper)
            self._applied[owner, name] = before, wrapper

    def apply_if_imported(self, place: tuple[str, str], wrap: Wrap) -> None:
        """`place` is a module's name and a dotted path in it. Nothing is imported on the user's behalf."""
        owner: Any = sys.modules.get(place[0])
        *path, name = place[1].split(".")
        for step in path:
            owner = getattr(owner, "__dict__", {}).get(step)
        if name in getattr(owner, "__dict__", ()):
            self.apply(owner, name, wrap)

    def undo(self) -> None:
        """A wrapper that someone else has wrapped since stays in place, so each must be harmless when idle."""
        while self._applied:
            (owner, name), (before, wrapper) = self._applied.popitem()
            if vars(owner).get(name) is not wrapper:
                continue
            if before is _INHERITED:
                delattr(owner, name)
            else:
                setattr(owner, name, before)
