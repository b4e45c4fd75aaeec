"""The meeting point of the training thread, which appends marks, and the threads that read numbers."""

import math
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ..core.records import Change, IntervalRecord, Mark
from ..flops.conventions import Convention
from ..runtime.errors import ErrorReporter
from .totals import RunTotals

LATEST_SECONDS = 1.0  # by which the numbers for a signal handler may be behind those that have been accounted for


@dataclass(eq=False)
class _Change(Change):
    """What is to be done when its mark comes."""

    totals: RunTotals | None  # to which later marks go
    pauses: bool
    begins_window: bool


class Accountant:
    """Owns the queue of marks and the totals. Whichever thread asks for numbers first does the accounting."""

    def __init__(self, convention: Convention, errors: ErrorReporter) -> None:
        self.marks: deque[Mark] = deque()
        self._convention = convention
        self._errors = errors
        self.totals = self.new_totals()  # to which marks are being added
        self._changes: deque[_Change] = deque()  # whose marks have yet to come
        self._subscribers: list[Callable[[IntervalRecord], None]] = []
        # A signal handler may ask for a snapshot while its own thread is accounting. It gets the latest numbers.
        self._lock = threading.RLock()
        self._is_busy = False
        self._latest: tuple[RunTotals | None, dict[str, Any]] = None, {}
        self._latest_at = -math.inf

    def new_totals(self) -> RunTotals:
        return RunTotals(self._convention, self._errors.report)

    def change(self, totals: RunTotals | None = None, *, pause: bool = False, new_window: bool = False) -> Change:
        """It takes effect at a mark of its own, since earlier steps may still be on the device."""
        change = _Change(totals, pause, new_window)
        self._changes.append(change)
        return change

    def subscribe(self, on_interval: Callable[[IntervalRecord], None]) -> None:
        """`on_interval` may run on the training thread, so it must only queue what it gets."""
        self._subscribers.append(on_interval)

    def drain_if_free(self) -> None:
        """Keeps the queue short when nobody reads. It never waits for a reader."""
        if self.marks and self._lock.acquire(blocking=False):
            try:
                if monotonic() - self._latest_at > LATEST_SECONDS:
                    with self._errors.guard("accounting"):
                        self.read(self.totals, 0.0, 0)
                elif not self._is_busy:
                    self._drain()
            finally:
                self._lock.release()

    def read(self, totals: RunTotals, idle_seconds: float, steps_ended: int) -> dict[str, Any]:
        with self._lock:
            if self._is_busy:
                of_totals, latest = self._latest
                return dict(latest) if of_totals is totals else totals.numbers()
            self._drain()
            try:
                self._is_busy = True
                numbers = totals.numbers(idle_seconds, max(0, steps_ended - self.totals.steps_taken))
                if totals is self.totals:
                    self._latest = totals, numbers
                    self._latest_at = monotonic()
                return dict(numbers)
            finally:
                self._is_busy = False

    def _drain(self) -> None:
        try:
            self._is_busy = True
            take = self.marks.popleft
            marks = [take() for _ in range(len(self.marks))]
            done = 0
            for index, (_, kind, _) in enumerate(marks if self._changes else ()):
                if isinstance(kind, Change):
                    self._add(marks[done:index])
                    self._make_changes_up_to(kind)
                    done = index + 1
            self._add(marks[done:])
        except Exception as error:
            self._errors.report("accounting", error)
        finally:
            self._is_busy = False

    def _add(self, marks: list[Mark]) -> None:
        for interval in self.totals.add(marks):
            for subscriber in self._subscribers:
                subscriber(interval)

    def _make_changes_up_to(self, last: Change) -> None:
        """The mark of an earlier one may have been lost with a timeline."""
        while last in self._changes:
            change = self._changes.popleft()
            if change.totals is not None:
                change.totals.steps_taken = self.totals.steps_taken
                self.totals = change.totals
            if change.pauses:
                self.totals.pause()
            if change.begins_window:
                self.totals.begin_window()
