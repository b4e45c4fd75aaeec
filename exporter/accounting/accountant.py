"""The meeting point of the training thread, which appends marks, and the threads that read numbers."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from ..core.records import IntervalRecord, Mark
from ..flops.conventions import Convention
from ..runtime.errors import ErrorReporter
from .totals import RunTotals


class Accountant:
    """Owns the queue of marks and the totals. Whichever thread asks for numbers first does the accounting."""

    def __init__(self, convention: Convention, errors: ErrorReporter) -> None:
        self.marks: deque[Mark] = deque()
        self._errors = errors
        self._totals = RunTotals(convention, errors.report)
        self._subscribers: list[Callable[[IntervalRecord], None]] = []
        self._lock = threading.RLock()  # a signal handler may ask for a snapshot in the middle of one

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

    def read(self, idle_seconds: float, steps_ended: int) -> dict[str, Any]:
        with self._lock:
            self._drain()
            return self._totals.numbers(idle_seconds, max(0, steps_ended - self._totals.steps_taken))

    def _drain(self) -> None:
        with self._errors.guard("accounting"):
            take = self.marks.popleft
            for interval in self._totals.add([take() for _ in range(len(self.marks))]):
                for subscriber in self._subscribers:
                    subscriber(interval)
