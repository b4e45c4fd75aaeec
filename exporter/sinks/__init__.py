"""Where the numbers go. Every file or folder here but `interface` is found by name, and has a function
`create(source) -> Sink | None`, which gives None where the sink is not wanted.
"""

import pkgutil
from collections.abc import Iterator
from importlib import import_module

from .interface import Sink, Source


def wanted_sinks(source: Source) -> Iterator[Sink]:
    for found in pkgutil.iter_modules(__path__):
        with source.errors.guard(found.name):
            if found.name != "interface" and (sink := import_module(f"{__name__}.{found.name}").create(source)):
                yield sink
