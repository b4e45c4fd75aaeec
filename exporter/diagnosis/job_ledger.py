"""The ledger of a whole job: the mean of its ranks' ledgers."""

from typing import Any

from ..core.ledger import OUTSIDE_PARTS, Ledger, Row, in_order, joined, with_attainable, with_wasted_flops
from .rank_evidence import RankEvidence
from .waits import kinds_of


def mean_of(ledgers: list[Ledger]) -> Ledger:
    return {row: seconds / len(ledgers) for row, seconds in joined(ledgers).items()}


def job_ledger(ranks: list[RankEvidence], is_of_same_time: bool = True) -> Ledger:
    """Of the training that is judged. Unless the ranks' ledgers cover the same time, each counts as the shortest."""
    known = [rank for rank in ranks if rank.ledger]
    ledgers = [with_wasted_flops(rank.ledger, rank.padding_share, rank.recomputation_share) for rank in known]
    if all(rank.attained_share for rank in known):
        ledgers = [with_attainable(ledger, rank.attained_share) for ledger, rank in zip(ledgers, known, strict=True)]
    if not is_of_same_time:
        least = min((sum(ledger.values()) for ledger in ledgers), default=0)
        ledgers = [{row: n * least / sum(ledger.values()) for row, n in ledger.items()} for ledger in ledgers]
    ledger = mean_of(ledgers)
    if len(known) > 1 and Row("waiting") in ledger and (kinds := kinds_of(known)) is not None:
        parts = {
            "communication": kinds.communication,
            "late_rank": kinds.same_rank + kinds.in_turn,
            "uneven_work": kinds.uneven_work,
        }
        waited = ledger.pop(Row("waiting"))
        ledger |= {Row(part): waited * share / sum(parts.values()) for part, share in parts.items() if share > 0}
    return ledger


def rows_as_json(ledger: Ledger) -> list[dict[str, Any]]:
    """`share` is of the training, so the rows outside the steps have none."""
    training = sum(seconds for row, seconds in ledger.items() if row.part not in OUTSIDE_PARTS)
    return [
        {**row._asdict(), "seconds": seconds, "share": None if row.part in OUTSIDE_PARTS else seconds / training}
        for row, seconds in in_order(ledger)
    ]
