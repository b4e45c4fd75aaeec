"""Why a whole job was slow: what its totals show, and the slowdowns and hangs that its ranks saw on the way."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from ..core.attainable import Attainable, attained_share, combined
from ..core.ledger import joined
from ..core.words import duration
from ..diagnosis import blame, hangs
from ..diagnosis.finding import LEAST_LOST, Finding
from ..diagnosis.findings import findings_of, with_incident
from ..diagnosis.ledger_findings import outside_finding
from ..diagnosis.rank_evidence import RankEvidence, quotient
from .course import Stretch, slow_until
from .launches import Launch, by_rank
from .ledgers import outside_ledger, training_ledger
from .rank_history import Episode, RankHistory, added
from .shares import executed_flops, mfu_of

LEAST_LOST_IN_EPISODES = 0.01
# Compilation is in the ledger, unless the record has no samples.
SEEN_ON_THE_WAY = {
    "throttling": "Heat or power lowered the GPU's clock, which cost up to",
    "recompilation": "torch.compile went on compiling, for",
}
RESTART_ADVICE = "Find why it ended, and save often: the steps since the last checkpoint are done again too."


@dataclass(frozen=True)
class Incident:
    """A slowdown or a hang of the job. Its finding's ratio is a share of its own time."""

    began: float
    ended: float
    finding: Finding
    is_final: bool  # the record ends with it
    ended_launch: bool = False  # so its time is not training time

    @property
    def lost_seconds(self) -> float:
        return self.finding.lost_ratio * (self.ended - self.began)


def attainable_of(histories: list[RankHistory]) -> Attainable | None:
    rated = [each for each in histories if each.is_rated]
    mfu = mfu_of(added(*(each.steady for each in rated))) or mfu_of(added(*(each.total for each in rated)))
    return combined(((each.last.model_flops, each.findings.attainable) for each in rated), mfu)


def evidence_of(histories: list[RankHistory]) -> RankEvidence:
    """One rank over some launches, without their warm-ups."""
    last = histories[-1]
    steady = added(*(each.steady for each in histories))
    executed, promised = executed_flops(steady), steady.get("promised_flops")
    row = last.findings
    return RankEvidence(
        last.rank,
        last.world_size,
        profile=next((each.profiled.profile for each in reversed(histories) if each.profiled), None),
        memory_growth=row.memory_growth,
        ledger=joined(list(map(training_ledger, histories))),
        compared_steps=max(histories, key=lambda each: each.last.seconds).samples.compared_steps,
        padding_share=steady.get("padding_flops", 0) / executed if executed else None,
        recomputation_share=steady.get("recomputed_flops", 0) / executed if executed else None,
        attained_share=attained_share(mfu_of(steady), attainable_of(histories)),
        memory_share=quotient(last.findings.peak_memory_bytes, last.findings.memory_bytes),
        settings={"fusable_optimizer": row.fusable_optimizer, "allows_tf32": row.allows_tf32, **row.settings},
        device=last.setup.info.get("device", ""),
        dtype=last.setup.info.get("dtype", ""),
        device_peak_flops_per_second=quotient(last.setup.peak_flops_per_second, last.setup.devices or 1),
        hfu=executed / promised if promised else None,
    )


def _together(
    launch: Launch, episodes: Callable[[RankHistory], list[Episode]]
) -> Iterator[tuple[float, float, dict[int, Episode]]]:
    """The ranks' episodes that overlap in time are one."""
    ends = {number: rank.heard_at for number, rank in launch.ranks.items()}
    spans = [
        (each.began, each.ended or ends[n], n, each) for n, rank in launch.ranks.items() for each in episodes(rank)
    ]
    group: dict[int, Episode] = {}
    began = ended = 0.0
    for start, end, number, episode in sorted(spans, key=lambda span: span[0]):
        if group and start > ended:
            yield began, ended, group
            group = {}
        began, ended = (began, max(ended, end)) if group else (start, end)
        group[number] = episode
    if group:
        yield began, ended, group


def _slowdowns(launch: Launch, is_last: bool, stretches: list[Stretch]) -> Iterator[Incident]:
    for began, ended, group in _together(launch, lambda rank: rank.slowdowns):
        seen = [
            RankEvidence(number, rank.world_size, slowdown=group[number].row.slowdown if number in group else None)
            for number, rank in launch.ranks.items()
        ]
        if finding := blame.slowdown(seen):
            until = slow_until(stretches, began, min(ended, launch.last_step_at), finding.lost_ratio)
            is_open = any(each.ended is None for each in group.values()) and until >= launch.first.last.timestamp
            yield Incident(began, max(began, until), finding, is_last and is_open)


