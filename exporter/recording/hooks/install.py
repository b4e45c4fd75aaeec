"""Installing the wrappers in torch and in other libraries, and taking them out again."""

import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import ClassVar

import wrapt

from ...adapters import ADAPTERS
from ...adapters.interface import Adapter, Patch, Role
from ...runtime.errors import ErrorReporter
from ...torch_compat.patcher import Patcher
from .. import active
from ..events import compiled_update
from ..recorder import Recorder
from . import notebook, optimizer_hooks
from .model_call import RecordedCall
from .wrappers import wrap_for

PATCHES = [(adapter, patch) for adapter in ADAPTERS for patch in adapter.patches]
_OF_EVENTS = [patch for _, patch in PATCHES if patch.role in (Role.RECORDS_EVENT, Role.AWAITS_EVENT)]
_LASTING = [(adapter, patch) for adapter, patch in PATCHES if patch not in _OF_EVENTS]
# Each library's package is watched too, to notice that a module which would be patched is gone from it.
_WATCHED = dict.fromkeys(name for _, patch in PATCHES for name in (patch.module.partition(".")[0], patch.module))
GONE = (
    "this version of {0.library} has no {1.module}.{1.attribute}, so that is left to the general path, which may see "
    "less. The agent was tested with {0.library} {0.tested_with}."
)
# All else that the agent changes in the process, as (library, what, why), for the list in the manual.
BESIDE_THE_ADAPTERS = (
    ("Yours", "`__call__` of each tracked module's class", "It runs the forward"),
    ("Python", "An `atexit` handler, `threading._shutdown` and `os._exit`", "To see the end at once"),
    ("Python", "`SystemExit.code`", "To see the exit code"),
    ("Python", "`sys.exit` before Python 3.12, for good under `run`", "To see its exit code too"),
    ("Python", "`signal.set_wakeup_fd`, unless the program uses it", "To see a request to stop"),
    ("Python", "A callback in `gc.callbacks`", "To time collections"),
    ("Python", "wrapt's finder in `sys.meta_path`", "To patch a library when it is imported"),
    ("IPython", "A callback for `post_run_cell`", "To leave out the time between cells"),
    ("PyTorch", "The global hooks before and after `Optimizer.step`", "An update ends a step"),
    (
        "PyTorch",
        "A hook on the loss's autograd node, in a job of several ranks",
        "To see where backward begins to wait",
    ),
    ("PyTorch", "`Module._call_impl` and a `TorchFunctionMode`, during a trace", "To see the forward's operations"),
    (
        "PyTorch",
        "Dynamo's `_maybe_set_eval_frame`, while it measures, sees no forward or has a compiled update",
        "To see compiled code",
    ),
    ("PyTorch", "Dynamo's `_callback_from_stance`, at the same times, from torch 2.14", "To see where a graph begins"),
    ("PyTorch", "The dispatch of Python's custom operators, during an audit, from torch 2.14", "To have them logged"),
    ("PyTorch", "The legacy profiler and a `TorchFunctionMode`, during an audit", "To see the operators and masks"),
    ("PyTorch", "`Module._call_impl`, during an audit, until compiled code runs", "To see which layers ran"),
    ("PyTorch", "The functions that start a profiler, during an audit or a profile", "To give way to yours"),
    ("PyTorch", "Kineto, during a profile", "To record it"),
    ("PyTorch", "`Module.__call__` while dynamo is off, and dynamo's switch, during a profile", "To mark each module"),
    ("Python", "A pending call, or the collector's thresholds, at a profile's limit", "To end it on its own thread"),
    ("Python", "A pending call, while a rank is quiet", "To see whether the main thread runs Python"),
    ("C", "An exit handler, in a child that is forked after a profile", "Kineto would keep it from exiting"),
    ("Python", "The variable `TEARDOWN_CUPTI`, as a profile ends", "To detach CUPTI"),
    ("PyTorch", "`forward` of `MultiheadAttention` and its encoders, during an audit", "To keep their fast path"),
    ("PyTorch", "Dynamo's compile callbacks, during an audit", "To leave out what compiling runs"),
    ("PyTorch", "`CachingAutotuner.run`, during an audit", "To see inductor's own kernels"),
    ("PyTorch", "`convolution_backward` and a hook on its nodes, during an audit", "To see which gradients it makes"),
    ("PyTorch", "`Optimizer.__init__` and `launch_agent`, for good, under `run`", "To start the agent with no code"),
    ("PyTorch", "`_engine_run_backward`, until the agent starts, under `run`", "To start it with no optimizer"),
    ("Python", "Two finders in `sys.meta_path`, for good, under `run`", "To notice the import of torch"),
    ("Python", "Variables that begin `_MFU_EXPORTER_`", "To tell a rank from its helpers"),
    ("W&B", "`Run._finish` and `ServiceConnection.teardown`, under `log_to`", "To log once more before a run closes"),
    (
        "TensorBoard",
        "`SummaryWriter`'s `__init__`, `close` and `add_*` of scalars, under `log_to`",
        "To find the writer",
    ),
    ("MLflow", "`ActiveRun`, and the client's `log_*` and `set_terminated`, under `log_to`", "To find the run"),
    ("Ray", "`ray.init`, for good, under `run`", "To say when the workers are out of reach"),
)


