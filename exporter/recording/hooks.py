"""Installing the wrappers in torch and in other libraries, and taking them out again."""

import sys
import weakref
from types import ModuleType
from typing import Any, ClassVar

import wrapt
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from exporter.adapters import ADAPTERS
from exporter.recording import active
from exporter.recording.model_call import RecordedCall
from exporter.recording.recorder import Recorder
from exporter.recording.wrappers import wrap_for
from exporter.runtime.errors import ErrorReporter
from exporter.torch_compat import private_api
from exporter.torch_compat.patcher import Patcher

PATCHES = [patch for adapter in ADAPTERS for patch in adapter.patches]


@private_api.dynamo_skip_frame
def _before_update(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not private_api.is_compiling() and active.recorder is not None:
        active.recorder.enter_update()


@private_api.disable
def _after_compiled_update(optimizer: Any) -> None:
    if active.recorder is not None:
        active.recorder.leave_update(optimizer)


@private_api.dynamo_skip_frame
def _after_update(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not private_api.is_compiling():
        if active.recorder is not None:
            active.recorder.leave_update(optimizer)
    elif "differentiable" in optimizer.defaults and type(optimizer).__module__.startswith("torch.optim"):
        _after_compiled_update(optimizer)  # these end their graph before this point anyway
    else:
        active.compiled_update = weakref.ref(
            optimizer
        )  # dynamo replays an assignment, where a call would break its graph


class Hooks:
    """All that one agent has installed."""

    _installed: "Hooks | None" = None
    _awaited: ClassVar[set[str]] = set()  # wrapt cannot take an import hook back, so each module gets one for good

    def __init__(self, errors: ErrorReporter) -> None:
        self._errors = errors
        self._patcher = Patcher()
        self._handles: list[Any] = []

    def install(self, recorder: Recorder) -> None:
        active.recorder, active.compiled_update, Hooks._installed = recorder, None, self
        self._handles.append(register_optimizer_step_pre_hook(_before_update))
        self._handles.append(register_optimizer_step_post_hook(_after_update))
        for name in dict.fromkeys(patch.module for patch in PATCHES):
            if (module := sys.modules.get(name)) is not None:
                self._patch(module)
            elif name not in Hooks._awaited:
                Hooks._awaited.add(name)
                wrapt.register_post_import_hook(Hooks._on_import, name)

    @staticmethod
    def _on_import(module: ModuleType) -> None:
        Hooks._awaited.discard(module.__name__)
        if Hooks._installed is not None:
            Hooks._installed._patch(module)

    def _patch(self, module: ModuleType) -> None:
        with self._errors.guard("capture"):
            for patch in PATCHES:
                if patch.module == module.__name__:
                    self._patcher.wrap_if_present(module, patch.attribute, wrap_for(patch))

    def wrap_class(self, owner: type) -> None:
        if not isinstance(vars(owner).get("__call__"), RecordedCall):
            self._patcher.replace(owner, "__call__", RecordedCall(owner))

    def remove(self) -> None:
        if Hooks._installed is self:
            active.recorder = active.compiled_update = Hooks._installed = None
        while self._handles:
            self._handles.pop().remove()
        self._patcher.undo()
