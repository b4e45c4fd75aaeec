"""Telling when a rank has stopped making progress."""

from collections.abc import Callable
from time import perf_counter

from ..core.phases import STATE_PHASES
from ..core.stall import AWAITING_RANKS, GRACE_SECONDS, RUNNING, Stall
from ..recording.recorder import Recorder
from ..runtime.errors import ErrorReporter
from ..torch_compat import capabilities
from ..torch_compat.process_groups import collective_counts
from .sampler import StackSampler
from .signs_of_life import Look
from .stacks import StackSample, stack_text
from .stillness import Stillness

# More, for an evaluation, a checkpoint or a rollout. These wait for servers and disks whose work no counter here shows.
PAUSE_SECONDS = 600.0
MAX_LOGGED = 8


class StallDetector:
    """Judges a time without progress, and logs the stack once for each line at which the rank is stuck."""

    def __init__(
        self,
        recorder: Recorder,
        sampler: StackSampler,
        names_lines: bool,
        errors: ErrorReporter,
        rank: Callable[[], int],
    ) -> None:
        self._sampler = sampler
        self._recorder, self._names_lines, self._errors, self._rank = recorder, names_lines, errors, rank
        self._stillness = Stillness(GRACE_SECONDS, names_lines, sampler.location_of)
        self._marked_at = recorder.phases.marked_at  # as of the last review
        self._has_own_code = False
        self._logged: set[str | None] = set()
        self._was_logged = False  # the stall in progress

    @property
    def still_seconds(self) -> float | None:
        return self._stillness.seconds if capabilities.has("hangs") else None

    def is_quiet(self, usual_seconds: float) -> bool:
        """Whether a rank that waits for this one may have stalled, whatever this one is doing."""
        ended_at = self._recorder.last_step_ended_at
        return ended_at is not None and perf_counter() - ended_at > GRACE_SECONDS + usual_seconds

    def review(self, usual_seconds: float) -> Stall | None:
        """`usual_seconds` is how long the steps that are under way may take."""
        phases, latest = self._recorder.phases, self._sampler.latest
        marked_before, self._marked_at = self._marked_at, phases.marked_at
        if self._marked_at != marked_before or not self._expects_progress():
            self._stillness.restart()
            self._has_own_code |= latest is not None and latest.own is not None
            self._was_logged = False
            return None
        stall = self._stillness.review(usual_seconds, lambda: self._look(self._sampler.read_stack()))
        if stall is None or (self._is_pause(stall) and stall["seconds"] < GRACE_SECONDS + PAUSE_SECONDS):
            return None
        return stall

    def _expects_progress(self) -> bool:
        recorder = self._recorder
        planned = recorder.trainings.planned_steps()
        is_done = recorder.phases.state == "idle" or (planned and recorder.trainings.step_number() >= planned)
        trains_elsewhere = recorder.idle_reason is not None and recorder.last_step_ended_at is None
        is_profiling = perf_counter() < recorder.profiler.busy_until
        return capabilities.has("hangs") and not (is_done or trains_elsewhere or is_profiling)

    def _look(self, sample: StackSample | None) -> Look | None:
        recorder = self._recorder
        if sample is None or (sample.own is None and self._is_waiting_for_orders(sample)):
            return None
        collectives = {}
        with self._errors.guard("diagnosis"):
            collectives = collective_counts()
        return Look.at(recorder.phases.thread, sample, recorder.profiler.device.type != "cpu", collectives)

    def _is_waiting_for_orders(self, sample: StackSample) -> bool:
        """Of a thread in none of the user's code, such as that of a prompt, or of an actor that has yet to train."""
        if self._recorder.last_step_ended_at is None:
            return self._recorder.phases.current == "other" and sample.activity == RUNNING
        return self._has_own_code

    def _is_pause(self, stall: Stall) -> bool:
        """An evaluation that nobody named is over once the model is back in training mode."""
        phases = self._recorder.phases
        if phases.state not in STATE_PHASES or stall["activity"] == AWAITING_RANKS or "loader" in stall:
            return False
        return not (phases.state == "eval" and phases.current != "eval" and self._recorder.models.is_in_training_mode())

    def log(self, stall: Stall) -> None:
        if not self._names_lines or self._was_logged or len(self._logged) >= MAX_LOGGED:
            return
        if stall["activity"] == AWAITING_RANKS and self._recorder.last_step_ended_at is None:
            return  # as ranks do in any job where one prepares the data
        self._was_logged = True
        self._logged.add(stall["location"])
        phases = self._recorder.phases
        stack = stack_text(phases.thread, phases.current == "backward")
        doing = "has made no progress" if stall["activity"] == RUNNING else f"has been {stall['activity']}"
        self._errors.warn(
            f"stall {stall['location']}",
            f"rank {self._rank()} {doing.replace('_', ' ')} for {stall['seconds']:.0f} s. It is at:\n{stack}",
        )
