"""Following a thread into and out of compiled code, without dynamo seeing anything."""

import sys
from collections.abc import Callable
from functools import partial
from types import FrameType
from typing import Any, TypeVar

import torch
from torch.overrides import TorchFunctionMode

from .patcher import Patcher
from .private_api import dynamo_skip_frame, dynamo_skip_recursive

T = TypeVar("T")
OnError = Callable[[Exception], None]
_C: Any = torch._C
# As it enters a graph, it then only asks for the stance, and does not call `_maybe_set_eval_frame`.
_SWITCHES_OFF_UNANNOUNCED = torch.__version__ >= "2.14.0.dev"


@dynamo_skip_recursive
def _guarded(on_error: OnError, callback: Callable[..., T], *args: Any) -> T | None:
    """For the agent's code inside a call from torch, where an error would reach the program."""
    try:
        return callback(*args)
    except Exception as error:
        on_error(error)
        return None


def watch_dynamo(patches: Patcher, on_switch: Callable[[bool], None], on_error: OnError) -> None:
    """Calls `on_switch(on)` just before dynamo is switched on or off for a thread.

    It is on while it looks at frames and checks their guards, and off while the graphs that it has made run.
    """

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @dynamo_skip_frame
        def set_eval_frame(*args: Any, **kwargs: Any) -> Any:
            callback = args[0] if args else next(iter(kwargs.values()), None)
            _guarded(on_error, on_switch, callback is not None)
            return original(*args, **kwargs)

        return set_eval_frame

    def wrap_stance(original: Callable[..., Any]) -> Callable[..., Any]:
        @dynamo_skip_frame
        def set_eval_frame(*args: Any, **kwargs: Any) -> Any:  # by this name, `switching_frame` knows it
            chosen = original(*args, **kwargs)
            if chosen is None:
                _guarded(on_error, on_switch, False)
            return chosen

        return set_eval_frame

    patches.wrap(torch._dynamo.eval_frame, "_maybe_set_eval_frame", wrap)
    if _SWITCHES_OFF_UNANNOUNCED:
        patches.wrap(torch._dynamo.eval_frame, "_callback_from_stance", wrap_stance)


def switching_frame() -> FrameType | None:
    """From inside `on_switch`: the frame of torch's wrapper around the function that is entered or left."""
    frame: FrameType | None = sys._getframe()
    while frame is not None and frame.f_code.co_name != "set_eval_frame":
        frame = frame.f_back
    while frame is not None and frame.f_code.co_name == "set_eval_frame":
        frame = frame.f_back
    return frame


def is_raising(frame: FrameType) -> bool:
    """From a `finally` block of that frame: whether an exception is on its way out."""
    return (traceback := sys.exc_info()[2]) is not None and traceback.tb_frame is frame


def call_in(frame: FrameType) -> tuple[Any, tuple[Any, ...], dict[str, Any]] | None:
    """(function, args, kwargs), if the frame is the wrapper that `torch.compile` returns."""
    names = frame.f_locals
    is_compile = all(name in names for name in ("cleanups", "fn", "args", "kwargs"))
    return (names["fn"], names["args"], names["kwargs"]) if is_compile else None


def watch_compiling(on_compiling: Callable[[bool], None], on_error: OnError) -> Callable[[], None]:
    """Calls `on_compiling` with True as a compilation begins and False as it ends. Returns what ends the watch."""
    handler = torch._dynamo.callback.callback_handler

    def announce(begins: bool, why: tuple[Any, ...]) -> None:
        if not any(each.callback_trigger.name == "CUDAGRAPH_RECORDING" for each in why):  # which runs operators
            on_compiling(begins)

    def announcer(begins: bool) -> Callable[..., None]:
        return dynamo_skip_frame(lambda *why, **named: _guarded(on_error, announce, begins, (*why, *named.values())))

    added = (handler.start_callbacks, announcer(True)), (handler.end_callbacks, announcer(False))
    for callbacks, callback in added:
        callbacks.append(callback)

    def stop() -> None:
        for callbacks, callback in added:
            callbacks[:] = [other for other in callbacks if other is not callback]

    return stop


