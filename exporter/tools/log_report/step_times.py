"""The step times in a run's TensorBoard logs."""

import logging
import math
from collections.abc import Callable
from pathlib import Path


def event_files(folder: Path) -> list[Path]:
    files = [folder] if folder.is_file() else sorted(path for path in folder.rglob("*tfevents*") if path.is_file())
    if not files:
        raise ValueError(f"{folder} holds no TensorBoard event file" if folder.exists() else f"{folder} does not exist")
    return files


def step_times(files: list[Path], tag: str, advance: Callable[[int], None]) -> list[float]:
    """In step order. Where a restart repeated a step, its later time counts."""
    try:
        from tensorboard.backend.event_processing.event_file_loader import LegacyEventFileLoader
        from tensorboard.util.tensor_util import make_ndarray
    except ImportError as error:
        raise ValueError(
            "reading event files needs tensorboard: install mfu-exporter with its `report` extra"
        ) from error

    logging.getLogger("tensorboard").setLevel(logging.ERROR)
    latest: dict[int, tuple[float, float]] = {}
    tags = set()
    for file in files:
        for event in LegacyEventFileLoader(str(file)).Load():
            for value in event.summary.value:
                tags.add(value.tag)
                if value.tag == tag and event.wall_time >= latest.get(event.step, (-math.inf, 0))[0]:
                    seconds = make_ndarray(value.tensor).item() if value.HasField("tensor") else value.simple_value
                    latest[event.step] = event.wall_time, seconds
        advance(1)
    if not latest:
        raise ValueError(
            f"the logs have no tag {tag!r}; choose with --tag from: {', '.join(sorted(tags)[:20]) or 'none'}"
        )
    for step, (_, seconds) in latest.items():
        if not isinstance(seconds, int | float) or not 0 <= seconds < math.inf:
            raise ValueError(f"step {step} of the tag {tag!r} is {seconds!r}, which is not a time")
    return [seconds for _, (_, seconds) in sorted(latest.items())]


def settled_step_seconds(times: list[float]) -> float:
    """The mean of the second half, by when a run has warmed up."""
    settled = times[len(times) // 2 :]
    if not any(settled):
        raise ValueError("the step times are zero")
    return sum(settled) / len(settled)
