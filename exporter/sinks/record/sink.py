"""Keeps each run of the process in a file of its own, from a thread of its own."""

import hashlib
import re
import time
from collections import deque
from collections.abc import Callable
from pathlib import Path

from ...core.records import IntervalRecord
from ...core.run_record import RUN_FOLDER_PREFIX
from ...core.snapshot import Snapshot
from ..interface import ENDED_RUN_SECONDS, PushSink, Source
from .rank_file import RankFile

TICK_SECONDS = 1.5
SLOW_SECONDS = 10.0
MAX_FOLDER_LETTERS = 48


def folder_name(run: str) -> str:
    """Whatever the name, it stays one folder, and apart from the others."""
    plain = re.sub(r"[^\w.-]", "_", run)[:MAX_FOLDER_LETTERS]
    return RUN_FOLDER_PREFIX + plain + f"-{hashlib.sha256(run.encode()).hexdigest()[:8]}" * (plain != run)


class RecordSink(PushSink):
    component = "record"

    def __init__(self, source: Source, folder: Path) -> None:
        super().__init__(source, TICK_SECONDS)
        self._folder = folder
        self._files: dict[int, RankFile] = {}  # by the run's number
        self._ended: deque[tuple[float, Callable[[], Snapshot]]] = deque()  # whose last steps may still be to come

    def on_run_end(self, read: Callable[[], Snapshot]) -> None:
        self._ended.append((time.monotonic() + ENDED_RUN_SECONDS, read))

    def push(self, snapshot: Snapshot, intervals: list[IntervalRecord], is_last: bool) -> None:
        began = time.monotonic()
        self._write(snapshot)
        for _, read in list(self._ended):
            self._write(read())
        while self._ended and self._ended[0][0] < began:
            self._files.pop(self._ended.popleft()[1]().run_number, None)
        if time.monotonic() - began > SLOW_SECONDS:
            self._warn("its disk is slow")

    def stop(self, may_linger: bool) -> None:
        super().stop(may_linger)
        if self.is_pushing:
            self._warn("its disk is slow")

    def _write(self, snapshot: Snapshot) -> None:
        if not snapshot.steps:
            return
        if snapshot.run_number not in self._files:
            folder = self._folder / folder_name(snapshot.run) if snapshot.run_number else self._folder
            self._files[snapshot.run_number] = RankFile(folder, snapshot, self.source.settings)
        try:
            self._files[snapshot.run_number].update(snapshot)
        except OSError as error:
            self._warn(f"it cannot be written ({error.strerror})")

    def _warn(self, cause: str) -> None:
        self.source.errors.warn("record", f"the record in {self._folder} falls behind, since {cause}.")
