"""`mfu-exporter explain`."""

import os
import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from statistics import fmean
from typing import Annotated, Any

import typer

from ..core.profile import DEVICE_TIME_KINDS, modules_with_mfu
from ..core.snapshot import Snapshot
from ..devices.peaks import table_peak
from ..diagnosis import hangs
from ..diagnosis.rank_evidence import RankEvidence
from .live_job import diagnosis_of
from .nodes import ask_all, metrics_urls, snapshots_at
from .output import Json, console, print_json
from .trace_sources import hang_in, traces_and_dumps

PROFILE_SECONDS, PROFILE_STEPS = 90.0, 8  # that a profile may take: these, and the time of so many steps
QUIET_SECONDS = 30.0
LEAST_UNEXPLAINED = 0.2


def _live_ranks(targets: list[str]) -> tuple[list[Snapshot], int, list[str]]:
    """Those that answer, how many more the other nodes may hold, and the problems with those nodes."""
    served, problems = ask_all(metrics_urls(targets), snapshots_at)
    heard = {(each.rank, each.evidence.get("token")): each for node in served.values() for each in node}
    ranks = sorted(heard.values(), key=lambda each: each.rank)
    if not ranks:
        raise ValueError(f"{(problems or ['no rank answers'])[0]}. Is a job running with exporter.start()?")
    if len({each.run for each in ranks}) > 1 or max(Counter(each.rank for each in ranks).values()) > 1:
        raise ValueError("these addresses serve more than one job. Give those of one")
    return ranks, len(problems) * max(map(len, served.values())), problems


def _unanswering(heard: list[RankEvidence], room: int) -> list[RankEvidence]:
    """In a hang that none of the others explains, the missing ranks, if the nodes that gave no answer can hold them."""
    world_size = heard[0].world_size
    if world_size - len(heard) > room or (hang := hangs.hang(heard)) is None or hang.ranks:
        return []
    missing = set(range(world_size)) - {rank.rank for rank in heard}
    return [RankEvidence(number, world_size, is_heard=False) for number in sorted(missing)]


def _recorded(path: Path) -> dict[str, Any]:
    from ..history.causes import evidence_of
    from ..history.launches import by_rank, launches_of
    from ..history.sentences import unlisted_verdict
    from .summary import read, summary_of

    record = read(path)
    summary, ranks = summary_of(record), by_rank(launches_of(record.histories)).values()
    folder = record.path if record.path.is_dir() else record.path.parent
    names = [each.profiled.trace for own in ranks for each in own[-1:] if each.profiled and each.profiled.trace]
    traces = [str(folder / name) for name in names if os.path.isfile(folder / name)]
    kernels = _kernels(list(map(evidence_of, ranks)))
    diagnosis = {"findings": summary["findings"], "ledger": summary["ledger"], "progress": None}
    return {
        **diagnosis,
        **kernels,
        "traces": traces,
        "notes": unlisted_verdict(summary) + summary["notes"],
        "problems": [],
    }


def _profiled(ranks: list[Snapshot]) -> tuple[list[Snapshot], list[str], list[str]]:
    """The ranks with their fresh profiles, the paths of those, and why the others have none."""
    from ..diagnosis.profile_channel import ask_for_profiles

    if hangs.hang(list(map(RankEvidence.of, ranks))) is not None:
        return ranks, [], ["No profile was taken, since the job takes no steps."]
    wait_seconds = PROFILE_SECONDS + PROFILE_STEPS * max(rank.step_seconds or 0 for rank in ranks)
    if not (outcomes := ask_for_profiles(ranks, wait_seconds)):
        raise ValueError("a profile can be asked for only by the job's own user, on one of its hosts, under Linux")
    problems = [f"no profile of rank {n}, since {each['problem']}" for n, each in outcomes.items() if "problem" in each]
    if len(problems) == len(outcomes):
        raise ValueError(problems[0])
    fresh = {number: each["profile"] for number, each in outcomes.items() if "profile" in each}
    ranks = [
        replace(rank, evidence={**rank.evidence, "profile": fresh[rank.rank]}) if rank.rank in fresh else rank
        for rank in ranks
    ]
    return ranks, [outcomes[number]["trace"] for number in fresh], problems


