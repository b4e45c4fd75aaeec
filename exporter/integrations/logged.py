"""What both callbacks take and log."""

from typing import Any

from ..core.snapshot import Snapshot
from ..runtime.errors import ErrorReporter
from ..settings import OPTIONS, read_settings


def check_options(options: dict[str, Any]) -> None:
    """Raises now, where the callback is made, rather than when training begins."""
    if unknown := options.keys() - OPTIONS.keys() - {"meter_provider"}:
        raise TypeError(f"{min(unknown)} is not an option of exporter.start()")
    read_settings(options, ErrorReporter())


def logged_values(snapshot: Snapshot) -> dict[str, float]:
    """Only those that are known."""
    achieved = snapshot.achieved_flops_per_second
    per_gpu = None if achieved is None else achieved / (snapshot.devices or 1) / 1e12
    return {
        name: value for name, value in (("mfu", snapshot.mfu), ("tflops_per_sec_per_gpu", per_gpu)) if value is not None
    }
