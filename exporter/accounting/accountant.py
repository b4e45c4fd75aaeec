"""The meeting point of the training thread, which appends marks, and the threads that read numbers."""

import threading
from collections import deque
from collections.abc import Callable
from itertools import count
from typing import Any

from ..core.records import IntervalRecord, Mark
from ..flops.conventions import Convention
from ..runtime.errors import ErrorReporter
from .totals import RunTotals


class Accountant:
    """Owns the queue of marks and the totals. Whichever thread asks for numbers first does the accounting."""

    def __init__(self, convention: Convention, errors: ErrorReporter) -> None:
        self.marks: deque[Mark] = deque()
        self._convention, self._errors = convention, errors
        self.totals = self.new_totals()  # to which marks are being added
        self._changes: dict[str, tuple[RunTotals | None, bool, bool]] = {}  # whose marks have yet to come
        self._numbers = count()
        self._subscribers: list[Callable[[IntervalRecord], None]] = []
        self._lock = threading.RLock()  # a signal handler may ask for a snapshot in the middle of one

    def new_totals(self) -> RunTotals:
        return RunTotals(self._convention, self._errors.report)

    def change(self, totals: RunTotals | None = None, *, pause: bool = False, new_window: bool = False) -> str:
        """The name of a mark at which the change takes effect, since earlier steps may still be on the device."""
        self._changes[name := f"change {next(self._numbers)}"] = totals, pause, new_window
        return name

    def subscribe(self, on_interval: Callable[[IntervalRecord], None]) -> None:
        """`on_interval` may run on the training thread, so it must only queue what it gets."""
        self._subscribers.append(on_interval)

    def drain_if_free(self) -> None:
        """Keeps the queue short when nobody reads. It never waits for a reader."""
        if self._lock.acquire(blocking=False):
            try:
                self._drain()
            finally:
                self._lock.release()

    def read(self, totals: RunTotals, idle_seconds: float, steps_ended: int) -> dict[str, Any]:
        with self._lock:
            self._drain()
            return totals.numbers(idle_seconds, max(0, steps_ended - self.totals.steps_taken))

    def _drain(self) -> None:
        with self._errors.guard("accounting"):
            take = self.marks.popleft
            marks, done = [take() for _ in range(len(self.marks))], 0
            for index, (_, name, _) in enumerate(marks if self._changes else ()):
                if name in self._changes:
                    self._add(marks[done:index])
                    self._make_changes_up_to(name)
                    done = index + 1
            self._add(marks[done:])

    def _add(self, marks: list[Mark]) -> None:
        for interval in self.totals.add(marks):
            for subscriber in self._subscribers:
                subscriber(interval)

    def _make_changes_up_to(self, last: str) -> None:
        """The mark of an earlier one may have been lost with a timeline."""
        names = list(self._changes)
        for name in names[: names.index(last) + 1]:
            totals, pause, new_window = self._changes.pop(name)
            if totals is not None:
                totals.steps_taken, self.totals = self.totals.steps_taken, totals
            if pause:
                self.totals.pause()
            if new_window:
                self.totals.begin_window()
