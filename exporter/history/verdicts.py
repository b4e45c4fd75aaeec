"""The verdict on a launch, from what its ranks have recorded."""

from ..core.ending import KILLED
from ..core.run_record import MAX_ROW_SECONDS, End
from ..core.stall import Stall
from ..diagnosis.rank_evidence import RankEvidence
from ..diagnosis.verdict import Verdict, is_victim, verdict_of
from .launches import Launch
from .rank_history import RankHistory


def _stall_of(rank: RankHistory) -> Stall | None:
    """The one that it ended in. Rows tell of it only as it begins, so it has lasted longer than they say."""
    row = rank.findings
    if rank.end is not None and (rank.end.failure is None or rank.end.ending):
        return rank.end.ending.get("stall")
    if row.stall is None:
        return None
    began = rank.stalls[-1].began if rank.stalls else row.timestamp - row.stall["seconds"]
    return {**row.stall, "seconds": rank.heard_at - began}


def _fate_of(rank: RankHistory, launch: Launch, is_over: bool) -> RankEvidence:
    """A rank with no end has been killed, once its launch is over."""
    end = rank.end
    failure = end.failure if end else KILLED if is_over else None
    ending = end.ending if end else {}
    return RankEvidence(
        rank.rank,
        rank.world_size,
        "failed" if failure else "finished" if end else "training",
        is_heard=rank.heard_at > launch.heard_at - 2 * MAX_ROW_SECONDS,
        stall=_stall_of(rank),
        host=rank.setup.host,
        step_number=ending["step"] - 1 if "step" in ending else None,
        heard_at=end.timestamp if end else rank.heard_at,
        failure=failure,
        message=end.message if end else None,
        ending=ending,
        divergence=rank.findings.divergence,
        host_memory=rank.findings.host_memory,
    )


def verdict_on(launch: Launch, is_last: bool = True) -> Verdict:
    is_over = launch.state(is_last) != "running"
    ranks = [_fate_of(rank, launch, is_over) for _, rank in sorted(launch.ranks.items())]
    world_size = launch.first.world_size
    if len(ranks) == world_size - 1 and all(map(is_victim, ranks)):  # the one that they lost has left no file
        ranks += [RankEvidence(n, world_size, is_heard=False) for n in range(world_size) if n not in launch.ranks]
    return verdict_of(ranks)


def failed_end_of(launch: Launch, verdict: Verdict) -> End | None:
    """That of the rank which the verdict names, or else of the first to fail."""
    failed = [(number, rank.end) for number, rank in launch.ranks.items() if rank.end and rank.end.failure]
    blamed = [end for number, end in failed if number in (verdict.ranks or ())]
    return min(blamed or (end for _, end in failed), key=lambda end: end.timestamp, default=None)


def exit_code_of(launch: Launch, verdict: Verdict) -> int | None:
    """It is 0 only if that of every rank is."""
    if end := failed_end_of(launch, verdict):
        return end.ending.get("exit_code")
    return 0 if all(rank.end and rank.end.ending.get("exit_code") == 0 for rank in launch.ranks.values()) else None