def _kernels(ranks: list[RankEvidence]) -> dict[str, Any]:
    """The split is the mean of the ranks that have a profile, and the kernels and modules are the first's."""
    profiles = [rank.profile for rank in ranks if rank.profile is not None]
    if not profiles:
        return {
            "device": None,
            "device_seconds": None,
            "kernels": [],
            "modules": [],
            "matmul_flops_per_second": None,
            "peak_flops_per_second": None,
        }
    peak = next(rank.device_peak_flops_per_second for rank in ranks if rank.profile is not None)
    if not peak and (known := table_peak(profiles[0]["device"])) is not None:
        peak = known.flops_per_second
    return {
        "device": profiles[0]["device"],
        "device_seconds": {
            kind: fmean(each["device_seconds"][kind] for each in profiles) for kind in DEVICE_TIME_KINDS
        },
        "kernels": profiles[0]["kernels"],
        "modules": modules_with_mfu(profiles[0], peak),
        "matmul_flops_per_second": profiles[0]["matmul_flops_per_second"],
        "peak_flops_per_second": peak,
    }


def _lack_of_steps(ranks: list[Snapshot]) -> list[str]:
    """Notes on what would otherwise pass for good news."""
    ends = [rank.last_step_timestamp for rank in ranks if rank.last_step_timestamp]
    if any(rank.unavailable == "unsupported_torch" for rank in ranks) and not ends:
        return ["The agent does not support this job's torch, so there is nothing to judge."]
    if not ends:
        return ["No step has ended yet."]
    quiet_seconds = time.time() - max(ends)
    if quiet_seconds <= QUIET_SECONDS + (ranks[0].step_seconds or 0):
        return []
    states = " or ".join(sorted({rank.state for rank in ranks}))
    return [f"The last step ended {quiet_seconds:.0f} s ago. The state is {states}."]


def _answer(
    snapshots: list[Snapshot], ranks: list[RankEvidence], traces: list[str], notes: list[str], problems: list[str]
) -> dict[str, Any]:
    profiles = [rank.profile for rank in ranks if rank.profile is not None]
    idle = [each["sign_seconds"].get("unexplained", 0) / sum(each["device_seconds"].values()) for each in profiles]
    if (share := max(idle, default=0)) > LEAST_UNEXPLAINED:
        notes = [*notes, f"The device idles for {share:.0%} of the profile, and the trace does not show why."]
    diagnosis = diagnosis_of(snapshots, ranks) if ranks else {"findings": [], "ledger": [], "progress": None}
    return {**diagnosis, **_kernels(ranks), "traces": traces, "notes": notes, "problems": problems}


def _from_files(paths: list[Path]) -> dict[str, Any]:
    ranks, dumps = traces_and_dumps(paths)
    if not dumps:
        return _answer([], ranks, [], [], [])
    hang, notes = hang_in(dumps)
    result = _answer([], ranks, [], notes, [])
    first = [hang.as_json() | {"lost_seconds": None}] if hang else []
    return {**result, "findings": first + result["findings"], "dumps": list(map(str, dumps.values()))}


def _explained(paths: list[Path], addresses: list[str], profile: bool) -> dict[str, Any]:
    if paths:
        from ..history.folders import is_record

        if records := list(filter(is_record, paths)):
            if paths[1:]:
                raise ValueError(f"{records[0]} is a record, which goes with no other source")
            return _recorded(paths[0])
        return _from_files(paths)
    snapshots, room, problems = _live_ranks(addresses)
    traces: list[str] = []
    if profile:
        snapshots, traces, declined = _profiled(snapshots)
        problems += declined
    ranks = list(map(RankEvidence.of, snapshots))
    return _answer(snapshots, ranks + _unanswering(ranks, room), traces, _lack_of_steps(snapshots), problems)


def explain(
    sources: Annotated[
        list[str] | None,
        typer.Argument(
            help="A URL, host:port or port for each node of a job; a record; or traces, dumps of torch's flight "
            "recorder, or their folder."
        ),
    ] = None,
    profile: Annotated[bool, typer.Option("--profile", help="First have the job on this host take a profile.")] = False,
    as_json: Json = False,
) -> None:
    """Say why a run is slow or stuck: the line, the kernel and the rank, and what to change.

    Example: mfu-exporter explain 21400 --profile
    """
    addresses = [each for each in sources or () if each.isdecimal() or (":" in each and not os.path.exists(each))]
    paths = [Path(each) for each in sources or () if each not in addresses]
    if paths and (addresses or profile):
        raise ValueError(f"{paths[0]} is taken for a trace or a record, which go with neither addresses nor --profile")
    result = _explained(paths, addresses, profile)
    if as_json:
        print_json(result)
    else:
        from .explanation import render

        screen = console()
        screen.print(render(result, screen.width))
