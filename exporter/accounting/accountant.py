"""The meeting point of the training thread, which appends marks, and the threads that read numbers."""

import threading
from collections import deque
from collections.abc import Callable
from typing import Any

from exporter.accounting.totals import RunTotals
from exporter.core.records import Mark
from exporter.flops.conventions import Convention
from exporter.runtime.errors import ErrorReporter


class Accountant:
    def __init__(self, convention: Convention, errors: ErrorReporter) -> None:
        self.marks: deque[Mark] = deque()
        self._errors = errors
        self._totals = RunTotals(convention, errors.report)
        self._lock = threading.RLock()  # a signal handler may ask for a snapshot in the middle of one

    def follow_steps(self, on_steps: Callable[[list[float]], None]) -> None:
        """`on_steps` gets the seconds of each step, on whichever thread does the accounting."""
        self._totals.on_steps = on_steps

    def settle(self) -> None:
        """Keeps the queue short when nobody reads. It never waits for a reader."""
        if self._lock.acquire(blocking=False):
            try:
                self._drain()
            finally:
                self._lock.release()

    def numbers(self, idle_seconds: float, steps_ended: int) -> dict[str, Any]:
        with self._lock:
            self._drain()
            return self._totals.numbers(idle_seconds, max(0, steps_ended - self._totals.steps_taken))

    def _drain(self) -> None:
        with self._errors.guard("accounting"):
            take = self.marks.popleft
            self._totals.add([take() for _ in range(len(self.marks))])
