"""The ledger of a recorded job, from the start of each launch's processes to their end."""

from ..core.ledger import Ledger, Sightings, folded, joined, ledger_of, restored_sightings, split
from ..diagnosis.job_ledger import mean_of
from .launches import Launch
from .rank_history import RankHistory, Tally


def _sightings(history: RankHistory) -> Sightings:
    return restored_sightings(history.samples.sightings)


def training_ledger(history: RankHistory) -> Ledger:
    """Of the steps after the warm-up."""
    steady: Tally = history.steady
    if not steady["seconds"]:
        return {}
    return folded(ledger_of(steady, _sightings(history)), history.samples.hides_waits)


def _outside(history: RankHistory) -> Ledger:
    before = 0.0 if history.ledger_began is None else max(0.0, history.began - history.ledger_began)
    idle = max(0.0, history.idle_at - history.last.timestamp)
    parts = {
        "startup": before + history.total["seconds"] - history.steady["seconds"],
        "between": idle + max(0.0, history.last.timestamp - history.began - history.total["seconds"]),
        "ending": history.heard_at - history.last.timestamp - idle,
    }
    return folded(split(parts, _sightings(history)))


def outside_ledger(launches: list[Launch]) -> Ledger:
    """The time outside the steps: for each launch the mean of its ranks, summed over the launches."""
    return joined([mean_of(list(map(_outside, launch.ranks.values()))) for launch in launches])
