"""How this rank ends, and what it sees coming."""

from collections.abc import Callable
from dataclasses import replace
from time import monotonic
from typing import Any

from ..core.ending import BriefVerdict
from ..core.snapshot import Snapshot, ending
from ..core.stall import RUNNING, Stall
from ..diagnosis import failures
from ..diagnosis.memory import MemoryWatch
from ..diagnosis.verdict_log import VerdictLog
from ..recording.recorder import Recorder
from ..runtime.errors import ErrorReporter
from ..runtime.exit import Exit, exit_by
from ..runtime.frames import handled_in
from ..runtime.stop_requests import StopRequests
from ..settings import Settings

UNWINDING_SECONDS = 15.0  # that the error of a wait which has timed out may take to end the program


class Fate:
    """Turns an exit into the last fields of a snapshot, and has the verdict said."""

    def __init__(
        self,
        recorder: Recorder,
        settings: Settings,
        errors: ErrorReporter,
        rank: Callable[[], int],
        snapshot: Callable[[], Snapshot],
        served_at: Callable[[], tuple[str, int] | None],
    ) -> None:
        self._recorder, self._settings, self._errors = recorder, settings, errors
        self._snapshot, self._log = snapshot, VerdictLog(snapshot, served_at)
        self._has_told_of_leaving = False
        self.memory = MemoryWatch(recorder, errors, rank)
        self.stop_requests = StopRequests(lambda: recorder.boundary.steps_ended)
        self.message: str | None = None  # of the process's exception
        self._stall: Stall | None = None
        self._last_wait: tuple[Stall, int, float] | None = None  # a stall in a wait, the steps by then, and when

    @property
    def verdict(self) -> BriefVerdict | None:
        """While the rank runs."""
        return self._log.standing

    @property
    def store_address(self) -> tuple[str, int] | None:
        return self._log.store_address

    def find_store(self) -> None:
        with self._errors.guard("diagnosis"):
            self._log.find_store()

    def review(self, stall: Stall | None, is_quiet: bool) -> None:
        """For the watcher's thread."""
        self._stall = stall
        if stall is not None:
            steps = self._recorder.boundary.steps_ended
            self._last_wait = None if stall["activity"] == RUNNING else (stall, steps, monotonic())
        if stall is not None or self._lapsed_wait() is None:
            self._log.review(stall is not None, is_quiet, self._recorder.trainings.judge.totals.divergence is not None)
        self.memory.review()
        if self._log.has_left_group and not self._has_told_of_leaving:
            self._tell_of_leaving()

    def _lapsed_wait(self) -> Stall | None:
        """One that has just ended with no step. A timeout on its way out looks like life, but the hang is not over."""
        if (last := self._last_wait) is None:
            return None
        stall, steps, seen_at = last
        is_recent = steps == self._recorder.boundary.steps_ended and monotonic() - seen_at < UNWINDING_SECONDS
        return stall if is_recent else None

    def _tell_of_leaving(self) -> None:
        """A rank that destroys its group in a `finally` block breaks the others, and may take long to end itself."""
        exit = exit_by(handled_in(self._recorder.phases.thread))
        if exit.failure:
            self._has_told_of_leaving = True
            self._log.post(replace(self._snapshot(), **self.fields_of(exit)))

    def fields_of(self, exit: Exit) -> dict[str, Any]:
        with self._errors.guard("diagnosis"):
            # It comes first, since it frees some memory for the rest.
            memory = self.memory.out_of_memory(exit.error) if exit.failure and exit.error is not None else None
            details, failure = failures.ending_of(exit, self._settings.locations), exit.failure
            steps, planned = self._recorder.trainings.step_number(), self._recorder.trainings.planned_steps()
            is_complete = planned is not None and steps >= planned
            if (signal := self.stop_requests.pending()) and (failure or not is_complete):
                details["signal"] = signal
            if (failure or "signal" in details) and not is_complete:
                details["step"] = self._recorder.trainings.trainer_step() or steps + 1
            if failure and self._recorder.phases.state in ("eval", "generate") and details.get("phase") == "forward":
                details["phase"] = self._recorder.phases.state
            stall = self._stall or (self._lapsed_wait() if "lost_peer" in details else None)
            if failure and stall is not None:
                details["stall"] = stall
            if memory is not None:
                details["memory"] = memory
                failure = "OutOfMemoryError" if failure == "RuntimeError" else failure
            return ending(failure, details)
        return ending(exit.failure)

    def note(self, exit: Exit) -> dict[str, Any]:
        """The same for the end of the process, whose message is kept."""
        fields = self.fields_of(exit)
        with self._errors.guard("diagnosis"):
            self.message = failures.message_of(exit) if exit.failure else None
        return fields

    def posted(self, last: Snapshot) -> Snapshot:
        with self._errors.guard("diagnosis"):
            return self._log.post(last)
        return last

    def judged(self, last: Snapshot, is_hurried: bool) -> Snapshot:
        """Returns it with the verdict that it has said, if there was a bad end to speak of."""
        verdict = None
        with self._errors.guard("summary"):
            verdict = self._log.judge_ending(last, self.message, is_hurried, self._settings.summary)
        return replace(last, verdict=verdict, awaits_verdict=False)

    def close(self) -> None:
        self.stop_requests.close()
        self._log.close()
