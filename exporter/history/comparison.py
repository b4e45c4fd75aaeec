"""What changed between two runs, which part accounts for it, and whether it is more than noise."""

import math
from typing import Any

from ..core.ledger import MODEL_PARTS, OUTSIDE_PARTS, Ledger, Row, aligned, in_order, summed
from ..core.profile import folded_path
from ..diagnosis.rank_evidence import quotient
from .gate import trouble_of
from .summary import Summary

NOISE_ERRORS = 3.0  # standard errors
NOT_COMPARABLE = {
    "convention": "The conventions differ ({} and {}), so the same work is counted as different FLOPs.",
    "device": "The devices differ ({} and {}), so the two MFUs are shares of different peaks.",
    "peak_dtype": "The peaks are of different precisions ({} and {}).",
}
_FIGURES = ("run", "state", "mfu", "steady_mfu", "steps", "tokens", "training_seconds", "restarts", "ranks")


def _figures(summary: Summary) -> dict[str, Any]:
    seconds, tokens = summary["training_seconds"], summary["tokens"]
    rates = {"step_seconds": quotient(seconds, summary["steps"]), "tokens_per_second": quotient(tokens, seconds)}
    return {name: summary[name] for name in _FIGURES} | rates | {"trouble": trouble_of(summary)}


def _parts(before: Summary, after: Summary) -> dict[str, float]:
    """The MFU that each part gained, largest first. They sum to the whole difference.

    A part's share of the time, over the MFU, is the time that it takes for each second of useful work at the peak.
    """
    if not (before["mfu"] and after["mfu"]):
        return {}
    then, now = before["time_shares"], after["time_shares"]
    gains = {part: then.get(part, 0) * after["mfu"] - now.get(part, 0) * before["mfu"] for part in then | now}
    sign = 1 if after["mfu"] >= before["mfu"] else -1
    return dict(sorted(gains.items(), key=lambda each: -sign * each[1]))


def _compared_rows(summaries: tuple[Summary, Summary]) -> list[Ledger]:
    """The time outside the steps is one row a part. The model's rows are one, unless both records split them alike."""
    then, now = ({row["part"] for row in summary["ledger"]} for summary in summaries)
    is_split = "compute" not in then | now and ("attainable" in then) == ("attainable" in now)

    def compared(row: dict[str, Any]) -> tuple[Row, float]:
        part = row["part"]
        if part in OUTSIDE_PARTS:
            return Row(part), row["seconds"]
        if part in ("attainable", *MODEL_PARTS) and not is_split:
            return Row("compute"), row["seconds"]
        return Row(part, row["location"], row["detail"]), row["seconds"]

    return aligned([summed(map(compared, summary["ledger"])) for summary in summaries])


def _ledger(before: Summary, after: Summary) -> list[dict[str, Any]]:
    """Both ledgers, row by row. The `mfu_gained` of the rows sum to the difference of the MFUs after warm-up."""
    then, now = _compared_rows((before, after))
    mfus = before["steady_mfu"], after["steady_mfu"]
    wholes = [sum(seconds for row, seconds in each.items() if row.part not in OUTSIDE_PARTS) for each in (then, now)]
    rows = []
    for row, _ in in_order(then | now):
        seconds = [then.get(row, 0.0), now.get(row, 0.0)]
        is_training = row.part not in OUTSIDE_PARTS and all(wholes) and all(mfus)
        shares = [each / whole for each, whole in zip(seconds, wholes, strict=True)] if is_training else None
        gained = shares and shares[0] * mfus[1] - shares[1] * mfus[0]
        rows.append({**row._asdict(), "seconds": seconds, "shares": shares, "mfu_gained": gained})
    return rows


def _modules(before: Summary, after: Summary) -> list[dict[str, Any]]:
    """Each module's seconds in one forward and backward of the model, the largest change first. Both need a profile."""
    if not all(summary["modules"] and summary["profiled_forwards"] for summary in (before, after)):
        return []
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for side, summary in enumerate((before, after)):
        for module in summary["modules"]:
            blank = {"name": module["name"], "type": module["type"], "seconds": [0.0, 0.0], "mfu": [None, None]}
            row = rows.setdefault((folded_path(module["name"]), module["type"]), blank)
            if row["name"] != module["name"]:
                row["name"] = folded_path(module["name"])
            row["seconds"][side] = module["seconds"] / summary["profiled_forwards"]
            row["mfu"][side] = module["mfu"]
    return sorted(rows.values(), key=lambda row: -abs(row["seconds"][1] - row["seconds"][0]))


def _set_up(summary: Summary) -> dict[str, Any]:
    options = {
        name: value
        for name, value in summary["options"].items()
        if name not in ("run", "port", "address", "log_to", "summary")
    }
    return {**summary["info"], "ranks": summary["ranks"], **summary["versions"], **options}


def _warnings(before: Summary, after: Summary) -> list[str]:
    pairs = {label: (before["info"].get(label), after["info"].get(label)) for label in NOT_COMPARABLE}
    unlike = [label for label, pair in pairs.items() if pair[0] != pair[1] and before["steps"] and after["steps"]]
    warnings = [NOT_COMPARABLE[label].format(*pairs[label]) for label in unlike]
    peaks = before["peak_flops_per_second"], after["peak_flops_per_second"]
    if all(peaks) and not math.isclose(*peaks, rel_tol=0.001) and pairs["device"][0] == pairs["device"][1]:
        warnings.append(f"The peaks differ by a factor of {peaks[1] / peaks[0]:.3f}, which MFU follows.")
    for name, summary in (("first", before), ("second", after)):
        warnings += [f"The {name} run's FLOPs are an estimate."] * (summary["info"].get("flops_source") == "estimate")
        warnings += [f"In the {name} run: {note}" for note in summary["notes"]]
    return warnings


def compare(before: Summary, after: Summary) -> dict[str, Any]:
    """Noise is known only of steady steps, so those are what it is set against."""
    errors = before["mfu_relative_error"], after["mfu_relative_error"]
    steady = after["steady_mfu"] / before["steady_mfu"] if before["steady_mfu"] and after["steady_mfu"] else None
    noise = None if None in errors or steady is None else NOISE_ERRORS * math.hypot(errors[0], steady * errors[1])
    parts, then, now = _parts(before, after), _set_up(before), _set_up(after)
    changes = {name: [then.get(name), now.get(name)] for name in then | now if then.get(name) != now.get(name)}
    return {
        "before": _figures(before),
        "after": _figures(after),
        "ratio": after["mfu"] / before["mfu"] if before["mfu"] and after["mfu"] else None,
        "steady_ratio": steady,
        "noise": noise,
        "exceeds_noise": None if noise is None or steady is None else abs(steady - 1) > noise,
        "parts": parts,
        "ledger": _ledger(before, after),
        "modules": _modules(before, after),
        "largest_part": next(iter(parts), None) if after["mfu"] != before["mfu"] else None,
        "changes": changes if before["steps"] and after["steps"] else {},  # much of a set-up is found in the first step
        "warnings": _warnings(before, after),
    }
