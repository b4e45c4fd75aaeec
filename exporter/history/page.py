"""A summary or a comparison as one page, which holds no script and loads nothing."""

import time
from pathlib import Path
from typing import Any

import jinja2

from ..core import words
from . import chart, compared, sentences
from .summary import Summary

MAX_RANK_ROWS, MAX_LAUNCH_ROWS = 32, 12
CHART_SIZES = {"wide": (860, 250), "narrow": (350, 220)}


def _ranks(summary: Summary) -> list[dict[str, Any]]:
    """Of many, those that wait least for the others, since the slow ones are among them."""
    ranks = sorted(summary["by_rank"], key=lambda rank: rank["wait_share"] or 0)[:MAX_RANK_ROWS]
    return sorted(ranks, key=lambda rank: rank["rank"])


def _printable(value: object) -> object:
    return words.clean(value) if type(value) is str else value


def _render(name: str, **values: object) -> str:
    environment = jinja2.Environment(
        loader=jinja2.FileSystemLoader(Path(__file__).parent),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_printable,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"percent": words.percent, "scaled": words.scaled, "duration": words.duration}
    environment.filters["date"] = lambda seconds: time.strftime("%Y-%m-%d %H:%M:%S UTC", time.gmtime(seconds))
    return environment.get_template(name).render(words=words, colours=chart.COLOURS, **values)


def comparison_page_of(result: dict[str, Any]) -> str:
    return _render("comparison.html", result=result, say=compared)


def page_of(summary: Summary) -> str:
    return _render(
        "page.html",
        job=summary,
        say=sentences,
        ranks=_ranks(summary),
        launches=summary["launches"][-MAX_LAUNCH_ROWS:],
        pace_charts={name: chart.pace_chart(summary, *size) for name, size in CHART_SIZES.items()},
        loss_charts={name: chart.loss_chart(summary, *size) for name, size in CHART_SIZES.items()},
        was_not_finite=bool(chart.not_finite_spans(summary)),
    )