def _hangs(launch: Launch, is_last: bool) -> Iterator[Incident]:
    for began, ended, group in _together(launch, lambda rank: rank.stalls):
        is_open = any(each.ended is None for each in group.values())
        if ended > launch.last_step_at and began >= launch.last_step_at - 1 and launch.state(is_last) == "finished":
            continue  # the script did something else once it had trained
        seen = []
        for number, rank in launch.ranks.items():
            stall = group[number].row.stall if number in group else None
            if stall is not None:
                stall = {**stall, "seconds": ended - began}
            is_heard = stall is not None or rank.heard_at > (began + ended) / 2  # or else it no longer wrote
            seen.append(RankEvidence(number, rank.world_size, is_heard=is_heard, stall=stall))
        if finding := hangs.hang(seen):
            yield Incident(began, ended, finding, is_last and is_open, ended_launch=is_open)


def incidents_of(launches: list[Launch], stretches: list[Stretch]) -> list[Incident]:
    incidents: list[Incident] = []
    for launch in launches:
        incidents += [*_slowdowns(launch, launch is launches[-1], stretches), *_hangs(launch, launch is launches[-1])]
    return sorted(incidents, key=lambda incident: incident.began)


def _seen_on_the_way(ranks: dict[int, list[RankHistory]]) -> Iterator[Finding]:
    """For causes that leave no mark on the totals, such as a GPU that ran hot."""
    shares: dict[str, dict[int, float]] = {}
    for number, histories in ranks.items():
        seconds = sum(each.last.seconds for each in histories) or 1
        for cause, lost_seconds in added(*(each.lost_seconds for each in histories)).items():
            shares.setdefault(cause, {})[number] = min(1.0, lost_seconds / seconds)
    for cause, own in shares.items():
        if cause in SEEN_ON_THE_WAY and (lost := max(own.values())) >= LEAST_LOST:
            numbers = sorted(number for number, share in own.items() if share >= lost / 2)
            yield Finding(cause, numbers, lost, f"{SEEN_ON_THE_WAY[cause]} {lost:.0%} of the time.")


def _over_the_run(incidents: list[Incident], seconds: float) -> Iterator[Finding]:
    alike: dict[object, list[Incident]] = {}
    for each in incidents:
        alike.setdefault((each.finding.cause, each.finding.location), []).append(each)
    for same in alike.values():
        lost, worst = sum(each.lost_seconds for each in same), max(same, key=lambda each: each.lost_seconds)
        if lost >= LEAST_LOST_IN_EPISODES * seconds or same[-1].is_final:
            lasted = duration(sum(each.ended - each.began for each in same))
            when = f"It lasted {lasted}." if len(same) == 1 else f"It came {len(same)} times, for {lasted} in all."
            is_said = worst.finding.cause == "hang" and len(same) == 1
            evidence = worst.finding.evidence if is_said else f"{worst.finding.evidence} {when}"
            yield replace(worst.finding, lost_ratio=min(1.0, lost / seconds), evidence=evidence)


def causes_of(
    launches: list[Launch], incidents: list[Incident], restart_seconds: float, last: Finding | None
) -> list[Finding]:
    """`last` is how the job went wrong in the end, and comes first. The others follow, largest first.

    They are shares of the training after the warm-up. Other time is set against itself and the training.
    """
    ranks = by_rank(launches)
    training_seconds = sum(launch.seconds for launch in launches) or 1e-9
    steady_seconds = sum(launch.first.steady["seconds"] for launch in launches)
    fatal = [each for each in incidents if each.ended_launch and not each.is_final]
    evidences = list(map(evidence_of, ranks.values()))
    findings = findings_of(evidences)
    findings += [each for each in _seen_on_the_way(ranks) if all(each.cause != other.cause for other in findings)]
    for incident in _over_the_run([each for each in incidents if not each.ended_launch], steady_seconds or 1e-9):
        findings = with_incident(incident, findings)
    if steady_seconds:  # or else there is no training to set the other time against
        findings += outside_finding("startup", outside_ledger(launches), steady_seconds, evidences)
    if steady_seconds and not (last and last.cause == "hang"):
        findings += outside_finding("ending", outside_ledger(launches[-1:]), steady_seconds, evidences)
    wall, down = training_seconds + restart_seconds, restart_seconds - sum(each.lost_seconds for each in fatal)
    findings += _over_the_run(fatal, wall)
    if (lost := down / wall) >= LEAST_LOST and any(launch.steps for launch in launches):
        evidence = f"The job was down for {duration(down)} between its launches."
        findings.append(Finding("restarts", None, lost, evidence, own_advice=RESTART_ADVICE))
    return ([last] if last else []) + sorted(findings, key=lambda finding: -finding.lost_ratio)
