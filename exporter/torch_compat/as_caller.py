"""Passing on a call that a TorchFunctionMode has caught, so that it still seems to come from the program's line.

Python shows a warning once for each line that raises it. From a line of the agent's, it would be shown a second time.
"""

from collections.abc import Callable
from functools import lru_cache
from types import CodeType, FrameType, FunctionType, TracebackType
from typing import Any

from torch.overrides import handle_torch_function

_CALL = compile("lambda function, args, kwargs: function(*args, **kwargs)", "", "eval").co_consts[0]


@lru_cache(maxsize=4096)
def _call_at(file: str, line: int, name: str) -> CodeType:
    code: CodeType = _CALL.replace(co_filename=file, co_firstlineno=line, co_name=name)
    return code


def _leave_out(code: CodeType, trace: TracebackType | None) -> None:
    """Or a traceback would show the program's line twice."""
    if trace is not None and trace.tb_next is not None and trace.tb_next.tb_frame.f_code is code:
        trace.tb_next = trace.tb_next.tb_next


def as_caller(of_mode: FrameType) -> Callable[[Any, tuple[Any, ...], dict[str, Any]], Any]:
    """A function of (function, args, kwargs) that makes the call. `of_mode` is the frame of `__torch_function__`."""
    caller = of_mode.f_back or of_mode
    if caller.f_code is handle_torch_function.__code__ and caller.f_back is not None:
        caller = caller.f_back.f_back or caller  # past the function itself too, which will run again
    code = caller.f_code
    stand_in = FunctionType(_call_at(code.co_filename, caller.f_lineno or 0, code.co_name), caller.f_globals)

    def call(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return stand_in(function, args, kwargs)
        except BaseException as error:
            _leave_out(stand_in.__code__, error.__traceback__)
            raise

    return call
