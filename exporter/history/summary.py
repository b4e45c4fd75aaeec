"""The figures of a whole job, over all its ranks and launches, as plain data."""

import math
from itertools import pairwise
from typing import Any

from ..core.divergence import first_to_diverge
from ..core.ledger import OUTSIDE_PARTS, Ledger, joined
from ..core.profile import modules_with_mfu
from ..core.run_record import Setup
from ..core.words import duration, rank_list
from ..diagnosis.finding import Finding
from ..diagnosis.job_ledger import job_ledger, rows_as_json
from ..diagnosis.rank_evidence import quotient
from . import course, shares
from .causes import Incident, attainable_of, causes_of, evidence_of, incidents_of
from .launches import Launch, by_rank, launches_of, runs_of
from .ledgers import outside_ledger
from .rank_history import RankHistory, Tally, added
from .verdicts import exit_code_of, failed_end_of, verdict_on

Summary = dict[str, Any]
MAX_DROPS, MAX_NAMES = 8, 6
LACKING = "The totals lack"
LEAST_OVERLAP_SECONDS = 5.0
SAME_THROUGHOUT = {"model": "model", "device": "device", "convention": "convention", "peak_dtype": "peak's precision"}


def _rated(histories: list[RankHistory]) -> tuple[Tally, Tally]:
    """All the steps and the steady ones, of the ranks that have an MFU, or of all if none has."""
    rated = [each for each in histories if each.is_rated] or histories
    return added(*(each.total for each in rated)), added(*(each.steady for each in rated))


def _gpus(setup: Setup) -> int:
    return 0 if setup.info.get("device", "").startswith("CPU") else setup.devices or 0


def _whole(amount: float | None) -> float | None:
    return int(amount) if amount is not None and amount % 1 == 0 else amount


def _rank(number: int, histories: list[RankHistory]) -> dict[str, Any]:
    total, steady = added(*(each.total for each in histories)), added(*(each.steady for each in histories))
    return {
        "rank": number,
        "host": histories[-1].setup.host,
        "mfu": shares.mfu_of(_rated(histories)[0]),
        "steps": total["steps"],
        "tokens": _whole(total.get("tokens")),
        "step_seconds": shares.ratio(steady, "seconds", "steps"),
        "data_share": shares.ratio(steady, "data", "seconds"),
        "wait_share": shares.ratio(steady, "waited", "seconds"),
    }


def _divergence(launch: Launch) -> dict[str, Any] | None:
    """The earliest of those that lasted. It has a rank if it cannot have begun on another."""
    found = {n: rank.findings.divergence for n, rank in launch.ranks.items() if rank.findings.divergence}
    if not (first := first_to_diverge(found)):
        return None
    number = min(first, key=lambda each: found[each]["step"])
    return {**found[number], "rank": number if len(first) == 1 else None, "noticed": launch.ranks[number].diverged_at}


def _launch(launches: list[Launch], index: int) -> dict[str, Any]:
    launch, is_last = launches[index], index == len(launches) - 1
    verdict = verdict_on(launch, is_last)
    end = failed_end_of(launch, verdict)
    return {
        "run": launch.first.setup.run,
        "is_restart": index > 0 and launch.is_restart_of(launches[index - 1]),
        "began": launch.began,
        "last_step": launch.last_step_at,
        "last_written": launch.heard_at,
        "steps": launch.steps,
        "ranks": len(launch.ranks),
        "state": launch.state(is_last),
        "verdict": verdict.headline,
        "failure": end and end.failure,
        "failed_rank": verdict.ranks[0] if end and verdict.ranks else None,
        "divergence": _divergence(launch),
    }


