"""The findings that are rows of the ledger: any large one that is not the model's own work."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import replace
from statistics import fmean

from ..core.ledger import Ledger, Row, aligned, function_of
from ..core.parts import PARTS, STARTUP_TITLES
from ..core.words import duration
from .advice import advice_for
from .finding import LEAST_LOST, Finding, is_whole_job, loss_of, numbers_of
from .rank_evidence import RankEvidence
from .waits import WaitKinds, kinds_of, waiting_share

LEAST_OUTSIDE_SECONDS = 5.0  # of start-up, or after the last step
MOST = 0.75
ALIKE_SPANS = 1.25
_EVIDENCE = {
    "data": "Training waits for its data loader",
    "eval": "Evaluation takes",
    "checkpoint": "Saving takes",
    "other": "This line is no part of forward, backward or the update, and takes",
    "gc": "Python's garbage collector holds training up for",
    "gil": "Another thread holds Python's global lock (the GIL) while training needs it, for",
    "compilation": "torch.compile is still compiling, for",
    "suspended": "The process is stopped from outside for",
    "bubble": "The stage waits for its neighbours",
}
_SPREAD = "Work outside forward, backward and the update, that no one line accounts for, takes"
_SPREAD_ADVICE = "Run `mfu-exporter explain --profile` to see what runs there, such as the loss or gradient clipping."


def _of_rows(ranks: list[RankEvidence]) -> list[Finding]:
    alike: dict[Row, list[tuple[float, RankEvidence]]] = defaultdict(list)
    for rank, shares in zip(ranks, aligned([rank.shares for rank in ranks]), strict=True):
        for row, share in shares.items():
            alike[row].append((share, rank))
    findings = []
    for row, own in alike.items():
        part, lost = row.part, loss_of([share for share, _ in own], len(ranks))
        if (cause := PARTS[part].cause) is None or lost < LEAST_LOST:
            continue
        numbers = numbers_of(rank for share, rank in own if share >= lost / 2)
        is_spread = part == "other" and row.location is None
        whose = "the time" if len(numbers or ranks) == len(ranks) else "the time on the rank where it is worst"
        evidence = f"{_SPREAD if is_spread else _EVIDENCE[part]} {lost:.0%} of {whose}."
        findings.append(Finding(cause, numbers, lost, evidence, row.location, own_advice=_SPREAD_ADVICE * is_spread))
    return findings


def _is_named(finding: Finding) -> bool:
    return finding.cause != "host_work" or finding.location is not None


def _named_lag(kinds: WaitKinds, ranks: list[RankEvidence]) -> float:
    """By how much the slow ranks' rows that are findings exceed those of the others."""

    def named(rank: RankEvidence) -> float:
        return sum(n for row, n in rank.shares.items() if PARTS[row.part].cause and row != Row("other"))

    others = [named(rank) for rank in ranks if not any(rank is slow for slow in kinds.slow)]
    return fmean(map(named, kinds.slow)) - fmean(others) if kinds.slow and others else 0.0


