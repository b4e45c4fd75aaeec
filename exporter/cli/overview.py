"""One look at running jobs: their metrics, with what their evidence adds."""

from collections import defaultdict
from statistics import fmean
from typing import Any

from ..core.evidence import DEVICE_TIME_KINDS, device_time_shares
from ..core.phases import FLOP_PARTS, WAIT_PARTS
from ..core.snapshot import Snapshot
from ..diagnosis.findings import findings_of
from ..diagnosis.rank_evidence import RankEvidence
from .nodes import ask_all, snapshots_at
from .scrape import Rank, ScrapeWindow, scrape

TOP_FINDINGS = 3
# The parts of "where the peak went" that already account for some of each kind's time.
_NAMED = {"other_compute": ("optimizer",), "exposed_communication": WAIT_PARTS, "idle": ("data",)}


def split_of_rest(breakdown: dict[str, float], ranks: list[Snapshot]) -> dict[str, float]:
    """The rest is shared out by the time of each kind in the last profile that no other part accounts for."""
    profiles = list(filter(None, (device_time_shares(rank.evidence.get("profile")) for rank in ranks)))
    if not profiles or breakdown.get("rest", 0) <= 0:
        return {}
    shares = {kind: fmean(profile.get(kind, 0) for profile in profiles) for kind in DEVICE_TIME_KINDS}
    products = shares["matmul"] + shares["attention"]
    at_peak = sum(breakdown[part] for part in FLOP_PARTS) / products if products else 0
    named = {kind: sum(breakdown.get(part, 0) for part in parts) for kind, parts in _NAMED.items()}
    named |= {kind: at_peak * shares[kind] for kind in ("matmul", "attention")}
    left = {kind: max(0.0, share - named.get(kind, 0)) for kind, share in shares.items()}
    return {kind: breakdown["rest"] * share / sum(left.values()) for kind, share in left.items() if share}


def look(urls: list[str], history: ScrapeWindow) -> tuple[list[dict[str, Any]], list[str]]:
    """A summary of each run, and the problems with nodes that could not be read."""
    scrapes, problems = ask_all(urls, scrape)
    served, _ = ask_all(list(scrapes), snapshots_at)  # which a proxy, or an earlier version, may not serve
    ranks: dict[tuple[str, int], Rank] = {}
    snapshots = defaultdict(list)
    for url, found in scrapes.items():
        suffix = "" if ranks.keys().isdisjoint(found) else f" ({url})"  # for two jobs of one name
        ranks.update({(run + suffix, rank): each for (run, rank), each in found.items()})
        for snapshot in served.get(url, ()):
            snapshots[snapshot.run + suffix].append(snapshot)
    runs = history.summarise(ranks)
    for run in runs:
        own = snapshots[run["run"]]
        run["findings"] = (
            [finding.as_json() for finding in findings_of(list(map(RankEvidence.of, own)))[:TOP_FINDINGS]]
            if own
            else []
        )
        run["rest"] = split_of_rest(run["breakdown"], own)
    return runs, problems