def _drops(stretches: list[course.Stretch], incidents: list[Incident]) -> list[dict[str, Any]]:
    """The largest. One that the ranks noticed has their finding, and any other the part that took the time."""
    drops, unmatched = [], list(incidents)
    for drop in course.drops_of(stretches):
        during = [each for each in incidents if each.began < drop.ended and drop.began < each.ended]
        incident = max(during, key=lambda each: each.lost_seconds, default=None)
        unmatched = [each for each in unmatched if each is not incident]
        drops.append(vars(drop) | _blame(incident))
    for each in unmatched:
        drops.append({"began": each.began, "ended": each.ended, "lost_seconds": each.lost_seconds, "part": None})
        drops[-1] |= _blame(each)
    return sorted(sorted(drops, key=lambda drop: -drop["lost_seconds"])[:MAX_DROPS], key=lambda drop: drop["began"])


def _blame(incident: Incident | None) -> dict[str, Any]:
    return {name: incident and getattr(incident.finding, name) for name in ("cause", "ranks", "location")}


def _ledger(launches: list[Launch]) -> Ledger:
    """Launches of the same ranks are taken together, as the findings take them."""
    alike: dict[frozenset[int], list[Launch]] = {}
    for launch in launches:
        alike.setdefault(frozenset(launch.ranks), []).append(launch)
    trainings = [job_ledger(list(map(evidence_of, by_rank(same).values()))) for same in alike.values()]
    return joined([*trainings, outside_ledger(launches)])


def _modules(ranks: dict[int, list[RankHistory]]) -> dict[str, Any]:
    """Those of the latest profile of the first rank that has one."""
    for history in (history for own in ranks.values() for history in reversed(own)):
        if history.profiled is not None:
            profile, setup = history.profiled.profile, history.setup
            modules = modules_with_mfu(profile, quotient(setup.peak_flops_per_second, setup.devices or 1))
            return {"modules": modules, "profiled_forwards": profile.get("forwards")}
    return {"modules": [], "profiled_forwards": None}


def _finding(finding: Finding, steady_seconds: float, wall_seconds: float) -> dict[str, Any]:
    lost = finding.lost_ratio
    if lost >= 1 or finding.cause == "hang":  # whose evidence says how long it lasted
        seconds = None
    elif finding.cause in OUTSIDE_PARTS:
        seconds = steady_seconds * lost / (1 - lost)
    else:
        seconds = lost * (wall_seconds if finding.cause == "restarts" else steady_seconds)
    return finding.as_json() | {"lost_seconds": seconds}


def _point(stretch: course.Stretch) -> dict[str, Any]:
    rates = {"mfu": shares.mfu_of(stretch.tally), "steps_per_second": course.steps_per_second(stretch.tally)}
    is_finite = None if stretch.loss is None else math.isfinite(stretch.loss)
    loss = {"loss": stretch.loss if is_finite else None, "loss_is_finite": is_finite}
    return {"launch": stretch.launch, "began": stretch.began, "ended": stretch.ended, **rates, **loss}


def _notes(launches: list[Launch], histories: list[RankHistory]) -> list[str]:
    """What would otherwise make a figure mislead."""
    notes = []
    if short := [launch for launch in launches if len(launch.ranks) < launch.first.world_size]:
        missing = sorted(set(range(short[-1].first.world_size)) - short[-1].ranks.keys())
        when = f" in {len(short)} of {len(launches)} launches" * (len(launches) > 1)
        notes.append(f"{LACKING} {rank_list(missing)}, of which nothing was recorded{when}.")
    trained = pairwise(launch for launch in launches if launch.steps)
    if overlaps := [(one, two) for one, two in trained if two.began < one.last_step_at - LEAST_OVERLAP_SECONDS]:
        doubt = ", unless their hosts' clocks differ" * all(
            a.first.setup.host != b.first.setup.host for a, b in overlaps
        )
        notes.append(f"Two launches ran at the same time{doubt}, and are added up. Give each job a folder of its own.")
    elif len(runs := runs_of(launches)) > 1:
        names = ", ".join(list(dict.fromkeys(run[0].first.setup.run for run in runs))[-MAX_NAMES:])
        notes.append(
            f"This record holds {len(runs)} runs ({names}), which are added up. Give each a folder of its own."
        )
    skewed = max((rank for launch in launches for rank in launch.ranks.values()), key=lambda rank: abs(rank.clock_lead))
    if lead := skewed.clock_lead:
        amount = f"{duration(abs(lead))} {'ahead' if lead > 0 else 'behind'}"
        notes.append(
            f"By its steps, the clock of rank {skewed.rank}, on {skewed.setup.host}, is {amount}. Times allow for that."
        )
    unrated = [each for each in histories if each.is_partly_rated or (each.last.steps and not each.is_rated)]
    if unrated and any(each.is_rated for each in histories):
        where, reason = rank_list(sorted({each.rank for each in unrated})), unrated[-1].setup.unavailable
        notes.append(f"MFU leaves out some steps of {where}, where it was absent" + f" ({reason})" * bool(reason) + ".")
    if more := max(each.last.new_trainings for each in histories):
        notes.append(
            f"One process trained {more + 1:.0f} times, and all are added up. exporter.run() keeps them apart."
        )
    for label, name in SAME_THROUGHOUT.items():
        # Under a pipeline each rank has its own model.
        compared = [launch.first for launch in launches] if label == "model" else histories
        values = sorted({setup.info.get(label, "") for each in compared for setup in each.setups} - {""})
        notes += [f"The figures mix more than one {name}: {', '.join(values)}."] * (len(values) > 1)
    return notes


