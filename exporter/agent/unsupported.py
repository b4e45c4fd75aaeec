"""Keeping out of a snapshot what this torch does not let the agent know."""

from typing import Any

from ..settings import Settings
from ..torch_compat import capabilities, counters

_UNCOUNTED = ("unknown_model", "no_forward_seen", "audit_failed")
_PHASES_THAT_ARE_FEATURES = ("data", "checkpoint")


def _is_unchecked(settings: Settings) -> bool:
    """Whether a count may be wrong in a way that the agent would have noticed on a supported torch."""
    may_be_compiled = not capabilities.has("compilations") or counters.compilations()[0] > 0
    lacks_audit = not capabilities.has("compiled" if may_be_compiled else "audit")
    return not capabilities.has("nodes") or (settings.audit and lacks_audit)


def supported_only(numbers: dict[str, Any], settings: Settings) -> dict[str, Any]:
    """`numbers` are the fields of a Snapshot."""
    off = capabilities.turned_off()
    if not off:
        return numbers
    numbers = dict(numbers)
    if numbers["info"]["flops_source"] not in ("", "user") and _is_unchecked(settings):
        numbers["info"] = numbers["info"] | {"flops_source": "estimate"}
    reason = numbers["unavailable"]
    if (reason in _UNCOUNTED and not capabilities.counts_every_way()) or (
        reason == "unknown_layout" and "layout" in off
    ):
        numbers["unavailable"] = "unsupported_torch"
    if "compilations" in off:
        numbers["recompilations"] = None
    untimed = off.keys() & _PHASES_THAT_ARE_FEATURES
    for field in ("phase_seconds", "phase_shares"):
        numbers[field] = {phase: value for phase, value in numbers.get(field, {}).items() if phase not in untimed}
    return numbers
