"""From the evidence of a run's ranks to its findings, largest first."""

from collections.abc import Collection
from dataclasses import replace

from ..core.ledger import function_of
from . import blame
from .advice import advice_for
from .finding import LEAST_LOST, Finding
from .ledger_findings import ledger_findings, rows_of
from .rank_evidence import RankEvidence
from .rules import by_rules, memory_growth
from .verdict import verdict_of

MAX_EXPORTED = 3
HOST_CAUSES = ("slowdown", "host_work", "garbage_collection", "gil")
IDLE_CAUSES = ("host_bound", "sync")  # as which a profile shows a slowdown of the host


def explains(deeper: Finding, finding: Finding) -> bool:
    return set(finding.ranks or ()) <= set(deeper.ranks or ()) and deeper.lost_ratio > finding.lost_ratio / 2


def with_incident(incident: Finding, findings: list[Finding], grown_lines: Collection[str] = ()) -> list[Finding]:
    """A slowdown or a past hang is the growth of a row, so the two are one finding, with the row's figure."""
    rows = rows_of(
        incident, [each for each in findings if each.cause not in ("slowdown", "hang", "slow_device")], grown_lines
    )
    if (lost := sum(each.lost_ratio for each in rows)) > incident.lost_ratio / 2:
        incident = replace(incident, lost_ratio=min(1.0, lost))
    others = []
    for finding in (each for each in findings if each not in rows):
        if finding.cause == "throttling" and incident.cause == "slow_device" and explains(finding, incident):
            evidence = f"{incident.evidence} Heat or power has lowered its clock."
            incident = replace(incident, cause="throttling", evidence=evidence)
        elif finding.cause == "slow_rank" and explains(incident, finding):
            continue
        elif finding.cause == "exposed_communication" and incident.cause == "slow_rank" and incident.ranks is None:
            incident = replace(incident, lost_ratio=finding.lost_ratio)
        else:
            others.append(finding)
    return [incident, *others]


def _beside_the_ledger(of_rules: list[Finding], of_rows: list[Finding]) -> list[Finding]:
    """A profile shows the host's rows as a device that idles, so only what they leave over is its own finding."""
    host = sum(each.lost_ratio for each in of_rows if each.cause in HOST_CAUSES and each.location)
    kept = []
    for finding in of_rules:
        if finding.cause in IDLE_CAUSES and host:
            evidence = f"{finding.evidence} The other findings account for {host:.0%}."
            kept.append(replace(finding, lost_ratio=finding.lost_ratio - host, evidence=evidence))
        elif all(each.cause != finding.cause for each in of_rows):
            kept.append(finding)
    return [each for each in kept if each.lost_ratio >= LEAST_LOST]


def _with_uncompiled(rule: Finding, findings: list[Finding]) -> list[Finding]:
    """Where the function that the compiler has given up on is a row, the rule says why, and the row how much."""
    rows = [
        each
        for each in findings
        if each.cause == "host_work" and function_of(each.location) == function_of(rule.location)
    ]
    if not rows:
        return findings
    lost = sum(each.lost_ratio for each in rows)
    evidence = (
        f"torch.compile has reached its limit of recompilations, so this runs uncompiled, for {lost:.0%} of the time."
    )
    whole = replace(rule, lost_ratio=lost, location=rows[0].location, evidence=evidence, is_estimate=False)
    return [whole if each is rule else each for each in findings if each not in rows]


def _advised(finding: Finding, ranks: list[RankEvidence]) -> Finding:
    named = [rank for rank in ranks if rank.rank in (finding.ranks or ())] or ranks
    return replace(finding, own_advice=finding.own_advice or advice_for(finding.cause, named))


def findings_of(ranks: list[RankEvidence]) -> list[Finding]:
    """`ranks` are some or all of one run's. In a run that no longer trains, nothing else matters."""
    fatal = verdict_of(ranks).finding
    if fatal is None:
        return _losses_of_time(ranks) + memory_growth(ranks)
    return [fatal, *_losses_of_time(ranks)] if fatal.cause == "diverged" else [fatal]


def _losses_of_time(ranks: list[RankEvidence]) -> list[Finding]:
    findings = ledger_findings(ranks)
    if slowdown := blame.slowdown(ranks):
        grown = {line for rank in ranks if rank.slowdown for line in rank.slowdown["hotspots"]}
        uncovered = {line for rank in ranks if rank.slowdown for line in rank.slowdown.get("uncovered", ())}
        findings = with_incident(slowdown, [each for each in findings if each.location not in uncovered], grown)
    of_rules = _beside_the_ledger(by_rules(ranks), findings)
    if slowdown and slowdown.cause == "slow_device":
        findings, of_rules = with_incident(findings[0], findings[1:] + of_rules), []
    of_some = [finding for finding in of_rules if len(finding.ranks or ranks) < len(ranks)]
    findings = [each for each in findings if each.cause != "slow_rank" or not any(explains(x, each) for x in of_some)]
    findings += of_rules
    if uncompiled := next((each for each in findings if each.cause == "recompile_limit"), None):
        findings = _with_uncompiled(uncompiled, findings)
    return sorted((_advised(each, ranks) for each in findings), key=lambda finding: -finding.lost_ratio)


def own_shares(rank: RankEvidence) -> dict[str, float]:
    """The largest findings that one rank can be sure of by itself, by cause."""
    own = [
        each for each in findings_of([rank]) if each.ranks and each.lost_ratio and each.cause != "exposed_communication"
    ]
    shares: dict[str, float] = {}
    for finding in own:
        shares[finding.cause] = min(1.0, shares.get(finding.cause, 0.0) + finding.lost_ratio)
    return dict(sorted(shares.items(), key=lambda each: -each[1])[:MAX_EXPORTED])
