"""Only the thread that started torch's profiler can stop it, and the process crashes at its exit if it never does."""

import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch

from ...torch_compat import private_api
from ...torch_compat.patcher import Patcher
from ...torch_compat.private_api import dynamo_skip_frame


class _Life:
    """Held by one thread's own storage, so it is freed on that thread as it ends."""


class ProfilerThread:
    """The thread that makes it. That thread calls `stop` before it ends, unless this has been released."""

    def __init__(self, stop: Callable[[], None]) -> None:
        self._ident, self._stop = threading.get_ident(), stop
        self._patches, self._storage = Patcher(), threading.local()
        self._storage.life = _Life()
        self._at_end = weakref.finalize(self._storage.life, stop)  # which also runs at the process's exit

    @property
    def is_current(self) -> bool:
        """Backward runs on a copy of the thread's profiler state."""
        return threading.get_ident() == self._ident and private_api.graph_task_id() == -1

    def summon(self) -> None:
        """Has it call `stop` at its next backward. For another thread, once the agent's hooks are gone."""

        def stopping_first(original: Callable[..., Any]) -> Callable[..., Any]:
            @dynamo_skip_frame
            def backward(*args: Any, **kwargs: Any) -> Any:
                self._stop()
                return original(*args, **kwargs)

            return backward

        self._patches.wrap(torch.autograd, "backward", stopping_first)

    def release(self) -> None:
        self._at_end.detach()
        self._patches.undo()
