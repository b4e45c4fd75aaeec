"""The recorder that the installed wrappers report to.

They reach it through this module, so that a wrapper which outlives `stop()` does nothing and keeps nothing alive.
"""

from collections.abc import Callable
from typing import Any

# A Recorder, or None. It has no type here because the recorder's own parts import this module.
recorder: Any = None
# A weak reference to an optimizer that has updated inside a compiled graph, until the next hook sees it.
compiled_update: Callable[[], Any] | None = None
