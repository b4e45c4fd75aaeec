"""An update that ran inside a compiled graph. Dynamo can replay an assignment there, where a call would break it."""

import weakref
from typing import Any

optimizer: weakref.ref[Any] | None = None  # that made it, until the next hook sees it