def _lacks(package: ModuleType, name: str) -> bool:
    """Whether the package's folders show that it has no such module. Nothing is imported to find out."""
    parts = name.removeprefix(f"{package.__name__}.").split(".")
    folders = [folder for folder in vars(package).get("__path__", ()) if os.path.isdir(folder)]
    paths = [os.path.join(folder, *parts) + ending for folder in folders for ending in ("", ".py")]
    return bool(paths) and name not in sys.modules and not any(map(os.path.exists, paths))


def _attributes(module: ModuleType, patch: Patch) -> list[str]:
    if patch.only is None:
        return [patch.attribute]
    owner = patch.attribute.removesuffix(".*")
    methods = getattr(vars(module).get(owner), "__dict__", {})
    return [f"{owner}.{name}" for name, method in methods.items() if patch.only(name, method)]


class Hooks:
    """All that one agent has installed."""

    _installed: "Hooks | None" = None
    _awaited: ClassVar[set[str]] = set()  # wrapt cannot take an import hook back, so each module gets one for good

    def __init__(self, errors: ErrorReporter) -> None:
        self._errors = errors
        self._patcher = Patcher()
        self._event_patcher: Patcher | None = None  # while events are followed
        self._leave_notebook: Callable[[], None] = lambda: None

    def install(self, recorder: Recorder) -> None:
        compiled_update.optimizer = None
        active.recorder = recorder
        Hooks._installed = self
        optimizer_hooks.install()
        self._leave_notebook = notebook.after_each_cell(recorder.trainings.rest)
        recorder.look_for_compiled_functions()
        self.follow_events(recorder.waits.follows_events)
        for name in _WATCHED:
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
            for adapter, patch in _LASTING:
                if patch.module == module.__name__:
                    for attribute in _attributes(module, patch):
                        if not self._patcher.wrap_if_present(module, attribute, wrap_for(patch)):
                            self._warn_gone(adapter, patch)
                elif patch.module.startswith(f"{module.__name__}.") and _lacks(module, patch.module):
                    self._warn_gone(adapter, patch)

    def _warn_gone(self, adapter: Adapter, patch: Patch) -> None:
        if not patch.optional:
            self._errors.warn(f"gone {adapter.library}", GONE.format(adapter, patch))

    def follow_events(self, on: bool) -> None:
        """FSDP has hundreds of events in a step, for which even wrappers that did nothing would cost too much."""
        if on and self._event_patcher is None and Hooks._installed is self:
            self._event_patcher = Patcher()
            for patch in _OF_EVENTS:
                self._event_patcher.wrap_if_present(sys.modules.get(patch.module), patch.attribute, wrap_for(patch))
        elif not on and self._event_patcher is not None:
            self._event_patcher.undo()
            self._event_patcher = None

    def wrap_class(self, owner: type) -> None:
        if not isinstance(vars(owner).get("__call__"), RecordedCall):
            self._patcher.replace(owner, "__call__", RecordedCall(owner))

    def remove(self) -> None:
        if Hooks._installed is self and active.recorder is not None:
            active.recorder.functions.rest()
            active.recorder = None
            compiled_update.optimizer = None
            Hooks._installed = None
            optimizer_hooks.remove()
        self.follow_events(False)
        self._patcher.undo()
        self._leave_notebook()
