"""Reading a file that a user named, which may be anything."""

import os
import stat
from functools import partial
from io import BufferedReader
from pathlib import Path

_MEBIBYTE = 2**20


def _open_at_once(path: str, flags: int) -> int:
    """A pipe that nobody writes to then reads as empty, where it would block for ever."""
    return os.open(path, flags | getattr(os, "O_NONBLOCK", 0))


def open_input(path: Path) -> BufferedReader:
    """A file or a pipe. Raises OSError for a device, which may never end."""
    file = open(path, "rb", opener=_open_at_once)  # noqa: SIM115
    mode = os.fstat(file.fileno()).st_mode
    if stat.S_ISFIFO(mode):
        os.set_blocking(file.fileno(), True)
    elif not stat.S_ISREG(mode):
        file.close()
        raise OSError(0, "it is a device, not a file", str(path))
    return file


def read_input(path: Path, max_mebibytes: int) -> bytes:
    """Raises ValueError, with the path and the cause."""
    contents = bytearray()
    try:
        with open_input(path) as file:
            size = os.fstat(file.fileno()).st_size
            for piece in iter(partial(file.read, _MEBIBYTE), b""):
                contents += piece
                if max(size, len(contents)) > max_mebibytes * _MEBIBYTE:
                    raise ValueError(f"{path} is over the limit of {max_mebibytes:,} MiB")
    except OSError as error:
        raise ValueError(f"cannot read {path}: {error.strerror}") from error
    return bytes(contents)
