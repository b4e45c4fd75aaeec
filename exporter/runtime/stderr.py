"""Writing to standard error or output without changing how the process exits."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager

from .signals import ignoring, raise_if_from_signal_handler


def _flushes(name: str) -> bool:
    try:
        getattr(sys, name).flush()
    except (OSError, AttributeError, ValueError) as error:
        raise_if_from_signal_handler(error)
        return not isinstance(error, OSError)  # or else there is none, or it is closed
    return True


def _drop_buffered_text(name: str) -> None:
    """A buffer can only be emptied by writing it, so for that moment its descriptor leads nowhere."""
    with ignoring(AttributeError, OSError, ValueError), open(os.devnull, "wb") as nowhere:
        stream = getattr(sys, name)
        descriptor = (stream if hasattr(stream, "fileno") else getattr(sys, f"__{name}__")).fileno()
        real = os.dup(descriptor)
        try:
            os.dup2(nowhere.fileno(), descriptor)
            stream.flush()
        finally:
            os.dup2(real, descriptor)
            os.close(real)


@contextmanager
def unwritten_text_dropped(name: str = "stderr") -> Iterator[None]:
    """Text that a full disk or a closed pipe refuses stays in the buffer, and Python then exits with code 120.

    So what the block leaves there is dropped, unless the program's own text was stuck there first.
    """
    was_clear = _flushes(name)
    try:
        yield
    finally:
        if was_clear and not _flushes(name):
            _drop_buffered_text(name)


def say(message: str) -> None:
    with unwritten_text_dropped(), ignoring(AttributeError, OSError, ValueError):
        sys.stderr.write(f"mfu-exporter: {message}\n")
