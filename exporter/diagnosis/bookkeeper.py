"""Keeping a rank's ledger as it trains: of the last minutes, of its start-up, and of each whole run."""

from collections import deque
from collections.abc import Iterable
from time import perf_counter, time
from weakref import WeakKeyDictionary

from ..core.evidence import ComparedStep, Evidence, Recent
from ..core.ledger import MODEL_PARTS, Ledger, Sighting, by_part, folded, split, stored, summed
from ..core.records import IntervalRecord
from ..core.stall import COMPILING
from ..runtime.process_start import ledger_began
from .blocks import Block, total
from .pace import RECENT_BLOCKS, PaceHistory
from .run_samples import RunSamples
from .sampler import Look, StackSampler

RECENT_COMPARED_STEPS = 108
LEAST_OPEN_SECONDS = 10.0  # after which a step that has not ended is in the ledger, if it is also unusually long
SUM_EVERY_BLOCKS = 5  # once there are many
_OUTSIDE_STATES = ("starting", "idle")
_NO_FINDING = (*MODEL_PARTS, "optimizer", "waiting", "bubble", "generate", "reference", "encode")


def _sums(sightings: Iterable[tuple[Sighting, float]]) -> tuple[dict[str, float], dict[Sighting, float]]:
    """By phase, and by sighting."""
    phases: dict[str, float] = {}
    sums: dict[Sighting, float] = {}
    for sighting, seconds in sightings:
        phases[sighting.phase] = phases.get(sighting.phase, 0.0) + seconds
        sums[sighting] = sums.get(sighting, 0.0) + seconds
    return phases, sums


class Bookkeeper:
    """Joins the samples with the steps that they were taken in. Only the watcher's thread uses it."""

    def __init__(self, sampler: StackSampler, first_run: object) -> None:
        self.pace = PaceHistory()
        self.run = first_run  # that the latest step was of
        self.lost_share = 0.0  # of the recent ledger, in rows that need samples to be told apart
        self._sampler = sampler
        self._runs: WeakKeyDictionary[object, RunSamples] = WeakKeyDictionary({first_run: RunSamples()})
        self._first = self._runs[first_run]
        self._first.add([(Sighting("startup", "before_agent", None), max(0.0, time() - ledger_began()))])
        self._has_trained = False
        self._compared: deque[ComparedStep] = deque(maxlen=RECENT_COMPARED_STEPS)
        self._recent: tuple[Ledger, int] = {}, 0  # by line, and its steps
        self._blocks_unsummed = 0
        self._startup: Ledger = {}
        self._idle_at = 0.0

    def _outside(self, look: Look, part: str) -> tuple[Sighting, float]:
        stack = look.stack
        if look.state == "idle":
            return Sighting("between", stack.activity, None), look.seconds
        if stack.activity == COMPILING:
            detail = "compilation"
        elif look.step or look.phase != "other":
            detail = "first_step"
        else:
            detail = "imports" if stack.is_importing else "loading"
        location = None if detail == "first_step" and look.phase in MODEL_PARTS else self._sampler.location_of(stack)
        return Sighting(part, detail if part == "startup" else stack.activity, location), look.seconds

    def take(self, interval: IntervalRecord) -> bool:
        """Returns whether it completed a block."""
        if interval.begins_window and self._has_trained:
            self.pace, self._recent = PaceHistory(), ({}, 0)
            self._compared.clear()
            self._sampler.begin_training()
        self.run, self._has_trained = interval.run, True
        samples = self._runs.setdefault(interval.run, RunSamples())
        outside = "between" if samples.is_steady else "startup"
        if samples is not self._first and not samples.is_steady:  # its time begins with its first step
            self._sampler.drop_before_model(interval.steps_ended)
        uncounted = self._sampler.pop_before(interval.steps_ended - len(interval.step_seconds))
        samples.add(self._outside(look, outside) for look in uncounted)
        sightings = []
        for look in self._sampler.pop_before(interval.steps_ended):
            if (interval.warm_up and not samples.is_steady) or (
                look.state in _OUTSIDE_STATES and look.phase == "other"
            ):
                samples.add([self._outside(look, outside)])
            else:
                sightings.append((self._sampler.sighting_in(interval, look), look.seconds))
        samples.add(sightings)
        samples.hides_waits = interval.hides_waits
        if interval.warm_up:
            return False
        if not samples.is_steady and samples is self._first:
            self._startup = self._startup_so_far([])
        samples.is_steady = True
        samples.add_compared(interval.compared_steps)
        self._compared += interval.compared_steps
        is_complete = self.pace.add(Block.of(interval, sightings))
        self._blocks_unsummed += is_complete
        return is_complete

    def _startup_so_far(self, more: list[tuple[Sighting, float]]) -> Ledger:
        own = [each for each in (*self._first.sightings.items(), *more) if each[0].phase == "startup"]
        return folded(split(*_sums(own)))

    def sum_up(self, has_changed: bool) -> None:
        """`has_changed` is whether a slowdown has begun or ended."""
        pace = self.pace
        is_short = bool(pace.slow) or len(pace.healthy) <= RECENT_BLOCKS
        if has_changed or not pace.healthy or self._blocks_unsummed >= (1 if is_short else SUM_EVERY_BLOCKS):
            self._blocks_unsummed = 0
            block = total(pace.recent())
            self._recent = block.ledger(), block.steps
            parts = by_part(self._recent[0])
            self.lost_share = sum(n for part, n in parts.items() if part not in _NO_FINDING) / (
                sum(parts.values()) or 1
            )

    def evidence(self, last_step_ended_at: float | None, is_idle: bool) -> Evidence:
        samples, looks = self._runs.get(self.run) or RunSamples(), self._sampler.waiting
        since_last_step = [self._outside(look, "ending" if samples.is_steady else "startup") for look in looks]
        self._idle_at = time() if is_idle else self._idle_at
        evidence = Evidence(sampled=samples.stored(since_last_step), ledger_began=ledger_began(), idle_at=self._idle_at)
        if samples is self._first:
            evidence["startup"] = stored(self._startup or self._startup_so_far(since_last_step))
        ledger, steps = self._recent
        if ledger and last_step_ended_at is not None:
            usual_seconds = sum(ledger.values()) / steps
            if not is_idle and perf_counter() - last_step_ended_at > max(LEAST_OPEN_SECONDS, 3 * usual_seconds):
                unended = _sums((self._sampler.open_sighting(look), look.seconds) for look in looks)
                ledger = summed([*ledger.items(), *split(*unended).items()])
            rows = stored(folded(ledger, samples.hides_waits))
            evidence["recent"] = Recent(ledger=rows, steps=steps, compared_steps=list(self._compared))
        return evidence
