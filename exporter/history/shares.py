"""Splitting a tally's time, and the peak that it was promised, into parts."""

from ..core.phases import FLOP_PARTS
from ..core.run_record import TIME_PARTS
from .rank_history import Tally, since


def ratio(tally: Tally, part: str, whole: str) -> float | None:
    return tally[part] / tally[whole] if part in tally and tally.get(whole) else None


def mfu_of(tally: Tally) -> float | None:
    return ratio(tally, "model_flops", "promised_flops")


def executed_flops(tally: Tally) -> float:
    return sum(tally.get(name, 0) for name in FLOP_PARTS.values())


def time_shares(total: Tally, steady: Tally) -> dict[str, float]:
    """They sum to 1. Padding and recomputation get the share of forward and backward that their FLOPs are."""
    seconds = {part: steady.get(part, 0.0) for part in TIME_PARTS}
    if executed := executed_flops(steady):
        compute = seconds["compute"]
        seconds |= {part: compute * steady.get(name, 0) / executed for part, name in FLOP_PARTS.items()}
        seconds["compute"] = seconds.pop("useful")
    seconds["other"] = max(0.0, steady["seconds"] - sum(seconds.values()))
    seconds["warm_up"] = total["seconds"] - steady["seconds"]
    whole = sum(seconds.values())
    return {part: each / whole for part, each in seconds.items()} if whole else {}


def breakdown(total: Tally, steady: Tally) -> dict[str, float]:
    """Where the peak went, as `top` and the dashboards show it, and to the warm-up. The parts sum to 1."""
    if not (total.get("promised_flops") and total["seconds"]):
        return {}
    promised, seconds, warm_up = total["promised_flops"], total["seconds"], since(total, steady)
    parts = {part: total.get(name, 0) / promised for part, name in FLOP_PARTS.items()}
    parts |= {part: steady.get(part, 0) / seconds for part in TIME_PARTS if part != "compute"}
    parts["warm_up"] = max(0.0, warm_up["seconds"] / seconds - executed_flops(warm_up) / promised)
    return parts | {"rest": 1 - sum(parts.values())}
