"""Seeing the `SystemExit` that ends the process. Python tells no handler of it, and any other may have been caught.

Python reads the attribute `code` of that one as it exits, when no frame is left. So that attribute is made a property.
"""

import ctypes
import functools
import gc
import sys
from collections.abc import Callable
from typing import Any

_NEWEST_PYTHON = (3, 14)  # that this was tried on
_CODE = vars(SystemExit)["code"]
# A debug build asserts that no built-in class changes.
_CAN_WATCH = (
    sys.implementation.name == "cpython"
    and sys.version_info[:2] <= _NEWEST_PYTHON
    and not hasattr(sys, "gettotalrefcount")
)


def _replace_code(attribute: object) -> None:
    if _CAN_WATCH:
        (attributes,) = gc.get_referents(vars(SystemExit))
        attributes["code"] = attribute
        ctypes.pythonapi.PyType_Modified(ctypes.py_object(SystemExit))


def watch(on_exit: Callable[[SystemExit], None]) -> Callable[[], None]:
    """Returns the function that ends the watch. `on_exit` must not raise."""

    def read(error: SystemExit) -> Any:
        reader = sys._getframe().f_back
        if reader is None or reader.f_globals.get("__name__") == "multiprocessing.process":  # which ends its workers
            on_exit(error)
        return _CODE.__get__(error)

    _replace_code(property(read, _CODE.__set__, _CODE.__delete__, _CODE.__doc__))
    real_exit, installed = sys.exit, raise_exits_as_objects()

    def unwatch() -> None:
        _replace_code(_CODE)
        if sys.exit is installed:
            sys.exit = real_exit

    return unwatch


def raise_exits_as_objects() -> object:
    """Before Python 3.12, `sys.exit` makes no exception object until something catches it. Returns `sys.exit`."""
    real_exit = sys.exit

    @functools.wraps(real_exit)
    def exit(*status: Any) -> Any:
        try:
            real_exit(*status)
        except SystemExit:
            raise

    if sys.version_info < (3, 12) and not hasattr(real_exit, "__wrapped__"):
        sys.exit = exit
    return sys.exit
