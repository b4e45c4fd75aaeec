"""Figures, names and users' text, as people are shown them."""

from collections.abc import Mapping
from itertools import groupby
from typing import Any

from .attainable import LIMITS, REASONS, Attainable
from .parts import PARTS, REST, STARTUP_TITLES

MAX_RANK_RANGES = 6
LEAST_SHOWN, LEAST_OUTSIDE = 0.0005, 0.015  # of the training, and of all the time for a row outside the steps
LEDGER_HEADING = "where the time went"
# Of the parts of a tally, whose `communication` is every wait for other ranks.
PART_NAMES = {name: part.title for name, part in PARTS.items()} | {"communication": PARTS["waiting"].title}


def clean(text: str) -> str:
    return "".join(letter if letter.isprintable() else ascii(letter)[1:-1] for letter in text)


def scaled(value: float | None, unit: str = "") -> str:
    if value is None:
        return "-"
    power = next((power for power in range(8, 0, -1) if abs(value) >= 1000**power), 0)
    return f"{value / 1000**power:.4g} {' kMGTPEZY'[power].strip()}{unit}".strip()


def percent(value: float | None) -> str:
    return "-" if value is None else f"{value:.1%}"


def fine_percent(share: float) -> str:
    """With two digits, however small it is."""
    return percent(share) if share >= 0.01 else f"{100 * share:.2g}%"


def duration(seconds: float) -> str:
    """As in "4.2 s", "5 min 3 s" or "27 h 10 min"."""
    if seconds < 59.5:
        return f"{seconds:.{2 if seconds < 1 else 1 if seconds < 10 else 0}f} s"
    if seconds < 3599.5:
        return "{} min {} s".format(*divmod(round(seconds), 60)).removesuffix(" 0 s")
    return "{:,} h {} min".format(*divmod(round(seconds / 60), 60)).removesuffix(" 0 min")


def how_counted(info: Mapping[str, str]) -> str:
    """From the labels of `training_info`."""
    convention, flops, peak = (info.get(label) or "-" for label in ("convention", "flops_source", "peak_source"))
    return f"{convention} convention, FLOPs: {flops}, peak: {peak}"


def of_attainable(attainable: Attainable | None) -> str:
    """To follow an MFU, as in " of an attainable 52.0%"."""
    return f" of an attainable {fine_percent(attainable['mfu'])}" if attainable and attainable["mfu"] else ""


def attainable_remarks(attainable: Attainable | None) -> list[str]:
    """Sentences on why it is absent or low, and on a device that was not timed itself."""
    if attainable is None:
        return []
    if (reason := REASONS.get(attainable["unavailable"] or "")) is not None:
        return [f"There is no attainable MFU, since {reason}."]
    remarks = []
    if (limit := LIMITS.get(attainable["limit"] or "")) is not None:
        remarks.append(f"The attainable MFU is low mostly because {limit}.")
    if (source := attainable["source"] or "").startswith("scaled"):
        remarks.append(f"This device's speeds are {source}.")
    return remarks


def run_title(run: str, info: Mapping[str, str]) -> str:
    model = info.get("model")
    return f"run {run}" + f" ({model})" * bool(model)


def rank_list(numbers: list[int]) -> str:
    """As in "ranks 0-3, 7"."""
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda each: each[1] - each[0])]
    ranges = [f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs]
    shown = ranges[:MAX_RANK_RANGES] + ["..."] * (len(ranges) > MAX_RANK_RANGES)
    return f"rank{'s' * (len(numbers) > 1)} {', '.join(shown)}"


def whereabouts(ranks: list[int] | None, location: str | None) -> str:
    """To follow a cause, as in " on rank 1, at train.py:88 upload"."""
    return (f" on {rank_list(ranks)}" if ranks else "") + (f", at {location}" if location else "")


def row_title(row: Mapping[str, Any]) -> str:
    """Of a row of a ledger, as JSON has it."""
    title = PARTS[row["part"]].title
    if row["detail"] in STARTUP_TITLES:
        title += f": {STARTUP_TITLES[row['detail']]}"
    elif row["detail"] == REST:
        title += " beyond the attainable"
    if row["location"] is None:
        return title
    return str(row["location"]) if row["part"] == "other" else f"{title}, at {row['location']}"


def shown_rows(rows: list[dict[str, Any]]) -> list[tuple[str, float | None, float]]:
    """The title, share and seconds of each row that is large enough to see."""
    whole = sum(row["seconds"] for row in rows)
    large = (row for row in rows if (row["share"] or 0) >= LEAST_SHOWN or row["seconds"] >= LEAST_OUTSIDE * whole)
    return [(row_title(row), row["share"], row["seconds"]) for row in large]


def cost_sentence(finding: Mapping[str, Any], of_what: str) -> str:
    """To follow the evidence, unless that is already a time."""
    if not finding.get("lost_seconds") or finding["cause"] in ("startup", "ending", "restarts"):
        return ""
    return f" That is {duration(finding['lost_seconds'])} {of_what}."
