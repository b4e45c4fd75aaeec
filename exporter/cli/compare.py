"""`mfu-exporter compare`."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.words import PART_NAMES, clean, duration, percent, scaled
from .output import Json, console, print_json, table
from .summary import read, summary_of

if TYPE_CHECKING:
    from rich.console import Group

LEAST_POINTS = 0.0005


def _with_mfu(path: Path) -> dict[str, Any]:
    summary = summary_of(read(path))
    if not summary["mfu"]:
        raise ValueError(f"{path} has no MFU to compare ({summary['unavailable'] or 'no FLOPs'})")
    return summary


def _verdict(result: dict[str, Any]) -> str:
    change = f"MFU went from {percent(result['before']['mfu'])} to {percent(result['after']['mfu'])}"
    part = result["largest_part"]
    return f"{change}, a ratio of {result['ratio']:.3f}." + (
        f" The largest part of that is {PART_NAMES.get(part, part)}." if part else ""
    )


def _noise(result: dict[str, Any]) -> str:
    if result["noise"] is None:
        return "The runs are too short to tell their noise."
    relation = "more than" if result["exceeds_noise"] else "within"
    change = f"{result['steady_ratio'] - 1:+.1%}"
    return f"After warm-up the change is {change}, which is {relation} the runs' own noise of {result['noise']:.1%}."


def _column(figures: dict[str, Any]) -> dict[str, str]:
    return {
        "MFU": percent(figures["mfu"]),
        "after warm-up": percent(figures["steady_mfu"]),
        "step": f"{figures['step_seconds']:.3g} s",
        "tokens/s": scaled(figures["tokens_per_second"]),
        "steps": f"{figures['steps']:,}",
        "training": duration(figures["training_seconds"]),
    }


def _render(result: dict[str, Any]) -> "Group":
    from rich.console import Group
    from rich.text import Text

    before, after = _column(result["before"]), _column(result["after"])
    rows: list[tuple[object, ...]] = [(name, before[name], after[name]) for name in before]
    rows += [(name, *("-" if each is None else each for each in pair)) for name, pair in result["changes"].items()]
    least = min(LEAST_POINTS, 0.01 * result["before"]["mfu"])
    parts = [(PART_NAMES.get(name, name), f"{100 * n:+.2f}") for name, n in result["parts"].items() if abs(n) >= least]
    return Group(
        Text(_verdict(result), "bold"),
        Text(_noise(result) + "\n"),
        table(rows, "", "before", "after", figures_from=1),
        Text(),
        table(parts, "part", "points of MFU", figures_from=1) if parts else Text("No part has changed."),
    )


def compare(
    before: Annotated[Path, typer.Argument(help="The record of the run to compare with.")],
    after: Annotated[Path, typer.Argument(help="The record of the new run.")],
    fail_below: Annotated[
        float | None, typer.Option(help="Exit with 1 if MFU after, over MFU before, is under this ratio.")
    ] = None,
    as_json: Json = False,
) -> None:
    """Say what changed between two records, which part accounts for it, and whether it is more than noise.

    Example: mfu-exporter compare runs/main runs/branch --fail-below 0.95
    """
    from ..history.comparison import compare

    if fail_below is not None and not (math.isfinite(fail_below) and 0 < fail_below <= 10):
        raise typer.BadParameter(f"it must be a ratio such as 0.95, not {fail_below:g}", param_hint="--fail-below")
    result = compare(_with_mfu(before), _with_mfu(after))
    result["passed"] = None if fail_below is None else result["ratio"] >= fail_below
    if as_json:
        print_json(result)
    else:
        console().print(_render(result))
    for warning in result["warnings"]:
        print(f"warning: {clean(warning)}", file=sys.stderr)
    if result["passed"] is False:
        print(f"failed: the ratio of {result['ratio']:.4f} is under {fail_below:g}", file=sys.stderr)
        raise typer.Exit(1)
