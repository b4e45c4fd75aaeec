"""MFU over time, as a picture that needs no script."""

import math
from itertools import groupby, pairwise
from typing import Any

import pygal
from pygal.style import Style

from .summary import Summary

COLOURS = {"line": "#1f6feb", "drop": "#d1242f", "restart": "#8c959f"}
_UNITS = ((3 * 86400, 86400, "days"), (3 * 3600, 3600, "hours"), (180, 60, "minutes"), (0, 1, "seconds"))
Line = list[tuple[float, float]]


def _ticks(top: float, most: int) -> list[float]:
    """Round numbers from 0 on, that reach at least to `top`."""
    power = 10.0 ** math.floor(math.log10(top / most))
    step = next(size * power for size in (1, 2, 5, 10) if top / (size * power) <= most)
    return [index * step for index in range(math.ceil(top / step - 1e-9) + 1)]


def _without_scripts(root: Any) -> Any:
    for parent in list(root.iter()):
        for child in [child for child in parent if str(child.tag).endswith(("script", "title", "desc"))]:
            parent.remove(child)
    return root


def chart_of(summary: Summary, width: int, height: int) -> str:
    """An SVG with none of the user's text in it."""
    measure, start = "steps_per_second" if summary["mfu"] is None else "mfu", summary["launches"][0]["began"]
    points = [point for point in summary["history"] if point[measure] is not None]
    span = max([1e-3, *(each["ended"] - start for each in (*points, *summary["drops"]))])
    _, unit, unit_name = next(each for each in _UNITS if span >= each[0])
    levels = _ticks(1.05 * max((point[measure] for point in points), default=0) or 1, 5)

    def level(began: float, ended: float, value: float) -> Line:
        return [(max(0.0, began - start) / unit, value), (max(0.0, ended - start) / unit, value)]

    gaps = [(before["last_step"], after["began"]) for before, after in pairwise(summary["launches"])]
    drops = [(drop["began"], drop["ended"]) for drop in summary["drops"]]
    series = [("restart", level(*gap, levels[-1])) for gap in gaps if gap[0] < gap[1] and summary["restarts"]]
    series += [("drop", level(*drop, levels[-1])) for drop in drops]
    for _, own in groupby(points, lambda point: point["launch"]):
        series.append(("line", [xy for each in own for xy in level(each["began"], each["ended"], each[measure])]))
    style = Style(
        background="transparent",
        plot_background="transparent",
        foreground="#57606a",
        foreground_strong="#57606a",
        foreground_subtle="#afb8c1",
        guide_stroke_color="#d0d7de",
        major_guide_stroke_color="#d0d7de",
        font_family="system-ui, sans-serif",
        label_font_size=13,
        major_label_font_size=13,
        title_font_size=13,
        opacity=0.2,
        opacity_hover=0.2,
        stroke_opacity=1,
        colors=[COLOURS[kind] for kind, _ in series] or None,
    )
    chart = pygal.XY(
        style=style,
        width=width,
        height=height,
        margin=8,
        margin_right=16,
        js=[],
        show_legend=False,
        show_dots=False,
        disable_xml_declaration=True,
        range=(0, levels[-1]),
        xrange=(0, span / unit),
        x_title=f"{unit_name} since the first step",
        truncate_label=-1,
    )
    chart.x_labels = [{"value": x, "label": f"{x:g}"} for x in _ticks(span / unit, width // 70) if x <= span / unit]
    chart.y_labels = [{"value": y, "label": f"{100 * y:.6g}%" if measure == "mfu" else f"{y:.6g}"} for y in levels]
    for kind, line in series:
        chart.add(None, line, fill=kind != "line")
    chart.add_xml_filter(_without_scripts)
    return str(chart.render())
