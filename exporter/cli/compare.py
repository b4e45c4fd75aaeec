"""`mfu-exporter compare`."""

import math
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from ..core.words import clean
from .output import Json, console, print_json, table
from .summary import Html, read, summary_of, write_page

if TYPE_CHECKING:
    from rich.console import Group


def _latest_run(path: Path) -> dict[str, Any]:
    """The summary of that alone, since an earlier run in the same folder would hide a change."""
    from ..history.launches import launches_of, runs_of

    record = read(path)
    *earlier, latest = runs_of(launches_of(record.histories))
    if earlier:
        record.histories = [rank for launch in latest for rank in launch.ranks.values()]
        record.notes.append(f"It is the latest of {len(earlier) + 1} runs in {path}. The others are left out.")
    summary = summary_of(record)
    if not summary["mfu"] and summary["steps"] and summary["state"] != "failed":
        raise ValueError(f"{path} has no MFU to compare ({summary['unavailable'] or 'no FLOPs'})")
    return summary


def _render(result: dict[str, Any]) -> "Group":
    from rich.console import Group
    from rich.text import Text

    from ..history import compared

    modules = compared.module_rows(result)
    return Group(
        *(Text(clean(trouble), "bold red") for trouble in compared.troubles(result)),
        Text(clean(compared.verdict(result)), "bold"),
        Text(compared.noise(result) + "\n"),
        table(compared.figure_rows(result), "", "before", "after", figures_from=1),
        Text(),
        table((row.cells for row in compared.ledger_rows(result)), *compared.LEDGER_HEADINGS, figures_from=1),
        *((Text(), table(modules, *compared.MODULE_HEADINGS, figures_from=2)) if modules else ()),
    )


def compare(
    before: Annotated[Path, typer.Argument(help="The record of the run to compare with.")],
    after: Annotated[Path, typer.Argument(help="The record of the new run.")],
    fail_below: Annotated[
        float | None,
        typer.Option(
            help="Exit with 1 if the new run crashed or diverged, or if its MFU after warm-up, over the old run's, "
            "is under this ratio and the change is more than noise."
        ),
    ] = None,
    html: Html = None,
    as_json: Json = False,
) -> None:
    """Say what changed between two records, which part accounts for it, and whether it is more than noise.

    Example: mfu-exporter compare runs/main runs/branch --fail-below 0.95
    """
    from ..history import gate
    from ..history.comparison import compare

    if fail_below is not None and not (math.isfinite(fail_below) and 0 < fail_below <= 10):
        raise typer.BadParameter(f"it must be a ratio such as 0.95, not {fail_below:g}", param_hint="--fail-below")
    result = compare(_latest_run(before), _latest_run(after))
    result["reasons"] = gate.reasons_to_fail(result, fail_below)
    result["passed"] = None if fail_below is None else not result["reasons"]
    if fail_below is not None and gate.is_excused_by_noise(result, fail_below):
        excuse = f"The ratio of {result['steady_ratio']:.4f} is under {fail_below:g}, but within the noise."
        result["warnings"].append(f"{excuse} Longer runs would tell whether it is real.")
    if html is not None:
        from ..history.page import comparison_page_of

        write_page(html, comparison_page_of(result))
    if as_json:
        print_json(result)
    else:
        console().print(_render(result))
    for warning in result["warnings"]:
        print(f"warning: {clean(warning)}", file=sys.stderr)
    for reason in result["reasons"]:
        print(f"failed: {clean(reason)}", file=sys.stderr)
    if result["reasons"]:
        raise typer.Exit(1)
