"""Splitting wall time into phases, and steps into runs that can be accounted for together."""

from collections.abc import Iterator
from dataclasses import dataclass, field

from exporter.core.phases import COMPUTE_PHASES, PHASES
from exporter.core.records import LEAN, STEADY, WAIT_BEGINS, WAIT_ENDS, Mark, Step

SPAN_SECONDS = 1.0
_GAPS = ("other", "data")
_PLAIN_WORK = ("forward", "backward", "optimizer", "reference", "checkpoint")


@dataclass(slots=True)
class StepGroup:
    """Consecutive steps that differ only in their batches. Quick steps cost far less to price in bulk."""

    steps: list[Step] = field(default_factory=list)
    durations: list[float] = field(default_factory=list)
    end: float = 0.0
    phase_seconds: dict[str, float] = field(default_factory=lambda: dict.fromkeys(PHASES, 0.0))
    wait_seconds: float = 0.0


def _alike(one: Step, other: Step) -> bool:
    return (
        one[4] <= STEADY
        and other[4] <= STEADY
        and one[3] is other[3]
        and one[2] is other[2] is None
        and len(one[0]) == len(other[0]) == 1
        and one[0][0][0] is other[0][0][0]
    )


class PhaseTimeSplitter:
    def __init__(self) -> None:
        self._span = StepGroup()  # its times so far are those of a step that has not ended
        self._phase = "other"
        self._since: float | None = None
        self._step_began = 0.0
        self._waiting_since: float | None = None
        self._last_work = ""
        self._typical = dict.fromkeys(COMPUTE_PHASES, 0.0)  # seconds in the latest steps that were timed in full
        self._gaps = dict.fromkeys(_GAPS, 0.0)  # their seconds since `_last_work` began

    def spans(self, marks: list[Mark]) -> Iterator[StepGroup]:
        if marks and self._since is None:
            self._since = self._step_began = marks[0][0]
        ends = [(index, step) for index, (_, _, step) in enumerate(marks) if step is not None]
        begin, began_at = 0, self._step_began
        for number, (index, step) in enumerate(ends, 1):
            span, now = self._span, marks[index][0]
            span.steps.append(step)
            span.durations.append(now - self._step_began)
            span.end = self._step_began = now
            following = ends[number] if number < len(ends) else None
            if following is None or marks[following[0]][0] - began_at > SPAN_SECONDS or not _alike(step, following[1]):
                self._advance(marks[begin : index + 1])
                self._fill_in_lean_steps(span)
                begin, began_at, self._span = index + 1, now, StepGroup()
                yield span
        self._advance(marks[begin:])

    def _fill_in_lean_steps(self, span: StepGroup) -> None:
        """Their work was marked as "other". They are taken to have split it as the steps around them did."""
        seconds, lean = span.phase_seconds, [step[4] for step in span.steps].count(LEAN)
        if timed := len(span.steps) - lean:
            self._typical = {phase: seconds[phase] / timed for phase in COMPUTE_PHASES}
        if lean and (typical := sum(self._typical.values())):
            claimed = min(lean * typical, seconds["other"])
            seconds["other"] -= claimed
            for phase, part in self._typical.items():
                seconds[phase] += claimed * part / typical

    def _advance(self, marks: list[Mark]) -> None:
        seconds, current, since, last_work = self._span.phase_seconds, self._phase, self._since or 0.0, self._last_work
        other, data = self._gaps["other"], self._gaps["data"]
        for now, phase, step in marks:
            spent, since = now - since, now
            seconds[current] += spent
            if current == "other":
                other += spent
            elif current == "data":
                data += spent
            if phase in _GAPS:
                current = phase
            elif phase in _PLAIN_WORK:
                current = last_work = phase
                other = data = 0.0
            elif phase == WAIT_BEGINS:
                self._waiting_since = now
            elif phase == WAIT_ENDS:
                self._span.wait_seconds += now - (now if self._waiting_since is None else self._waiting_since)
                self._waiting_since = None
            else:
                # Fetching an evaluation batch is evaluation, and so is the time between two of its forwards.
                for gap, claimed in (("data", data * (phase == "eval")), ("other", other * (phase == last_work))):
                    seconds[gap] = max(0.0, seconds[gap] - claimed)
                    seconds[phase] += claimed
                current = last_work = phase
                other = data = 0.0
            if step is not None:
                other, data, last_work = 0.0, 0.0, ""
        self._phase, self._last_work, self._gaps = current, last_work, {"other": other, "data": data}
        self._since = since if marks else self._since
