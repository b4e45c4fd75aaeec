"""MFU and the loss over time, as the lines and labels of pictures. `page.html` writes each as an SVG."""

import math
from dataclasses import dataclass
from itertools import groupby, pairwise
from statistics import median

from .summary import Summary

COLOURS = {"line": "#1f6feb", "drop": "#d1242f", "restart": "#8c959f", "not_finite": "#8250df"}
LOSS_REACH = 10  # times the first or the usual loss. A larger one is drawn at the edge, or it would flatten the rest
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
    bands: list[tuple[str, float, float]]  # the kind, left edge and width of each marked time
    lines: list[list[tuple[float, float]]]  # one for each launch, unless a loss that is not finite breaks it


_Span = tuple[str, float, float]  # a kind, a beginning and an end
_Line = list[tuple[float, float]]  # moments and values


def _ticks(bottom: float, top: float, most: int) -> list[float]:
    """Round numbers that reach at least from `bottom` to `top`."""
    power = 10.0 ** math.floor(math.log10((top - bottom) / most))
    step = next(size * power for size in (1, 2, 5, 10, 20) if (top - bottom) / (size * power) <= most)
    return [index * step for index in range(math.floor(bottom / step), math.ceil(top / step - 1e-9) + 1)]


def _restarts(summary: Summary) -> list[_Span]:
    pairs = pairwise(summary["launches"])
    gaps = [(before["last_step"], after["began"]) for before, after in pairs if after["is_restart"]]
    return [("restart", began, ended) for began, ended in gaps if began < ended]


def not_finite_spans(summary: Summary) -> list[_Span]:
    """A divergence may have no step to show for it, since a gradient scaler skips those."""
    bad = [(point["began"], point["ended"]) for point in summary["history"] if point["loss_is_finite"] is False]
    bad += [(each["divergence"]["noticed"], each["last_written"]) for each in summary["launches"] if each["divergence"]]
    spans: list[_Span] = []
    for began, ended in sorted(bad):
        if spans and began <= spans[-1][2]:
            spans[-1] = "not_finite", spans[-1][1], max(ended, spans[-1][2])
        else:
            spans.append(("not_finite", began, ended))
    return spans


def pace_chart(summary: Summary, width: int, height: int) -> Chart:
    measure = "steps_per_second" if summary["mfu"] is None else "mfu"
    points = [point for point in summary["history"] if point[measure] is not None]
    lines = [
        [(point[edge], point[measure]) for point in own for edge in ("began", "ended")]
        for _, own in groupby(points, lambda point: point["launch"])
    ]
    ticks = _ticks(0, 1.05 * max((point[measure] for point in points), default=0) or 1, 5)
    levels = {tick: f"{100 * tick:.6g}%" if measure == "mfu" else f"{tick:.6g}" for tick in ticks}
    drops = [("drop", drop["began"], drop["ended"]) for drop in summary["drops"]]
    return _chart(summary, width, height, lines, levels, _restarts(summary) + drops)


def loss_chart(summary: Summary, width: int, height: int) -> Chart:
    points = [point for point in summary["history"] if point["loss_is_finite"] is not None]
    lines = []
    for (_, is_finite), run in groupby(points, lambda point: (point["launch"], point["loss_is_finite"])):
        if is_finite:
            own = list(run)
            lines.append([(own[0]["began"], own[0]["loss"]), *((point["ended"], point["loss"]) for point in own)])
    losses = [loss for line in lines for _, loss in line] or [1.0]
    reach = LOSS_REACH * max(abs(losses[0]), median(map(abs, losses))) or math.inf
    low, high = max(-reach, min(0, *losses)), min(reach, max(0, *losses))
    levels = {tick: f"{tick:.6g}" for tick in _ticks(low, high if high - low > 1e-30 else 1, 5)}
    return _chart(summary, width, height, lines, levels, _restarts(summary) + not_finite_spans(summary))


def _chart(
    summary: Summary, width: int, height: int, lines: list[_Line], levels: dict[float, str], spans: list[_Span]
) -> Chart:
    """All the charts of a summary cover the same time."""
    start = summary["launches"][0]["began"]
    ends = [each["ended"] for each in (*summary["history"], *summary["drops"])]
    ends += [ended for _, _, ended in not_finite_spans(summary)]
    span = max([1e-3, *(ended - start for ended in ends)])
    _, unit, unit_name = next(each for each in _UNITS if span >= each[0])
    left = _LABEL_GAP + _LETTER_WIDTH * (1 + max(map(len, levels.values())))
    right, bottom = width - _RIGHT, height - _BOTTOM
    low, high = min(levels), max(levels)

    def x_of(moment: float) -> float:
        return round(left + (right - left) * min(1.0, max(0.0, moment - start) / span), 1)

    def y_of(value: float) -> float:
        return round(bottom - (bottom - _TOP) * min(1.0, max(0.0, value - low) / (high - low)), 1)

    times = [tick for tick in _ticks(0, span / unit, width // 70) if tick <= span / unit]
    return Chart(
        width,
        height,
        left,
        right,
        _TOP,
        bottom,
        times=[(x_of(start + tick * unit), f"{tick:g}") for tick in times],
        levels=[(y_of(level), label) for level, label in levels.items()],
        time_title=f"{unit_name} since the first step",
        bands=[(kind, x_of(began), max(1.0, x_of(ended) - x_of(began))) for kind, began, ended in spans],
        lines=[[(x_of(moment), y_of(value)) for moment, value in line] for line in lines],
    )
