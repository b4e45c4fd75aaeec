"""Marking each call of a module in a profile's trace, out of the compiler's sight."""

import re
from collections.abc import Callable, Sequence
from threading import get_ident
from typing import Any

from torch import Tensor, nn

from ...core.profile import MODULE_LABEL, UNKNOWN_PATH
from ...torch_compat import capabilities, compiled_code, private_api
from ...torch_compat.operator_log import labelled
from ...torch_compat.patcher import Patcher

MAX_NAME_LENGTH = 100


def _word(name: str) -> str:
    """Torch writes a label into its JSON as it is."""
    return re.sub(r"[^\w.-]", "_", name)[-MAX_NAME_LENGTH:]


def _paths(roots: Sequence[nn.Module]) -> dict[int, str]:
    """By each module's id. A root goes by its class, which also tells the parts of several apart."""
    paths = {}
    for root in map(private_api.uncompiled, roots):
        own = type(root).__name__
        for path, module in root.named_modules(prefix=own if len(roots) > 1 else ""):
            paths[id(module)] = _word(path.replace("._orig_mod", "") or own)
    return paths


class ModuleLabels:
    """It wraps `Module.__call__` only while dynamo is off, so a compiled module is one call, and no guard changes."""

    def __init__(self, on_error: Callable[[Exception], None]) -> None:
        self._on_error = on_error
        self._paths: dict[int, str] = {}
        self._thread: int | None = None  # that began it, until it ends
        self._calls, self._switches = Patcher(), Patcher()

    def begin(self, roots: Sequence[nn.Module]) -> None:
        if capabilities.has("audit", "compiled"):
            self._paths, self._thread = _paths(roots), get_ident()
            compiled_code.watch_dynamo(self._switches, self._on_switch, self._on_error)
            self._on_switch(private_api.compile_callback() not in (None, False))

    def end(self) -> None:
        """It may be called at any time."""
        self._thread = None
        self._calls.undo()
        self._switches.undo()
        self._paths = {}

    def _on_switch(self, dynamo_is_on: bool) -> None:
        self._calls.undo()
        if not dynamo_is_on and get_ident() == self._thread and not private_api.dynamo_is_tracing():
            self._calls.wrap(nn.Module, "__call__", self._labelling)

    def _labelling(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @private_api.dynamo_skip_frame
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if private_api.is_compiling() or self._thread is None:
                return original(module, *args, **kwargs)
            with labelled(self._label(module, args)):
                return original(module, *args, **kwargs)

        return call

    @private_api.dynamo_skip_recursive
    def _label(self, module: nn.Module, args: tuple[Any, ...]) -> str:
        try:
            own = private_api.uncompiled(module)
            size = args[0].numel() if args and type(args[0]) is Tensor and not private_api.is_being_traced() else 0
            return f"{MODULE_LABEL}{_word(type(own).__name__)} {self._paths.get(id(own), UNKNOWN_PATH)} {size}"
        except Exception as error:
            self._on_error(error)
            return MODULE_LABEL
