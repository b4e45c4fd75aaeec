"""Seeing the calls of a model, from its class. A hook on the instance would break graphs, pickles and deep copies."""

import operator
from threading import get_ident
from types import MethodType
from typing import Any

from ...torch_compat.patcher import unpatched
from ...torch_compat.private_api import compile_callback, dynamo_is_tracing, dynamo_skip_frame, is_compiling
from .. import active


class RecordedCall:
    """A class's `__call__` that records the forwards of tracked instances.

    Anyone else who looks gets the class's own: other instances, the class itself, dynamo while it traces, and a
    pickler that saves the class by value, as dill and cloudpickle do.
    """

    def __init__(self, owner: type) -> None:
        self._owner: Any = owner
        self._own_call = vars(owner).get("__call__")  # None where it is inherited

        @dynamo_skip_frame
        def __call__(module: Any, /, *args: Any, **kwargs: Any) -> Any:
            recorder = None if is_compiling() else active.recorder
            call = self._original(module, type(module))
            # A compiled module keeps this function, so the checks of `__get__` may no longer hold.
            if recorder is None or get_ident() in recorder.forward.threads or id(module) not in recorder.models.tracked:
                return call(*args, **kwargs)
            token = recorder.new_forward(module, args, kwargs, compile_callback())
            try:
                recorder.enter_forward(token)
                output = call(*args, **kwargs)
                recorder.leave_forward(token, output, True)
            except BaseException:
                recorder.leave_forward(token, None, False)
                raise
            return output

        self._recorded_call = __call__

    @dynamo_skip_frame
    def _original(self, module: Any, kind: type) -> Any:
        if self._own_call is None:
            return super(self._owner, kind if module is None else module).__call__  # type: ignore[misc]
        bind = getattr(type(self._own_call), "__get__", None)
        return self._own_call if bind is None else bind(self._own_call, module, kind)

    @dynamo_skip_frame
    def __get__(self, module: Any, kind: type | None = None) -> Any:
        recorder = None if is_compiling() else active.recorder
        if recorder is not None and module is not None and not dynamo_is_tracing():
            if id(module) in recorder.models.tracked:
                return MethodType(self._recorded_call, module)
            if not recorder.forward.threads:
                recorder.models.note_untracked(module)
        return self._original(module, kind or type(module))

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((self._own_call or unpatched(self._original(None, self._owner)),), 0)
