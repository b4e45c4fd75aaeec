"""Whether a new run passes `compare --fail-below`."""

from typing import Any

from .launches import SILENT_SECONDS
from .sentences import fate
from .summary import Summary


def trouble_of(summary: Summary) -> str | None:
    """To follow "the run". It is None if the last launch ended well, with a finite loss."""
    if summary["verdict"]["kind"] == "running":
        return f"has not ended: it is still running, or was killed in the last {SILENT_SECONDS:.0f} s"
    return None if summary["state"] == "finished" and summary["verdict"]["kind"] != "diverged" else fate(summary)


def _judged_ratio(result: dict[str, Any]) -> float | None:
    """The warm-up weighs more in a shorter run, so it is left out wherever both runs got past it."""
    ratio: float | None = result["steady_ratio"] or result["ratio"]
    return ratio


def is_excused_by_noise(result: dict[str, Any], least_ratio: float) -> bool:
    """Noise can hide a loss. It is no evidence of the gain that a ratio above 1 asks for."""
    return result["exceeds_noise"] is False and result["steady_ratio"] < least_ratio <= 1


def reasons_to_fail(result: dict[str, Any], least_ratio: float | None) -> list[str]:
    """Of a comparison. With no `least_ratio` there is no gate, and only a run that has no MFU fails it."""
    reasons = []
    for name, run in (("first", result["before"]), ("second", result["after"])):
        if not run["mfu"]:
            reasons.append(f"the {name} run {run['trouble'] or 'took no step'}, and has no MFU to compare")
        elif run["trouble"] and name == "second" and least_ratio is not None:
            reasons.append(f"the {name} run {run['trouble']}")
    ratio = _judged_ratio(result)
    if (
        least_ratio is not None
        and ratio is not None
        and ratio < least_ratio
        and not is_excused_by_noise(result, least_ratio)
    ):
        when = "after warm-up," if result["steady_ratio"] else "with the warm-up, which a run never got past,"
        reasons.append(f"{when} the ratio of {ratio:.4f} is under {least_ratio:g}")
    return reasons
