"""The labels that a user puts on every series of a run, and the alerts that a run can turn off for itself."""

import re
from collections.abc import Mapping
from typing import Any

from ..runtime.identity import as_label
from .metrics import INFO_LABELS, METRICS

MAX_LABELS, MAX_LABEL_LENGTH = 16, 256
ALERTS = tuple(
    f"Training{name}"
    for name in (
        *("MFUDrop", "MFULow", "MFUUnavailable", "MFUImplausible"),
        *("Stalled", "Straggler", "DataStarved", "GPUThrottled", "RankLost", "RunVanished"),
        *("RestartLoop", "LossNotFinite"),
    )
)
_NAME = re.compile(r"(?!__)[a-zA-Z_][a-zA-Z0-9_]{0,62}")
# Those of `training_info` stay free: `model` is a natural name, and no rule reads that series.
_RESERVED = {label for metric in METRICS for label in metric.labels if label not in INFO_LABELS}
_RESERVED |= {"run", "rank", "le", "slurm_job", "muted_alerts", "spans"}  # the agent's
_RESERVED |= {"job", "instance", "container", "endpoint", "alertname", "alertstate", "severity"}  # Prometheus's
_RESERVED |= {"of", "since", "verdict", "restarting", "scope"}  # the rules'


def _pairs(name: str, text: str) -> dict[str, str]:
    pairs = [pair.partition("=") for pair in text.split(",") if pair.strip()]
    if lone := [label for label, equals, _ in pairs if not equals]:
        raise ValueError(f"{name} must read like team=nlp,owner=ada, but {lone[0].strip()!r} has no value")
    return {label.strip(): value.strip() for label, _, value in pairs}


def checked_labels(name: str, value: Any) -> dict[str, str]:
    """Of two with one name the later wins, and an empty one is left out."""
    labels = _pairs(name, value) if isinstance(value, str) else value
    if not isinstance(labels, Mapping) or not all(isinstance(each, str) for pair in labels.items() for each in pair):
        raise TypeError(f"{name} must be a dict of text such as {{'team': 'nlp'}}, not {value!r}")
    if len(labels) > MAX_LABELS:
        raise ValueError(f"{name} takes up to {MAX_LABELS} labels, not {len(labels)}")
    for label, text in labels.items():
        if not _NAME.fullmatch(label):
            raise ValueError(f"a name in {name} has up to 63 letters, digits and _, and no digit first: {label[:80]!r}")
        if label in _RESERVED:
            raise ValueError(f"{name} cannot set {label!r}, which the metrics or the alerts use themselves")
        if len(text) > MAX_LABEL_LENGTH:
            raise ValueError(f"{label} in {name} has {len(text)} characters, over the limit of {MAX_LABEL_LENGTH}")
    return {label: as_label(text) for label, text in labels.items() if text}


def listed_names(name: str, value: Any, example: str) -> list[str]:
    """Of an option that takes several, as a list or in one string."""
    given = value.replace(",", " ").split() if isinstance(value, str) else value
    if not isinstance(given, list | tuple | set) or not all(isinstance(each, str) for each in given):
        raise TypeError(f"{name} must be {example}, or a list of them, not {value!r}")
    return list(given)


def checked_alerts(name: str, value: Any) -> tuple[str, ...]:
    given = listed_names(name, value, "an alert's name such as 'TrainingStraggler'")
    wanted = {each.lower() for each in given}
    if unknown := [each for each in given if each.lower() not in ("all", *map(str.lower, ALERTS))]:
        raise ValueError(f"{name} takes {', '.join(ALERTS)} or all, not {unknown[0][:80]!r}")
    return tuple(alert for alert in ALERTS if alert.lower() in wanted or "all" in wanted)
