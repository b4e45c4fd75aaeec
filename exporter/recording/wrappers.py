"""Everything that is installed in torch and in trainers, and its removal.

Each wrapper is a frame that dynamo skips and that steps aside when dynamo inlines it, so graphs stay as they were.
"""

import functools
import gc
import sys
from collections.abc import Callable
from time import perf_counter
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from exporter.recording import active
from exporter.torch_compat import private_api
from exporter.torch_compat.patcher import Patcher, Wrap

Function = Callable[..., Any]

QUICK_FETCH_SECONDS = 0.0002  # in a lean step, a fetch that is quicker goes unmarked
_LIGHTNINGS = ("lightning.pytorch", "pytorch_lightning")
_CHECKPOINTS = (
    *private_api.SAVES,
    ("safetensors.torch", "serialize_file"),
    ("transformers.modeling_utils", "PreTrainedModel.save_pretrained"),
    ("transformers.trainer", "Trainer._save_checkpoint"),
    ("accelerate.accelerator", "Accelerator.save_state"),
    *((f"{package}.trainer.trainer", "Trainer.save_checkpoint") for package in _LIGHTNINGS),
)
_GENERATE = ("transformers.generation.utils", "GenerationMixin.generate")
_TRAINING_STEPS = tuple((f"{package}.strategies.strategy", "Strategy.training_step") for package in _LIGHTNINGS)
_TRAINER_LOSSES = (
    ("accelerate.accelerator", "Accelerator.backward"),
    *((f"{package}.strategies.strategy", "Strategy.backward") for package in _LIGHTNINGS),
)


def _model_call(owner: type) -> Wrap:
    def wrap(original: Function) -> Function:
        inherited = "__call__" not in vars(owner)

        @private_api.dynamo_skip_frame
        def __call__(self: Any, /, *args: Any, **kwargs: Any) -> Any:
            calls = None if private_api.is_compiling() else active.calls
            visit = None
            if calls is not None and not calls.inside and id(self) in calls.watches:
                visit = calls.enter_model(self, args, kwargs, private_api.compile_callback())
            if calls is None or visit is None:
                return super(owner, self).__call__(*args, **kwargs) if inherited else original(self, *args, **kwargs)  # type: ignore[arg-type]
            try:
                output = super(owner, self).__call__(*args, **kwargs) if inherited else original(self, *args, **kwargs)  # type: ignore[arg-type]
            except BaseException:
                calls.leave_model(visit, None, False)
                raise
            calls.leave_model(visit, output, True)
            return output

        return __call__

    return wrap


# These two run on every step, so they are spelt out. Dynamo inlines neither of the functions that they wrap.
def _backward(original: Function) -> Function:
    @private_api.dynamo_skip_frame
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        recorder = active.recorder
        if recorder is None or recorder.phases.lean or (previous := recorder.enter_backward(roots)) is None:
            return original(roots, *args, **kwargs)
        try:
            return original(roots, *args, **kwargs)
        finally:
            recorder.leave_backward(previous)

    return run_backward


def _fetch(original: Function) -> Function:
    @functools.wraps(original)
    @private_api.dynamo_skip_frame
    def fetch(loader: Any) -> Any:
        recorder = active.recorder
        if recorder is not None and recorder.phases.lean:
            began = perf_counter()
            batch = original(loader)
            if perf_counter() - began > QUICK_FETCH_SECONDS:
                recorder.see_fetch(began)
            return batch
        if recorder is None or not recorder.enter_fetch():
            return original(loader)
        try:
            return original(loader)
        finally:
            recorder.leave_fetch()

    return fetch


def _bracket(enter: str, leave: str, phase: str | None = None) -> Wrap:
    """Calls the recorder's `enter` before the function, and `leave` after it with what `enter` gave, unless None."""

    def wrap(original: Function) -> Function:
        @functools.wraps(original)
        @private_api.dynamo_skip_frame
        def bracketed(*args: Any, **kwargs: Any) -> Any:
            recorder = None if private_api.is_compiling() else active.recorder
            token = None if recorder is None else getattr(recorder, enter)(phase or (args, kwargs))
            if token is None:
                return original(*args, **kwargs)
            try:
                return original(*args, **kwargs)
            finally:
                getattr(recorder, leave)(token)

        return bracketed

    return wrap


@private_api.dynamo_skip_frame
def _before_update(optimizer: Any, args: Any, kwargs: Any) -> None:
    if not private_api.is_compiling() and active.recorder is not None and not active.recorder.phases.lean:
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
        active.compiled_update = optimizer  # dynamo replays an assignment, where a call would break its graph


class Hooks:
    def __init__(self, on_collection: Callable[[str, Any], None]) -> None:
        self._patches = Patcher()
        self._on_collection = on_collection
        self._handles: list[Any] = []
        self.imported = 0
        self._waits = False

    def install(self) -> None:
        self._handles.append(register_optimizer_step_pre_hook(_before_update))
        self._handles.append(register_optimizer_step_post_hook(_after_update))
        gc.callbacks.append(self._on_collection)
        self.refresh(distributed=False)

    def refresh(self, distributed: bool) -> None:
        """Wraps what has been imported since the last time."""
        if len(sys.modules) == self.imported and distributed == self._waits:
            return
        self.imported, self._waits = len(sys.modules), distributed
        for places, wrap in (
            ((private_api.BACKWARD,), _backward),
            ((private_api.NEXT_BATCH, private_api.FIRST_BATCH), _fetch),
            (_CHECKPOINTS, _bracket("enter_phase", "leave_phase", "checkpoint")),
            ((_GENERATE,), _bracket("enter_phase", "leave_phase", "generate")),
            (_TRAINING_STEPS, _bracket("enter_training_step", "leave_training_step")),
            (_TRAINER_LOSSES, _bracket("see_trainer_loss", "")),
            ((("torch.amp.grad_scaler", "GradScaler.update"),), _bracket("forget_losses", "")),
            (private_api.WAITS if distributed else (), _bracket("enter_wait", "leave_wait")),
        ):
            for place in places:
                self._patches.apply_if_imported(place, wrap)

    def wrap_class(self, owner: type) -> None:
        """On the class: a hook on the instance would break graphs, pickling and deep copies."""
        self._patches.apply(owner, "__call__", _model_call(owner))

    def remove(self) -> None:
        while self._handles:
            self._handles.pop().remove()
        if self._on_collection in gc.callbacks:
            gc.callbacks.remove(self._on_collection)
        self._patches.undo()
        self.imported = 0
