"""MFU over time, as the lines and labels of a picture. `page.html` writes them as an SVG."""

import math
from dataclasses import dataclass
from itertools import groupby, pairwise

from .summary import Summary

COLOURS = {"line": "#1f6feb", "drop": "#d1242f", "restart": "#8c959f"}
_UNITS = ((3 * 86400, 86400, "days"), (3 * 3600, 3600, "hours"), (180, 60, "minutes"), (0, 1, "seconds"))
# Around the plot, in pixels. The left one grows with the labels.
_TOP, _RIGHT, _BOTTOM, _LETTER_WIDTH, _LABEL_GAP = 12, 20, 46, 8, 8


@dataclass(frozen=True)
class Chart:
    """A picture in pixels from its top left corner. None of its text is the user's."""

    width: int
    height: int
    left: float  # the four edges of the plot
    right: float
    top: float
    bottom: float
    times: list[tuple[float, str]]  # the x and the label of each tick
    levels: list[tuple[float, str]]  # the same for y
    time_title: str
    bands: list[tuple[str, float, float]]  # the kind, left edge and width of each restart and drop
    lines: list[list[tuple[float, float]]]  # one for each launch


def _ticks(top: float, most: int) -> list[float]:
    """Round numbers from 0 on, that reach at least to `top`."""
    power = 10.0 ** math.floor(math.log10(top / most))
    step = next(size * power for size in (1, 2, 5, 10) if top / (size * power) <= most)
    return [index * step for index in range(math.ceil(top / step - 1e-9) + 1)]


def _spans(summary: Summary) -> list[tuple[str, float, float]]:
    """The kind, beginning and end of each restart and drop."""
    gaps = [(before["last_step"], after["began"]) for before, after in pairwise(summary["launches"])]
    restarts = [("restart", began, ended) for began, ended in gaps if began < ended and summary["restarts"]]
    return restarts + [("drop", drop["began"], drop["ended"]) for drop in summary["drops"]]


def chart_of(summary: Summary, width: int, height: int) -> Chart:
    measure = "steps_per_second" if summary["mfu"] is None else "mfu"
    start = summary["launches"][0]["began"]
    points = [point for point in summary["history"] if point[measure] is not None]
    span = max([1e-3, *(each["ended"] - start for each in (*points, *summary["drops"]))])
    _, unit, unit_name = next(each for each in _UNITS if span >= each[0])
    levels = _ticks(1.05 * max((point[measure] for point in points), default=0) or 1, 5)
    labels = [f"{100 * level:.6g}%" if measure == "mfu" else f"{level:.6g}" for level in levels]
    left = _LABEL_GAP + _LETTER_WIDTH * (1 + max(map(len, labels)))
    right, bottom = width - _RIGHT, height - _BOTTOM

    def x_of(moment: float) -> float:
        return round(left + (right - left) * min(1.0, max(0.0, moment - start) / span), 1)

    def y_of(value: float) -> float:
        return round(bottom - (bottom - _TOP) * value / levels[-1], 1)

    times = [tick for tick in _ticks(span / unit, width // 70) if tick <= span / unit]
    return Chart(
        width,
        height,
        left,
        right,
        _TOP,
        bottom,
        times=[(x_of(start + tick * unit), f"{tick:g}") for tick in times],
        levels=list(zip(map(y_of, levels), labels, strict=True)),
        time_title=f"{unit_name} since the first step",
        bands=[(kind, x_of(began), max(1.0, x_of(ended) - x_of(began))) for kind, began, ended in _spans(summary)],
        lines=[
            [(x_of(point[edge]), y_of(point[measure])) for point in own for edge in ("began", "ended")]
            for _, own in groupby(points, lambda point: point["launch"])
        ],
    )
