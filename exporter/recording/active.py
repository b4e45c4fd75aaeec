"""The recorder that the installed wrappers report to.

They reach it through this module, so that a wrapper which outlives `stop()` does nothing and keeps nothing alive.
"""

from .recorder import Recorder

recorder: Recorder | None = None
