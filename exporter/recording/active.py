"""The recorder that the installed wrappers report to.

They reach it through this module, so that one which outlives `stop()` does nothing, and so that a class which is
pickled by value, as cloudpickle does, does not take the agent along.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from exporter.recording.forward import ForwardRecorder
    from exporter.recording.recorder import Recorder

recorder: "Recorder | None" = None
calls: "ForwardRecorder | None" = None
compiled_update: Any = None  # an optimizer that has updated inside a graph, until the next hook sees it