def summarise(histories: list[RankHistory]) -> Summary:
    """docs/record.md describes the keys."""
    launches = launches_of(histories)
    ranks, last = by_rank(launches), launches[-1].first.setup
    everything, (total, steady) = added(*(each.total for each in histories)), _rated(histories)
    training = sum(launch.seconds for launch in launches)
    gaps = [after.began - before.last_step_at for before, after in pairwise(launches) if after.is_restart_of(before)]
    between, is_partial = sum(max(0.0, gap) for gap in gaps), any(each.is_partly_rated for each in histories)
    stretches, mfu = course.stretches_of(launches), shares.mfu_of(total)
    incidents = incidents_of(launches, stretches)
    ledger, verdict = _ledger(launches), verdict_on(launches[-1])
    steady_seconds = sum(launch.first.steady["seconds"] for launch in launches)
    attainable = attainable_of(histories)
    is_estimate = any(each.setup.info.get("flops_source") == "estimate" for each in histories)
    return {
        "run": last.run,
        "state": launches[-1].state(is_last=True),
        "exit_code": exit_code_of(launches[-1], verdict),
        "verdict": verdict.as_json(),
        "mfu": mfu,
        "unavailable": None if mfu is not None else last.unavailable or ("unknown" if total["steps"] else "no_steps"),
        "steady_mfu": shares.mfu_of(steady),
        "attainable_mfu": attainable and attainable["mfu"],
        "attainable": attainable,
        "mfu_with_restarts": mfu * training / (training + between) if mfu and between else mfu,
        "mfu_relative_error": course.relative_error(stretches),
        "steps": sum(launch.steps for launch in launches),
        **{name: _whole(everything.get(name)) for name in ("tokens", "padding_tokens", "samples")},
        "model_flops": everything.get("model_flops"),
        "wall_seconds": training + between,
        "training_seconds": training,
        "restart_seconds": between,
        "restarts": len(gaps),
        "ranks": len(ranks),
        "world_size": max(each.world_size for each in histories),
        "gpu_hours": sum(_gpus(each.setup) * each.last.seconds for each in histories) / 3600,
        "info": last.info | ({"flops_source": "estimate"} if is_estimate else {}),
        "peak_flops_per_second": last.peak_flops_per_second,
        "options": last.options,
        "versions": last.versions,
        "breakdown": {} if is_partial else shares.breakdown(total, steady),
        "time_shares": shares.time_shares(total, steady),
        "ledger": rows_as_json(ledger),
        **_modules(ranks),
        "findings": [
            _finding(each, steady_seconds, training + between)
            for each in causes_of(launches, incidents, between, verdict.finding)
        ],
        "drops": _drops(stretches, incidents),
        "launches": [_launch(launches, index) for index in range(len(launches))],
        "by_rank": [_rank(number, own) for number, own in ranks.items()],
        "history": list(map(_point, stretches)),
        "notes": _notes(launches, histories),
    }
