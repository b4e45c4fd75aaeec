"""Sums over the last minute's steps, or over whole steps of reinforcement learning, in bounded memory."""

from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field

from ..core.phases import COMPUTE_PHASES, INFERENCE_PHASES, PHASES
from ..core.records import Waits
from .phase_times import StepGroup
from .step_work import StepWork

WINDOW_SECONDS = 60.0
MIN_GRACE_SECONDS = 1.0
# A step begins a cycle if its rollout takes this long and this share of it, and few updates came before it.
MIN_ROLLOUT_SECONDS, MIN_ROLLOUT_SHARE, MAX_CYCLE_STEPS = 1.0, 0.25, 128


@dataclass(slots=True)
class WindowBucket:
    """The sums of the steps that ended within one second, or of several such buckets."""

    end: float = 0.0
    longest: float = 0.0
    begins_cycle: bool = False  # so it holds that one step alone
    steps: float = 0
    seconds: float = 0.0
    rollout_seconds: float = 0.0
    update_seconds: float = 0.0  # all but rollouts, other forwards without gradients, and checkpoints
    flops: float = 0.0
    padding_flops: float = 0.0
    recomputed_flops: float = 0.0
    attained_flops: float = 0.0  # of the steps that have an attainable MFU
    least_promised_flops: float = 0.0  # to a job that does those at that MFU
    tokens: float = 0.0
    samples: float = 0.0
    waits: Waits = field(default_factory=Waits)
    phase_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))

    @property
    def compute_seconds(self) -> float:
        return sum(self.phase_seconds[phase] for phase in COMPUTE_PHASES)


_TIMES = ("seconds", "rollout_seconds", "update_seconds")
_FLOPS = ("flops", "padding_flops", "recomputed_flops", "attained_flops", "least_promised_flops")
_ADDED = ("steps", *_TIMES, *_FLOPS, "tokens", "samples")


def _idle_rollout_seconds(group: StepGroup, compute_seconds: float) -> float:
    """A process idles while another engine makes a rollout, and then runs its model on that without gradients."""
    idle, scoring = group.idle_before_scoring, group.phase_seconds["eval"] + group.phase_seconds["reference"]
    return idle if idle > max(scoring + compute_seconds, MIN_ROLLOUT_SECONDS) else 0


def _is_long_rollout(seconds: float, step_seconds: float) -> bool:
    return seconds > max(MIN_ROLLOUT_SECONDS, MIN_ROLLOUT_SHARE * step_seconds)


class Window:
    """The steps from which the gauges are worked out.

    Reinforcement learning runs in cycles of one rollout and several updates. The window then holds as many steps as a
    whole number of cycles have, and at least one cycle, so that it always has its fair share of rollouts.
    """

    def __init__(self) -> None:
        self._seconds: deque[WindowBucket] = deque()
        self._last_cycle = self._this_cycle = 0  # their steps
        self._lacks_rollout = False  # that of the first cycle, which was in a step that is left out

    def clear(self) -> None:
        self._seconds.clear()
        self._last_cycle = self._this_cycle = 0

    def leave_out(self, group: StepGroup) -> None:
        """For a warm-up step, which may hold the rollout of the updates that follow it."""
        if not self._seconds and _is_long_rollout(group.phase_seconds["generate"], sum(group.durations)):
            self._lacks_rollout = True
            self._this_cycle = 0
        if self._lacks_rollout:
            self._this_cycle += len(group.durations)

    @property
    def has_only_updates(self) -> bool:
        """So a rate over it would read high."""
        return self._lacks_rollout and self._this_cycle <= MAX_CYCLE_STEPS

    @property
    def _cycle(self) -> int:
        """0 where there is none, or the next rollout is long overdue."""
        return max(self._last_cycle, self._this_cycle) if self._this_cycle <= 2 * self._last_cycle else 0

    def add(self, group: StepGroup, work: StepWork) -> None:
        phases, seconds = group.phase_seconds, sum(group.durations)
        compute_seconds = sum(phases[phase] for phase in COMPUTE_PHASES)
        idle_seconds = _idle_rollout_seconds(group, compute_seconds)
        rollout_seconds = phases["generate"] + idle_seconds
        if begins_cycle := _is_long_rollout(rollout_seconds, seconds):
            self._lacks_rollout = False
            self._last_cycle, self._this_cycle = self._this_cycle * (self._this_cycle <= MAX_CYCLE_STEPS), 0
        self._this_cycle += len(group.durations)

        sums = self._bucket_for(group.end, begins_cycle)
        sums.longest = max(sums.longest, *group.durations)
        sums.steps += len(group.durations)
        sums.seconds += seconds
        sums.rollout_seconds += rollout_seconds
        sums.update_seconds += seconds - idle_seconds - sum(phases[each] for each in (*INFERENCE_PHASES, "checkpoint"))
        sums.flops += work.flops or 0
        sums.padding_flops += work.padding_flops or 0
        sums.recomputed_flops += work.recomputed_flops or 0
        if work.flops and work.attainable_mfu:
            sums.attained_flops += work.flops
            sums.least_promised_flops += work.flops / work.attainable_mfu
        sums.tokens += work.tokens or 0
        sums.samples += work.samples or 0
        sums.waits.add(group.waits)
        for phase, spent in phases.items():
            sums.phase_seconds[phase] += spent

    def _bucket_for(self, end: float, begins_cycle: bool) -> WindowBucket:
        buckets = self._seconds
        if not buckets or begins_cycle or buckets[-1].begins_cycle or end // 1 != buckets[-1].end // 1:
            buckets.append(WindowBucket(end, begins_cycle=begins_cycle))
            # A cycle has no more buckets than steps, and the first rollout needs the steps before it too.
            while len(buckets) > 2 * MAX_CYCLE_STEPS and buckets[0].end <= end - WINDOW_SECONDS:
                buckets.popleft()
        buckets[-1].end = end
        return buckets[-1]

    def _since(self, start: float) -> Iterator[tuple[WindowBucket, float]]:
        """The buckets of the window, from the latest, each with the share of it that is inside."""
        steps = sum(sums.steps for sums in self._seconds if sums.end > start) or self._seconds[-1].steps
        if cycle := self._cycle:
            steps = max(1, steps // cycle) * cycle
        for sums in reversed(self._seconds):
            if steps <= 0:
                return
            yield sums, min(1, steps / sums.steps)
            steps -= sums.steps

    def total(self, idle_seconds: float, steps_in_flight: int) -> tuple[WindowBucket, float] | None:
        """The sums, and by how long the next step is overdue, `idle_seconds` after the host ended the last one."""
        if not self._seconds:
            return None
        start = self._seconds[-1].end - WINDOW_SECONDS
        grace = max(MIN_GRACE_SECONDS, (2 + steps_in_flight) * max(sums.longest for sums, _ in self._since(start)))
        overdue = max(0.0, idle_seconds - grace)
        kept, total = list(self._since(start + overdue)), WindowBucket()
        for name in _ADDED:
            setattr(total, name, sum(share * getattr(sums, name) for sums, share in kept))
        for sums, share in kept:
            total.waits.add(sums.waits, share)
        for phase in PHASES:
            total.phase_seconds[phase] = sum(share * sums.phase_seconds[phase] for sums, share in kept)
        return (total, overdue) if total.seconds > 0 else None
