"""The terminal view of findings and profiles."""

from textwrap import TextWrapper
from typing import Any

from rich.console import Group, RenderableType
from rich.text import Text

from ..core.words import clean, cost_sentence, duration, percent, scaled, whereabouts
from .output import bars, ledger_bars, table

MAX_KERNEL_NAME, MAX_WIDTH, INDENT = 60, 100, " " * 6
TOP_MODULES = 12


def headline(finding: dict[str, Any]) -> Text:
    where = whereabouts(finding["ranks"], finding["location"])
    return Text.assemble(f"{finding['lost_ratio']:4.0%}  ", (finding["cause"].replace("_", " "), "bold"), clean(where))


def progress_line(progress: dict[str, Any] | None) -> list[Text]:
    if progress is None:
        return []
    step, planned, left = progress["step"], progress["planned_steps"], progress["seconds_left"]
    return [
        Text(
            f"step {step:,} of {planned:,} ({step / planned:.0%})" + (f", about {duration(left)} left" if left else "")
        )
    ]


def _finding(finding: dict[str, Any], width: int, of_what: str) -> list[RenderableType]:
    gain = f" A fix makes the run at most {most:.2f} times as fast." if (most := finding["speedup_at_most"]) else ""
    cost = cost_sentence(finding, of_what)
    wrap = TextWrapper(width, initial_indent=INDENT, subsequent_indent=INDENT, break_on_hyphens=False).fill
    return [
        headline(finding),
        Text(wrap(clean(finding["evidence"]) + cost), "dim"),
        Text(wrap(clean(finding["advice"]) + gain) + "\n"),
    ]


def _profile(result: dict[str, Any]) -> list[RenderableType]:
    seconds = result["device_seconds"]
    whole = sum(seconds.values())
    parts: list[RenderableType] = [
        bars(
            [(kind.replace("_", " "), each / whole) for kind, each in seconds.items()],
            clean(f"{whole:.3g} s of profile, on {result['device']}"),
        )
    ]
    if rate := result["matmul_flops_per_second"]:
        peak = result["peak_flops_per_second"]
        of_peak = f", {percent(rate / peak)} of the peak" if peak else ""
        parts.append(Text(f"While they run, matrix products reach {scaled(rate, 'FLOP/s')}{of_peak}."))
    rows = [
        (
            kernel["name"].removeprefix("void ").replace("at::native::", "")[:MAX_KERNEL_NAME],
            kernel["kind"].replace("_", " "),
            f"{kernel['seconds'] * 1000:.1f}",
            kernel["calls"],
            scaled(kernel["flops_per_second"]),
        )
        for kernel in result["kernels"]
    ]
    parts += [Text(), table(rows, "top kernels", "kind", "ms", "calls", "FLOP/s", figures_from=2)]
    modules = [
        (row["name"], row["type"], percent(row["seconds"] / whole), scaled(row["flops"]), percent(row["mfu"]))
        for row in result["modules"][:TOP_MODULES]
    ]
    if modules:
        parts += [Text(), table(modules, "top modules", "class", "time", "FLOPs", "MFU", figures_from=2)]
    return parts


def findings_and_notes(result: dict[str, Any], width: int) -> list[RenderableType]:
    of_what = "of what is left of this run" if result.get("progress") else "of this run"
    parts = [part for finding in result["findings"] for part in _finding(finding, min(width, MAX_WIDTH), of_what)]
    nothing = "No finding loses 5% of the time or more."
    if "dumps" in result:
        nothing = "The dumps do not prove a hang." if result["notes"] else "The dumps show no hang."
    parts = [Text("lost  cause", "bold"), *parts] if parts else [Text(nothing + "\n")]
    return parts + [Text(clean(note) + "\n", "yellow") for note in result["notes"]]


def render(result: dict[str, Any], width: int) -> Group:
    parts: list[RenderableType] = [*progress_line(result["progress"]), *findings_and_notes(result, width)]
    if result["ledger"]:
        parts += [ledger_bars(result["ledger"]), Text()]
    if result["device_seconds"]:
        parts += _profile(result)
    elif "dumps" not in result:
        parts.append(Text("For the kernels, run this on one of the job's hosts with --profile.", "dim"))
    parts += [Text(clean(f"Trace for Perfetto: {path}"), "dim") for path in result["traces"]]
    return Group(*parts, *(Text(clean(problem), "red") for problem in result["problems"]))
