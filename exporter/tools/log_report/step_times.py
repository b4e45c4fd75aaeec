"""The step times in a run's TensorBoard logs."""

import logging
import math
import re
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

DEFAULT_TAG = "train_step_timing in s"  # NeMo's
_OF_EVALUATION = re.compile(r"(?i)(?<![a-z])(val|valid|validation|eval|test|predict)(?![a-z])")  # may count its batches


class Stretch(NamedTuple):
    """Some steps in a row, of which only the mean time is known."""

    steps: int
    seconds_a_step: float


@dataclass(frozen=True)
class StepTimes:
    """In step order. Where a restart repeated a step, its later time counts."""

    stretches: list[Stretch]
    tag: str
    is_by_clock: bool  # from when the tag was logged, and not from its values

    @property
    def steps(self) -> int:
        return sum(each.steps for each in self.stretches)

    def settled_seconds(self) -> float:
        """The mean of the second half, by when a run has warmed up."""
        wanted = left = self.steps - self.steps // 2
        seconds = 0.0
        for stretch in reversed(self.stretches):
            taken = min(left, stretch.steps)
            seconds, left = seconds + taken * stretch.seconds_a_step, left - taken
        if not seconds / wanted > 1e-9:
            raise ValueError("the step times are zero")
        return seconds / wanted


class _Logged(NamedTuple):
    file: int
    wall_time: float
    step: int
    value: Any


def event_files(folder: Path) -> list[Path]:
    files = [folder] if folder.is_file() else sorted(path for path in folder.rglob("*tfevents*") if path.is_file())
    if not files:
        raise ValueError(f"{folder} holds no TensorBoard event file" if folder.exists() else f"{folder} does not exist")
    return files


def _scalars(files: list[Path], tag: str, advance: Callable[[int], None]) -> dict[str, list[_Logged]]:
    """The values of `tag`. Until that turns up, also when each other tag was logged."""
    try:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError as error:
        raise ValueError(
            "reading event files needs tensorboard: install mfu-exporter with its `report` extra"
        ) from error

    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    logged = defaultdict[str, list[_Logged]](list)
    for number, file in enumerate(files):
        try:
            for event in LegacyEventFileLoader(str(file)).Load():
                for own in event.summary.value:
                    value = None
                    if own.tag == tag:
                        value = make_ndarray(own.tensor).item() if own.HasField("tensor") else own.simple_value
                    elif tag in logged:
                        continue
                    logged[own.tag].append(_Logged(number, event.wall_time, event.step, value))
        except Exception as error:  # tensorboard's and protobuf's own, of no common kind
            raise ValueError(f"cannot read {file}: {error}") from error
        advance(1)
    return logged


def _by_value(tag: str, logged: list[_Logged]) -> StepTimes:
    latest = {each.step: each.value for each in sorted(logged, key=lambda each: each.wall_time)}
    for step, seconds in latest.items():
        if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
            raise ValueError(f"step {step} of the tag {tag!r} is {seconds!r}, which is not a time")
    return StepTimes([Stretch(1, seconds) for _, seconds in sorted(latest.items())], tag, False)


def _by_clock(logged: dict[str, list[_Logged]]) -> StepTimes | None:
    """By the training tag that was logged at the most steps. Time between two files is a restart, and is left out."""

    def merit(tag: str) -> tuple[bool, int, int]:
        """Of two that are logged as often, the one with larger steps is plotted against samples or tokens."""
        steps = {each.step for each in logged[tag]}
        return not _OF_EVALUATION.search(tag), len(steps), -max(steps)

    if not logged:
        return None
    events = logged[tag := max(logged, key=merit)]
    firsts = events[:1] + [now for last, now in pairwise(events) if (last.file, last.step) != (now.file, now.step)]
    kept: list[tuple[int, Stretch]] = []  # each with its last step
    for last, now in sorted(pairwise(firsts), key=lambda pair: pair[1].wall_time):
        steps, seconds = now.step - last.step, now.wall_time - last.wall_time
        if last.file == now.file and steps > 0 and 0 <= seconds < math.inf:
            while kept and kept[-1][0] > last.step:  # a restart, or a new run, went back before these
                kept.pop()
            kept.append((now.step, Stretch(steps, seconds / steps)))
    return StepTimes([stretch for _, stretch in kept], tag, True) if kept else None


def step_times(files: list[Path], tag: str | None, advance: Callable[[int], None]) -> StepTimes:
    """From the values of `tag`. With none, from NeMo's tag, or else from the events' own clock."""
    wanted = DEFAULT_TAG if tag is None else tag
    logged = _scalars(files, wanted, advance)
    if wanted in logged:
        return _by_value(wanted, logged[wanted])
    if tag is not None:
        raise ValueError(f"the logs have no tag {tag!r}; choose from: {', '.join(sorted(logged)[:20]) or 'none'}")
    if (times := _by_clock(logged)) is None:
        raise ValueError("the logs give no step time: no file of them has a scalar at two different steps")
    return times
