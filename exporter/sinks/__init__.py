"""Where the numbers go. A sink is a file or folder here with a function `create(source) -> Sink | None`, which gives
None where it is not wanted.
"""

import pkgutil
from collections.abc import Iterator
from importlib import import_module

from .interface import Sink, Source


def wanted_sinks(source: Source) -> Iterator[Sink]:
    for found in pkgutil.iter_modules(__path__):
        with source.errors.guard(found.name):
            create = getattr(import_module(f"{__name__}.{found.name}"), "create", None)
            if create is not None and (sink := create(source)):
                yield sink