def compiles_autograd() -> bool:
    enabled = getattr(sys.modules.get("torch._dynamo.compiled_autograd"), "compiled_autograd_enabled", False)
    return bool(enabled or getattr(torch._dynamo.config, "compiled_autograd", False))


def _is_default_device(mode: object) -> bool:
    return isinstance(mode, torch.utils._device.DeviceContext) and "old_device" in vars(mode)


def place_mode(mode: TorchFunctionMode, wanted: bool) -> None:
    """Puts it below this thread's other modes, which each take off the top one as they end, or takes it away."""
    stack = [_C._pop_torch_function_stack() for _ in range(_C._len_torch_function_stack())]
    stack = [other for other in reversed(stack) if other is not mode]
    if wanted:
        # That of `torch.set_default_device` insists on the bottom; that of `with torch.device()` is like the others.
        is_default_device = bool(stack) and _is_default_device(stack[0])
        stack.insert(1 if is_default_device else 0, mode)
    for each in stack:
        _C._push_on_torch_function_stack(each)


Around = Callable[[Callable[[], Any], Any], Any]  # around(run, what) returns what run() does


def _template_arguments(kernel: Any, args: tuple[Any, ...]) -> dict[str, Any] | None:
    if getattr(kernel.heuristic_type, "name", "") != "TEMPLATE":
        return None
    named = dict(zip(kernel.triton_meta["signature"], args, strict=False))
    return (kernel.inductor_meta.get("config_args") or {}) | named


def watch_template_kernels(patches: Patcher, around: Around, on_error: OnError) -> None:
    """Inductor's own kernels for products and attention are no operators. `what` is their arguments and constants."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @dynamo_skip_frame
        def run(kernel: Any, *args: Any, **kwargs: Any) -> Any:
            named = _guarded(on_error, _template_arguments, kernel, args)
            if named is None:
                return original(kernel, *args, **kwargs)
            return around(lambda: original(kernel, *args, **kwargs), named)

        return run

    patches.wrap_if_present(sys.modules.get("torch._inductor.runtime.triton_heuristics"), "CachingAutotuner.run", wrap)


def watch_convolution_backward(patches: Patcher, around: Around) -> None:
    """As a compiled backward calls it. `what` says which of the input's and the weight's gradients are wanted."""

    def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
        @dynamo_skip_frame
        def call(*args: Any, **kwargs: Any) -> Any:
            return around(lambda: original(*args, **kwargs), kwargs.get("output_mask") or (args and args[-1]))

        return call

    patches.wrap_if_present(torch.ops.aten.convolution_backward.default, "_op", wrap)


def show_custom_operators(patches: Patcher) -> None:
    """From torch 2.14 on, those written in Python skip the C++ dispatcher, and with it the operator log."""
    for defined in list(getattr(sys.modules.get("torch._library.custom_ops"), "OPDEFS", {}).values()):
        if getattr(operator := defined._opoverload, "_pyobj_dispatcher", None) is not None:
            patches.wrap(operator, "_op", partial(_through, operator._cpp_dispatch_handle))


def _through(dispatch: Callable[..., Any], original: Callable[..., Any]) -> Callable[..., Any]:
    return dynamo_skip_frame(lambda *args, **kwargs: dispatch(*args, **kwargs))


def named_operands(operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any] | None:
    """The arguments of a registered operator, by their names in its schema. None for a plain function."""
    if isinstance(operator, torch._ops.OpOverloadPacket):
        operator = getattr(operator, "default", None)
    if not isinstance(operator, torch._ops.OpOverload):
        return None
    declared = operator._schema.arguments
    defaults = {each.name: each.default_value for each in declared}
    return defaults | dict(zip((each.name for each in declared), args, strict=False)) | kwargs
