"""Live Model FLOPs Utilization of PyTorch training: `import exporter; exporter.start()`.

The names in `__all__` are public, as are the callbacks and the hook in `exporter.integrations`. All else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING

from .agent.handle import Agent
from .api import phase, profile, run, start, step, stop
from .core.snapshot import Snapshot
from .version import __version__

# Loaded on first use, to keep the import quick.
_LAZY = {
    "peak_flops": "devices.peaks",
    "count_flops": "flops.formula",
    "register_formula": "flops.registry",
    "FlopsCounter": "verl",
    "get_device_flops": "verl",
}

if TYPE_CHECKING:
    from .devices.peaks import peak_flops
    from .flops.formula import count_flops
    from .flops.registry import register_formula
    from .verl import FlopsCounter, get_device_flops
else:

    def __getattr__(name: str) -> object:
        if name not in _LAZY:
            raise AttributeError(f"module 'exporter' has no attribute {name!r}")
        return getattr(import_module(f"{__name__}.{_LAZY[name]}"), name)


__all__ = [
    "Agent",
    "FlopsCounter",
    "Snapshot",
    "__version__",
    "count_flops",
    "get_device_flops",
    "peak_flops",
    "phase",
    "profile",
    "register_formula",
    "run",
    "start",
    "step",
    "stop",
]
