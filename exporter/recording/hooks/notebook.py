"""Hearing from IPython that a cell has ended."""

import sys
from collections.abc import Callable
from contextlib import suppress


def after_each_cell(action: Callable[[], None]) -> Callable[[], None]:
    """Returns the function that undoes it. Outside IPython both do nothing."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    if shell is None:
        return lambda: None

    def on_cell_end(result: object) -> None:
        action()

    def undo() -> None:
        with suppress(ValueError):
            shell.events.unregister("post_run_cell", on_cell_end)

    shell.events.register("post_run_cell", on_cell_end)
    return undo
