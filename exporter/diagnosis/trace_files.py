"""The traces that a rank has written: where they are kept, and the other process that reads each."""

import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from ..runtime.cache import traces_folder

KEPT_TRACES = 3  # for each rank
OTHERS_KEPT_SECONDS = 3600.0  # at least, since other jobs may share the folder
MAX_READING_SECONDS = 300.0
# In place of the current folder, which may hold another `exporter`.
_READER = "import sys; sys.path[0] = sys.argv.pop(1); import exporter.diagnosis.traces.__main__"


def new_trace_path(rank: int) -> Path:
    """Makes room for it. Raises OSError if it could not be written."""
    folder = traces_folder()
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    for old in sorted(folder.glob(f"rank{rank}-*"))[: 1 - KEPT_TRACES]:
        with suppress(FileNotFoundError):
            if f"-{os.getpid()}." in old.name or time.time() - old.stat().st_mtime > OTHERS_KEPT_SECONDS:
                old.unlink()
    tempfile.TemporaryFile(dir=folder).close()
    return folder / f"rank{rank}-{time.time_ns() // 10**6}-{os.getpid()}.json"


class TraceReading:
    """The process that analyses one trace. It answers in a file, since a forked loader could hold a pipe open."""

    def __init__(self, trace: Path) -> None:
        self._trace, self.packed = trace, trace.with_suffix(".json.gz")
        self._answer = tempfile.TemporaryFile(dir=trace.parent)  # noqa: SIM115
        self._deadline = time.monotonic() + MAX_READING_SECONDS
        self._process = subprocess.Popen(
            [sys.executable, "-c", _READER, Path(__file__).parents[2], trace, self.packed],
            stdin=subprocess.DEVNULL,
            stdout=self._answer,
            stderr=subprocess.DEVNULL,
            # A copy, since exec fails if the training thread unsets a variable while it reads the process's own.
            env={name: value for name in os.environ if (value := os.environ.get(name)) is not None},
        )

    @property
    def is_over(self) -> bool:
        return self._process.poll() is not None or time.monotonic() > self._deadline

    def answer(self, wait_seconds: float) -> dict[str, Any]:
        """Has a `profile` or a `problem`. It is asked for once."""
        with suppress(subprocess.TimeoutExpired):
            self._process.wait(wait_seconds)
        self._process.kill()
        code = self._process.wait()
        with self._answer as file:
            file.seek(0)
            if not code:
                return dict(json.load(file))
        left = self._trace if self._trace.exists() else self.packed
        return {"problem": f"its trace was not read to the end. Run: mfu-exporter explain {shlex.quote(str(left))}"}
