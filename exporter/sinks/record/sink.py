"""Keeps each run of the process in a file of its own, from a thread of its own."""

import hashlib
import re
import time
from pathlib import Path

from ...core.records import IntervalRecord
from ...core.run_record import RUN_FOLDER_PREFIX
from ...core.snapshot import Snapshot
from ..interface import PushSink, Source
from .rank_file import RankFile

TICK_SECONDS = 1.5
SLOW_SECONDS = 10.0
MAX_FOLDER_LETTERS = 48


def folder_name(run: str) -> str:
    """Whatever the name, it stays one folder, and apart from the others."""
    plain = re.sub(r"[^\w.-]", "_", run)[:MAX_FOLDER_LETTERS]
    if plain != run:
        plain += f"-{hashlib.sha256(run.encode()).hexdigest()[:8]}"
    return RUN_FOLDER_PREFIX + plain


class RecordSink(PushSink):
    component = "record"

    def __init__(self, source: Source, folder: Path) -> None:
        super().__init__(source, TICK_SECONDS)
        self._folder = folder
        self._files: dict[int, RankFile] = {}  # by the run's number
        self._has_named_runs = False

    def push(self, snapshot: Snapshot, intervals: list[IntervalRecord], is_last: bool) -> None:
        began, runs = time.monotonic(), {each.run_number: each for each in (snapshot, *self.source.other_runs())}
        self._has_named_runs |= any(each.run_number and (each.steps or each.failure) for each in runs.values())
        for each in filter(self._is_kept, runs.values()):
            # A named run may have failed earlier, with an error that the program handled.
            is_latest_failure = each.failure is not None and each.failure == snapshot.failure
            self._write(each, self.source.failure_message() if is_latest_failure else None)
        self._files = {number: file for number, file in self._files.items() if number in runs or not file.has_ended}
        if time.monotonic() - began > SLOW_SECONDS:
            self._warn("its disk is slow")

    def stop(self, may_linger: bool) -> None:
        super().stop(may_linger)
        if self.is_pushing:
            self._warn("its disk is slow")

    def _is_kept(self, snapshot: Snapshot) -> bool:
        """A process that trains only in named runs has no file of its own, which a reader would take in their place."""
        if snapshot.steps or snapshot.run_number in self._files:
            return True
        return snapshot.state == "failed" and (snapshot.run_number > 0 or not self._has_named_runs)

    def _write(self, snapshot: Snapshot, message: str | None) -> None:
        if snapshot.run_number not in self._files:
            is_apart = snapshot.run_number or self.source.identify().is_child
            folder = self._folder / folder_name(snapshot.run) if is_apart else self._folder
            self._files[snapshot.run_number] = RankFile(folder, snapshot, self.source.settings)
        try:
            self._files[snapshot.run_number].update(snapshot, message)
        except OSError as error:
            self._warn(f"it cannot be written ({error.strerror})")

    def _warn(self, cause: str) -> None:
        self.source.errors.warn("record", f"the record in {self._folder} falls behind, since {cause}.")
