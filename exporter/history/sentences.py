"""A summary in words, which the end of a run, the terminal and the page all share."""

import time
from typing import Any

from ..core.words import PART_NAMES, duration, fine_percent, how_counted, of_attainable, run_title, scaled, whereabouts
from .summary import Summary

DROP_HEADINGS = ("drop after", "lasted", "lost", "cause")
LEAST_APART = 0.02  # of the MFU, for another one to be worth giving


def counted(count: int, thing: str) -> str:
    return f"{count:,} {thing}{'s' * (count != 1)}"


def title(summary: Summary) -> str:
    return run_title(summary["run"], summary["info"])


def fate(summary: Summary) -> str:
    if summary["verdict"]["kind"] == "running":
        written_at = summary["launches"][-1]["last_written"]
        return f"is running, or was {duration(max(0.0, time.time() - written_at))} ago"
    return str(summary["verdict"]["text"])


def unlisted_verdict(summary: Summary) -> list[str]:
    """For an end that is neither good nor a finding, such as a cancellation."""
    end = summary["verdict"]
    if end["kind"] not in ("killed", "stopped") or any(each["cause"] == "killed" for each in summary["findings"]):
        return []
    return [f"The run {end['text']}. {end['evidence']}".strip()]


def verdict(summary: Summary) -> str:
    if (mfu := summary["mfu"]) is None:
        return f"MFU is absent ({summary['unavailable']})"
    others = {"after warm-up": summary["steady_mfu"], "counting restarts": summary["mfu_with_restarts"]}
    apart = [
        f"{fine_percent(each)} {when}" for when, each in others.items() if each and abs(each - mfu) > LEAST_APART * mfu
    ]
    return ", ".join([f"MFU {fine_percent(mfu)}{of_attainable(summary['attainable'])}", *apart])


def method(summary: Summary) -> str:
    peak, device = summary["peak_flops_per_second"], summary["info"].get("device") or "an unknown device"
    return f"{how_counted(summary['info'])}, {scaled(peak, 'FLOP/s') + ' on ' if peak else ''}{device}"


def gpu_hours(summary: Summary) -> str:
    hours = summary["gpu_hours"]
    return f"{hours:.2g}" if hours < 10 else f"{hours:,.0f}"


def totals(summary: Summary) -> str:
    work = [f"{summary[name]:,.0f} {name}" for name in ("tokens", "samples") if summary[name]][:1]
    parts = [counted(summary["steps"], "step"), *work, f"{duration(summary['training_seconds'])} of training"]
    parts.append(f"{gpu_hours(summary)} GPU-hours")
    if summary["restarts"]:
        parts.append(f"{duration(summary['restart_seconds'])} lost to {counted(summary['restarts'], 'restart')}")
    return ", ".join(parts)


def culprit(finding: dict[str, Any]) -> str:
    """Of a finding, or of a drop."""
    if finding["cause"] is None:
        return f"more time in {PART_NAMES.get(finding['part'], finding['part'])}"
    return str(finding["cause"]).replace("_", " ") + whereabouts(finding["ranks"], finding["location"])


def cost(finding: dict[str, Any]) -> str:
    lost = finding["lost_ratio"]
    return f"{culprit(finding)} ({lost:.0%} of the time)" if 0 < lost < 1 else culprit(finding)


def top_finding(summary: Summary) -> str:
    for finding in summary["findings"]:
        return f"{cost(finding)}. {finding['advice']}"
    return "no finding loses 5% of the time or more."


def drop_row(drop: dict[str, Any], summary: Summary) -> tuple[str, ...]:
    """Under `DROP_HEADINGS`."""
    after = max(0.0, drop["began"] - summary["launches"][0]["began"])
    return duration(after), duration(drop["ended"] - drop["began"]), duration(drop["lost_seconds"]), culprit(drop)
