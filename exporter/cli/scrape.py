"""Running jobs, as their /metrics show them."""

import math
import time
from collections import defaultdict, deque
from dataclasses import dataclass, field
from typing import Any

from ..core.phases import FLOP_PARTS, LOSS_OF_PEAK_PHASES, WAIT_PARTS
from .nodes import reading

WINDOW_SECONDS = 60.0
TREND_POINTS = 40


@dataclass
class Rank:
    """One rank's part of a scrape."""

    values: dict[str, float] = field(default_factory=dict)  # by metric, less "training_"; phases and waits by name
    labels: dict[str, str] = field(default_factory=dict)  # state, reason, and those of training_info


def scrape(url: str) -> dict[tuple[str, int], Rank]:
    from prometheus_client.parser import text_string_to_metric_families

    ranks: dict[tuple[str, int], Rank] = defaultdict(Rank)
    with reading(url) as body:
        for family in text_string_to_metric_families(body.decode()):
            for sample in family.samples:
                if sample.name.startswith("training_") and {"run", "rank"} <= sample.labels.keys():
                    rank, name = ranks[sample.labels["run"], int(sample.labels["rank"])], sample.name[9:]
                    if name in ("state", "info", "mfu_unavailable"):
                        rank.labels.update(sample.labels)
                    elif math.isfinite(sample.value):
                        rank.values[sample.labels.get("phase") or sample.labels.get("part", name)] = sample.value
    if not ranks:
        raise ValueError(f"{url} has no training metrics")
    return ranks


class ScrapeWindow:
    """Turns successive scrapes into a summary of each run."""

    def __init__(self) -> None:
        self._scrapes: deque[tuple[float, dict[tuple[str, int], Rank]]] = deque()
        self._trends: dict[str, deque[float]] = defaultdict(lambda: deque(maxlen=TREND_POINTS))

    def summarise(self, ranks: dict[tuple[str, int], Rank]) -> list[dict[str, Any]]:
        now = time.monotonic()
        while self._scrapes and self._scrapes[0][0] < now - WINDOW_SECONDS:
            self._scrapes.popleft()
        oldest, previous = (self._scrapes[0][1], self._scrapes[-1][1]) if self._scrapes else ({}, {})
        self._scrapes.append((now, ranks))
        runs: dict[str, dict[tuple[str, int], Rank]] = defaultdict(dict)
        for key in sorted(ranks):
            runs[key[0]][key] = ranks[key]
        return [self._run(name, own, oldest, previous) for name, own in runs.items()]

    def _run(
        self, name: str, ranks: dict[Any, Rank], oldest: dict[Any, Rank], previous: dict[Any, Rank]
    ) -> dict[str, Any]:
        rated = [rank.values for rank in ranks.values() if "mfu_ratio" in rank.values]
        peak = sum(values["peak_flops_per_second"] for values in rated)
        latest = _growth(ranks, previous)
        if previous and latest["promised_flops_total"]:
            self._trends[name].append(latest["model_flops_total"] / latest["promised_flops_total"])
        recent = _growth(ranks, oldest)
        labels = next(iter(ranks.values())).labels
        return {
            "run": name,
            **{key: labels.get(key, "") for key in ("model", "device", "convention", "flops_source", "peak_source")},
            "mfu": sum(values["achieved_flops_per_second"] for values in rated) / peak if peak else None,
            "peak_flops_per_second": peak or None,
            **{key: _total(ranks, key) for key in ("achieved_flops_per_second", "tokens_per_second")},
            "trend": list(self._trends[name]),
            "breakdown": _breakdown(recent if recent["promised_flops_total"] else _growth(ranks, {}), ranks),
            "ranks": [_rank(key, rank, oldest) for key, rank in ranks.items()],
        }


def _total(ranks: dict[Any, Rank], name: str) -> float | None:
    values = [rank.values[name] for rank in ranks.values() if name in rank.values]
    return sum(values) if values else None


def _growth(ranks: dict[Any, Rank], before: dict[Any, Rank]) -> dict[str, float]:
    """How much each counter has grown, summed over ranks. A rank that restarted counts from zero."""
    grown: dict[str, float] = defaultdict(float)
    for key, rank in ranks.items():
        old = before[key].values if key in before else {}
        old = old if old.get("steps_total", 0) <= rank.values.get("steps_total", 0) else {}
        for name, value in rank.values.items():
            grown[name] += value - old.get(name, 0)
    return grown


def _breakdown(grown: dict[str, float], ranks: dict[Any, Rank]) -> dict[str, float]:
    promised, seconds = grown["promised_flops_total"], grown["step_duration_seconds_sum"]
    if not promised or not seconds:
        return {}
    parts = {part: grown[f"{name}_total"] / promised for part, name in FLOP_PARTS.items()}
    parts |= {phase: grown[phase] / seconds for phase in LOSS_OF_PEAK_PHASES}
    for part in WAIT_PARTS:
        if shares := [rank.values[part] for rank in ranks.values() if part in rank.values]:
            parts[part] = sum(shares) / len(shares)
    return parts | {"rest": 1 - sum(parts.values())}


def _rank(key: tuple[str, int], rank: Rank, oldest: dict[Any, Rank]) -> dict[str, Any]:
    grown = _growth({key: rank}, oldest)
    grown = grown if grown["steps_total"] else _growth({key: rank}, {})
    seconds = grown["step_duration_seconds_sum"]
    return {
        "rank": key[1],
        "state": rank.labels.get("state", ""),
        "mfu": rank.values.get("mfu_ratio"),
        "unavailable": rank.labels.get("reason"),
        "steps": int(rank.values.get("steps_total", 0)),
        "step_seconds": seconds / grown["steps_total"] if grown["steps_total"] else None,
        "sync_wait_share": grown["sync_wait_seconds_total"] / seconds
        if seconds and "sync_wait_seconds_total" in rank.values
        else rank.values.get("communication"),
        "tokens_per_second": rank.values.get("tokens_per_second"),
        "loss": rank.values.get("loss"),
    }
