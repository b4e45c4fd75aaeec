"""What `explain` and `top` both say of a running job: its ledger, its findings and its progress."""

from typing import Any

from ..core.ledger import restored
from ..core.snapshot import Snapshot
from ..diagnosis.findings import findings_of
from ..diagnosis.job_ledger import job_ledger, mean_of, rows_as_json
from ..diagnosis.ledger_findings import outside_finding
from ..diagnosis.rank_evidence import RankEvidence


def _progress(snapshot: Snapshot) -> dict[str, Any] | None:
    """None unless the trainer knows its total. The time left is at the recent pace, with evaluation and saving."""
    planned, recent = snapshot.evidence.get("settings", {}).get("planned_steps"), snapshot.evidence.get("recent")
    if not planned or snapshot.step_number > planned:
        return None
    step_seconds = recent and sum(restored(recent["ledger"]).values()) / recent["steps"]
    left = (
        step_seconds * (planned - snapshot.step_number) if step_seconds and "stall" not in snapshot.evidence else None
    )
    return {"step": snapshot.step_number, "planned_steps": planned, "seconds_left": left}


def diagnosis_of(snapshots: list[Snapshot], ranks: list[RankEvidence]) -> dict[str, Any]:
    """`ranks` are those of the snapshots, and any that give no answer. A trace has no snapshot."""
    findings = findings_of(ranks)
    progress = _progress(snapshots[0]) if snapshots else None
    left = progress and progress["seconds_left"]
    listed = [each.as_json() | {"lost_seconds": each.lost_ratio * left if left else None} for each in findings]
    startup = mean_of([restored(each.evidence["startup"]) for each in snapshots if "startup" in each.evidence])
    if snapshots and all(each.lost_ratio < 1 for each in findings):  # it is over, so it comes last
        tallies = snapshots[0].tallies
        trained = tallies["all"]["seconds"] - tallies["warm_up"]["seconds"] if "warm_up" in tallies else 0.0
        listed += [
            each.as_json() | {"lost_seconds": None} for each in outside_finding("startup", startup, trained, ranks)
        ]
    ledger = job_ledger(ranks, is_of_same_time=False)
    return {"findings": listed, "ledger": rows_as_json(ledger or startup), "progress": progress}
