"""A comparison in words, which the terminal and the page share."""

from typing import Any, NamedTuple

from ..core.words import LEAST_SHOWN, LEDGER_HEADING, duration, percent, row_title, scaled

LEDGER_HEADINGS = (LEDGER_HEADING, "before", "after", "points of MFU")
MODULE_HEADINGS = ("module", "class", "ms before", "ms after", "change")
MOST_MODULES, LEAST_MODULE_CHANGE = 8, 0.01  # of the time of all the modules


class LedgerRow(NamedTuple):
    """One row of both ledgers."""

    cells: tuple[str, str, str, str]  # under `LEDGER_HEADINGS`
    shares: list[float] | None


def troubles(result: dict[str, Any]) -> list[str]:
    runs = {"first": result["before"], "second": result["after"]}
    return [f"The {name} run {run['trouble']}." for name, run in runs.items() if run["trouble"]]


def verdict(result: dict[str, Any]) -> str:
    if result["ratio"] is None:
        return "There are no two MFUs to compare."
    change = f"MFU went from {percent(result['before']['mfu'])} to {percent(result['after']['mfu'])}"
    change += f", a ratio of {result['ratio']:.3f}."
    if result["largest_part"] is None:
        return change
    if result["largest_part"] == "warm_up":
        return f"{change} The largest part of that is the warm-up."
    sign = 1 if result["ratio"] > 1 else -1
    row = max(
        (each for each in result["ledger"] if each["shares"]), key=lambda each: sign * each["mfu_gained"], default=None
    )
    return change if row is None else f"{change} The largest part of that is {row_title(row)}."


def noise(result: dict[str, Any]) -> str:
    if result["noise"] is None:
        return "The runs are too short to tell their noise."
    relation = "more than" if result["exceeds_noise"] else "within"
    change = f"{result['steady_ratio'] - 1:+.1%}"
    return f"After warm-up the change is {change}, which is {relation} the runs' own noise of {result['noise']:.1%}."


def _column(figures: dict[str, Any]) -> dict[str, str]:
    return {
        "MFU": percent(figures["mfu"]),
        "after warm-up": percent(figures["steady_mfu"]),
        "step": "-" if figures["step_seconds"] is None else f"{figures['step_seconds']:.3g} s",
        "tokens/s": scaled(figures["tokens_per_second"]),
        "steps": f"{figures['steps']:,}",
        "training": duration(figures["training_seconds"]),
    }


def figure_rows(result: dict[str, Any]) -> list[tuple[object, ...]]:
    before, after = _column(result["before"]), _column(result["after"])
    rows: list[tuple[object, ...]] = [(name, before[name], after[name]) for name in before]
    return rows + [
        (name, *("-" if each is None else each for each in pair)) for name, pair in result["changes"].items()
    ]


def ledger_rows(result: dict[str, Any]) -> list[LedgerRow]:
    """The rows outside the steps give their time in place of a share."""
    rows = []
    for row in result["ledger"]:
        if (shares := row["shares"]) is None:
            before, after = map(duration, row["seconds"])
            if max(row["seconds"]) >= 1:
                rows.append(LedgerRow((row_title(row), before, after, ""), None))
        elif max(shares) >= LEAST_SHOWN:
            before, after = map(percent, shares)
            rows.append(
                LedgerRow((row_title(row), before, after, f"{round(100 * row['mfu_gained'], 2) + 0.0:+.2f}"), shares)
            )
    return rows


def module_rows(result: dict[str, Any]) -> list[tuple[str, ...]]:
    """Under `MODULE_HEADINGS`, those that changed most. Times are of one forward and backward of the model."""
    whole = max(sum(row["seconds"][side] for row in result["modules"]) for side in (0, 1))
    rows: list[tuple[str, ...]] = []
    for row in result["modules"][:MOST_MODULES]:
        before, after = (1000 * seconds for seconds in row["seconds"])
        if abs(after - before) >= 1000 * LEAST_MODULE_CHANGE * whole:
            rows.append((row["name"], row["type"], f"{before:.1f}", f"{after:.1f}", f"{after - before:+.1f}"))
    return rows
