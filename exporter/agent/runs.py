"""The runs of one process: its own, and one for each `with exporter.run(name)`."""

import math
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import count
from time import perf_counter, time
from typing import Any

from ..accounting.accountant import Accountant
from ..accounting.totals import RunTotals
from ..core.snapshot import Snapshot
from ..recording import active
from ..recording.recorder import Recorder
from ..runtime.errors import ErrorReporter
from ..settings import Settings
from .unsupported import supported_only

MAX_ENDED_RUNS, ENDED_RUN_SECONDS = 256, 90.0


@dataclass(eq=False)
class Run:
    """One set of counters and gauges."""

    name: str | None  # None for the process's own
    number: int
    totals: RunTotals
    last_step_ended_at: float | None = None  # on the monotonic clock
    last_step_timestamp: float | None = None


class RunStack:
    """Steps belong to the run that was begun last, of those that have not ended."""

    def __init__(self, accountant: Accountant, recorder: Recorder, settings: Settings, errors: ErrorReporter) -> None:
        self._accountant = accountant
        self._recorder = recorder
        self._settings = settings
        self._errors = errors
        self.open = [Run(None, 0, accountant.totals)]
        self._numbers = count(1)
        self._ended: deque[tuple[float, Callable[[], Snapshot]]] = deque(maxlen=MAX_ENDED_RUNS)
        self._last_step_seen: float | None = None

    def begin(self, name: str) -> Run:
        self._note_last_step()
        run = Run(name, next(self._numbers), self._accountant.new_totals())
        self._recorder.trainings.switch_run(run.totals, "starting")
        self.open = [*self.open, run]
        return run

    def end(self, run: Run, last: Snapshot) -> Callable[[], Snapshot]:
        """Returns a function that gives `last`, with the steps that the device was still working on."""
        was_current = run is self.open[-1]
        self.open = [each for each in self.open if each is not run]
        if was_current:
            self._recorder.trainings.switch_run(self.open[-1].totals, "idle")
        steps_ended = self._recorder.boundary.steps_ended
        is_complete = not was_current

        def completed() -> Snapshot:
            nonlocal last, is_complete
            if not is_complete:
                with self._errors.guard("capture"):
                    if active.recorder is self._recorder:  # so not after `stop()`, or in a forked child
                        self._recorder.flush()
                self._accountant.drain_if_free()
                is_complete = self._accountant.totals.steps_taken >= steps_ended
                last = replace(last, **supported_only(self._accountant.read(run.totals, 0.0, 0), self._settings))
            return last

        self._ended.append((perf_counter() + ENDED_RUN_SECONDS, completed))
        return completed

    def lately_ended(self) -> list[Snapshot]:
        return [read() for until, read in self._ended.copy() if perf_counter() < until]

    def _note_last_step(self) -> None:
        if (ended_at := self._recorder.last_step_ended_at) is not None and ended_at != self._last_step_seen:
            self._last_step_seen = self.open[-1].last_step_ended_at = ended_at
            self.open[-1].last_step_timestamp = time() - (perf_counter() - ended_at)

    def numbers(self, run: Run) -> dict[str, Any]:
        """The fields of a Snapshot that are the run's own."""
        self._note_last_step()
        recorder, ended_at = self._recorder, run.last_step_ended_at
        seconds = 0.0 if ended_at is None else recorder.trainings.billed_seconds(ended_at)
        if math.isfinite(seconds):
            seconds = max(0.0, min(seconds, perf_counter() - recorder.profiler.busy_until))
        numbers = self._accountant.read(run.totals, seconds, recorder.boundary.steps_ended)
        if ended_at is None and recorder.idle_reason is not None:
            numbers["unavailable"] = recorder.idle_reason
        elif numbers["unavailable"] == "warming_up" and self.state_of(run) == "idle":
            numbers["unavailable"] = "idle"
        numbers |= {"last_step_timestamp": run.last_step_timestamp, "run_number": run.number}
        step, planned = recorder.trainings.step_number(), recorder.trainings.planned_steps()
        left = max(0, planned - step) if planned and run is self.open[-1] else None
        return numbers | {"step_number": step, "planned_steps_left": left}

    def state_of(self, run: Run) -> str:
        return self._recorder.phases.state if run is self.open[-1] else "idle"
