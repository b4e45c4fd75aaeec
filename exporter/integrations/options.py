"""What both callbacks take."""

from typing import Any

from ..runtime.errors import ErrorReporter
from ..settings import OPTIONS, read_settings


def check_options(options: dict[str, Any]) -> None:
    """Raises now, where the callback is made, rather than when training begins."""
    if unknown := options.keys() - OPTIONS.keys() - {"meter_provider"}:
        raise TypeError(f"{min(unknown)} is not an option of exporter.start()")
    read_settings(options, ErrorReporter())