def _with_waits(findings: list[Finding], kinds: WaitKinds, ranks: list[RankEvidence]) -> list[Finding]:
    known = [rank for rank in ranks if waiting_share(rank) is not None]
    evidence = f"Compute stands still for {kinds.communication:.0%} of the time while ranks communicate."
    if len(known) == 1 or not is_whole_job(ranks):
        evidence += " That includes any wait for a slow rank that is not among these."
    elif not kinds.is_by_step:
        evidence += " The ranks could not be compared step by step, so that includes any wait for those late in turn."
    waits = [Finding("exposed_communication", numbers_of(known), kinds.communication, evidence)]

    whose = "each time a different one" if kinds.busiest is None else "mostly the same one"
    evidence = f"Work is uneven: ranks wait {kinds.uneven_work:.0%} of the time for one with more FLOPs, {whose}."
    waits.append(
        Finding("uneven_work", None if kinds.busiest is None else [kinds.busiest], kinds.uneven_work, evidence)
    )

    # Just after a change, one rank's ledger may have left out what another's still has.
    spans = [sum(rank.ledger.values()) for rank in known]
    if (
        max(spans) <= ALIKE_SPANS * min(spans)
        and kinds.same_rank >= LEAST_LOST
        and _named_lag(kinds, known) < kinds.lag / 2
    ):
        evidence = f"The other ranks wait {kinds.lag:.0%} more of their time than it."
        waits.append(Finding("slow_rank", slow := numbers_of(kinds.slow), kinds.lag, evidence))
        findings = [each for each in findings if _is_named(each) or each.ranks != slow]

    # A row that comes on each rank in turn costs its own time, and that which the others wait for it.
    shared = [each for each in findings if _is_named(each) and len(each.ranks or ()) > 1]
    able = [each for each in shared if each.lost_ratio * (len(known) - 1) > kinds.in_turn / 2]
    if len(able) == 1 and kinds.in_turn >= LEAST_LOST and kinds.in_turn_outside > kinds.in_turn / 2:
        (row,) = able
        evidence = f"{row.evidence} It comes on the ranks in turn, which wait another {kinds.in_turn:.0%} for it."
        whole = replace(row, lost_ratio=min(1.0, row.lost_ratio + kinds.in_turn), evidence=evidence)
        findings = [whole if each is row else each for each in findings]
    else:
        where = "outside the model" if kinds.in_turn_outside > kinds.in_turn / 2 else "in the model, with no more FLOPs"
        evidence = f"The ranks are late in turn, and wait {kinds.in_turn:.0%} of the time for one that is slow {where}."
        waits.append(Finding("late_in_turn", None, kinds.in_turn, evidence))
    return findings + [each for each in waits if each.lost_ratio >= LEAST_LOST]


def ledger_findings(ranks: list[RankEvidence]) -> list[Finding]:
    findings, kinds = _of_rows(ranks), kinds_of(ranks)
    return findings if kinds is None else _with_waits(findings, kinds, ranks)


def outside_finding(part: str, ledger: Ledger, training_seconds: float, ranks: list[RankEvidence]) -> list[Finding]:
    """For start-up, or the time after the last step, as a share of itself and the training together."""
    rows = {row: seconds for row, seconds in ledger.items() if row.part == part}
    seconds = sum(rows.values())
    if seconds < LEAST_OUTSIDE_SECONDS or (lost := seconds / (seconds + training_seconds)) < LEAST_LOST:
        return []
    largest = max(rows, key=rows.__getitem__)
    evidence = f"{'Start-up' if part == 'startup' else 'The time after the last step'} takes {duration(seconds)}."
    if largest.detail in STARTUP_TITLES:
        evidence += f" Its largest part, {duration(rows[largest])}, is {STARTUP_TITLES[largest.detail]}."
    location = largest.location if rows[largest] > seconds / 3 else None
    return [Finding(part, None, lost, evidence, location, own_advice=advice_for(part, ranks))]


def rows_of(incident: Finding, findings: list[Finding], lines: Collection[str]) -> list[Finding]:
    """Those findings of the ledger that are the time which a slowdown or a hang has taken. `lines` have grown."""
    spread = [each for each in findings if not _is_named(each) and set(each.ranks or ()) <= set(incident.ranks or ())]
    if incident.location is not None:
        alike = [each for each in findings if each.cause == "host_work" and each.location in lines]
        in_function = [each for each in alike if function_of(each.location) == function_of(incident.location)]
        at_line = [each for each in findings if each.location == incident.location]
        if at_line and at_line[0].lost_ratio > MOST * incident.lost_ratio:
            return at_line
        if grown := at_line + [each for each in in_function if each not in at_line]:
            is_enough = sum(each.lost_ratio for each in grown) > MOST * incident.lost_ratio
            return grown if is_enough else grown + spread
    same = [each for each in findings if each.cause == incident.cause]
    return same or [each for each in spread if incident.lost_ratio > each.lost_ratio / 2]
