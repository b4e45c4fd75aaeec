"""Replacing attributes of classes and modules, and putting them back."""

import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Wrap = Callable[[Callable[..., Any]], Callable[..., Any]]

_INHERITED = object()
_REPLACED = "_mfu_exporter_replaced"


@dataclass(frozen=True)
class _Applied:
    """One replacement. What it replaced is kept on the replacement, since a method can refer to its class."""

    owner: weakref.ref[Any]
    name: str
    replacement: weakref.ref[Any]


class _NotForSubclasses:
    """A wrapper of a C++ method. In a Python subclass, C++ would take it for an override and call it without end."""

    def __init__(self, owner: type, original: Any, wrapper: Callable[..., Any]) -> None:
        self._owner = owner
        self._original = original
        self._wrapper = wrapper

    def __get__(self, instance: object, kind: type | None = None) -> Any:
        return (self._wrapper if type(instance) is self._owner else self._original).__get__(instance, kind)


def unpatched(value: Any) -> Any:
    """What a replacement stands in for, or else the value itself."""
    while (before := getattr(value, _REPLACED, _INHERITED)) is not _INHERITED:
        value = before
    return value


class Patcher:
    """A set of replacements that can be undone. It keeps no class alive."""

    def __init__(self) -> None:
        self._applied: list[_Applied] = []

    def replace(self, owner: Any, name: str, replacement: Any) -> None:
        setattr(replacement, _REPLACED, vars(owner).get(name, _INHERITED))
        self._applied = [applied for applied in self._applied if applied.replacement() is not None]
        self._applied.append(_Applied(weakref.ref(owner), name, weakref.ref(replacement)))
        setattr(owner, name, replacement)

    def wrap(self, owner: Any, name: str, wrap: Wrap) -> None:
        wrapper = wrap(getattr(owner, name))
        own = vars(owner).get(name)
        is_bound_cpp = type(own).__name__ == "instancemethod"
        self.replace(owner, name, _NotForSubclasses(owner, own, wrapper) if is_bound_cpp else wrapper)

    def wrap_if_present(self, owner: Any, dotted_name: str, wrap: Wrap) -> bool:
        """Returns whether it was. It looks only in `__dict__`, so a lazy module imports nothing."""
        *path, name = dotted_name.split(".")
        for step in path:
            owner = getattr(owner, "__dict__", {}).get(step)
        if is_present := name in getattr(owner, "__dict__", ()):
            self.wrap(owner, name, wrap)
        return is_present

    def undo(self) -> None:
        """A wrapper that someone else has wrapped since stays in place, so each must be harmless when idle."""
        while self._applied:
            applied = self._applied[-1]
            owner = applied.owner()
            replacement = applied.replacement()
            if owner is not None and replacement is not None and vars(owner).get(applied.name) is replacement:
                if (before := getattr(replacement, _REPLACED)) is _INHERITED:
                    delattr(owner, applied.name)
                else:
                    setattr(owner, applied.name, before)
            self._applied.pop()
