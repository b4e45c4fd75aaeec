"""What the agent knows of each library. Each file here but `interface` declares one `ADAPTER`."""

import pkgutil
from importlib import import_module

from .interface import Adapter

ADAPTERS: tuple[Adapter, ...] = tuple(
    import_module(f"{__name__}.{found.name}").ADAPTER
    for found in pkgutil.iter_modules(__path__)
    if found.name != "interface"
)
