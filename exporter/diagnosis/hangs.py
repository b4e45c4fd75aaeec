"""Which rank the others wait for, when none makes progress."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Mapping
from typing import NamedTuple

from ..core.snapshot import ENDED_STATES
from ..core.stall import AWAITING_DEVICE, AWAITING_RANKS, COMPILING, RUNNING, LoaderWait, Stall
from .advice import advice_for
from .finding import Finding, is_whole_job, numbers_of
from .rank_evidence import RankEvidence

ELSEWHERE = "Give `explain` the address of every node, since the cause is on a rank that these do not serve."
SAME_COLLECTIVES = "Give every rank the same number of batches, and have each call the same collectives."
_ALONE = "Look at what that line waits for, such as a lock, a file, a server or the device."
_NETWORK = "Check the network and the GPUs, and that every rank calls the same collectives in the same order."


class _Suspicion(NamedTuple):
    """The signs that the others wait for a rank, the surest first.

    One that is behind in one group but ahead in another is waiting there. Sends and receives can make the counts of
    a healthy group differ, so what the stack shows for sure comes first.
    """

    is_not_waiting: bool
    is_last: bool  # behind in some group, and ahead in none
    is_running: bool
    is_behind: bool


def _suspicions(stalls: dict[int, Stall]) -> dict[int, _Suspicion]:
    counts = defaultdict(list)
    for stall in stalls.values():
        for group, count in stall["collectives"].items():
            counts[group].append(count)
    most = {group: max(all_counts) for group, all_counts in counts.items()}
    fewest = {group: min(all_counts) for group, all_counts in counts.items()}
    suspicions = {}
    for number, stall in stalls.items():
        is_behind = any(count < most[group] for group, count in stall["collectives"].items())
        is_ahead = any(count > fewest[group] for group, count in stall["collectives"].items())
        is_running = stall["activity"] in (RUNNING, COMPILING)
        is_last = is_behind and not is_ahead
        is_not_waiting = (is_last or is_running) and stall["activity"] != AWAITING_RANKS
        suspicions[number] = _Suspicion(is_not_waiting, is_last, is_running, is_behind)
    return suspicions


def _stuck_loader(wait: LoaderWait) -> tuple[str, str]:
    """The evidence, and the advice."""
    if "worker" not in wait:
        return "The DataLoader gives no batch.", "Look at what the dataset or collate_fn waits for."
    worker = f"worker {wait['worker']} (pid {wait['pid']})"
    return (
        f"The DataLoader waits for a batch from its {worker}, which stands still.",
        f"See where the loader's {worker} is, with `py-spy dump --pid {wait['pid']}` on its host. If it waits for a "
        "lock or a thread that did not survive the fork, make that in the worker, or spawn the workers.",
    )


def _rarest(places: Mapping[int, Hashable]) -> list[int]:
    """The ranks at the one place that has fewer of them than any other."""
    counts = Counter(places.values()).most_common()
    is_clear = len(counts) == 1 or counts[-1][1] < counts[-2][1]
    return [number for number, place in places.items() if is_clear and place == counts[-1][0]]


def _odd_ones(stalls: dict[int, Stall]) -> list[int]:
    """Where all ranks wait, those that have called something else than the rest.

    A call that was matched with the wrong one lets some innocent ranks go on to the next, so being rare is not enough.
    """
    activities = {stall["activity"] for stall in stalls.values()}
    if activities == {AWAITING_DEVICE}:  # their hosts can have run ahead to any line, so only their counts tell
        counts = {number: frozenset(stall["collectives"].items()) for number, stall in stalls.items()}
        has_same_groups = len({frozenset(stall["collectives"]) for stall in stalls.values()}) == 1
        return _rarest(counts) if has_same_groups and len(set(counts.values())) == 2 else []
    if not activities <= {AWAITING_RANKS, AWAITING_DEVICE}:
        return []
    places = {number: (stall["location"], "is_routine" in stall) for number, stall in stalls.items()}
    unusual = {number: place for number, place in places.items() if not place[1]}
    odd = _rarest(unusual) if 0 < len(unusual) <= len(places) / 2 else []
    if not odd and len(set(places.values())) == 2:
        odd = _rarest(places)
    return odd if all(stalls[number]["activity"] == AWAITING_RANKS for number in odd) else []


def _commonest_location(stalls: Iterable[Stall]) -> str | None:
    return Counter(stall["location"] for stall in stalls).most_common(1)[0][0]


def _handling(stall: Stall) -> str:
    return f" It is handling {stall['handling']}." if "handling" in stall else ""


def _mismatch(odd: list[int], stalls: dict[int, Stall], for_long: str) -> Finding:
    usual = _commonest_location(stall for number, stall in stalls.items() if number not in odd)
    location = _commonest_location(stalls[number] for number in odd)
    others = f", which wait at {usual}" if usual not in (None, location) else ""
    evidence = f"{for_long}. It has not called the same collectives as the other ranks{others}."
    return Finding(
        "hang", sorted(odd), 1.0, evidence + _handling(stalls[odd[0]]), location, own_advice=SAME_COLLECTIVES
    )


def hang(ranks: list[RankEvidence]) -> Finding | None:
    """There is none while any rank goes on, as one does that evaluates or saves for the others."""
    stalls = {rank.rank: rank.stall for rank in ranks if rank.stall is not None}
    silent = [rank for rank in ranks if rank.stall is None and (rank.state in ENDED_STATES or not rank.is_heard)]
    if not stalls or len(stalls) + len(silent) < len(ranks):
        return None
    for_long = f"No step has ended for {min(stall['seconds'] for stall in stalls.values()):.0f} s"
    suspicions = _suspicions(stalls)
    highest = max(suspicions.values())
    blamed = [rank for rank in ranks if suspicions.get(rank.rank) == highest]
    failed = [rank for rank in silent if rank.state != "finished"]
    if failed:
        evidence = f"{for_long}. The others wait for a rank that has ended, is stopped, or holds its GIL."
        return Finding("hang", numbers_of(failed), 1.0, evidence, own_advice="Read the end of its log.")
    if silent and not highest.is_not_waiting:
        evidence = f"{for_long}. The others wait for a rank that has finished before them."
        return Finding("hang", numbers_of(silent), 1.0, evidence, own_advice=SAME_COLLECTIVES)
    if is_whole_job(ranks) and (odd := _odd_ones(stalls)):
        return _mismatch(odd, stalls, for_long)
    location = _commonest_location(stalls[rank.rank] for rank in blamed)
    first = next(rank.rank for rank in blamed if stalls[rank.rank]["location"] == location)
    is_alone, further = ranks[0].world_size == 1, _NETWORK if is_whole_job(ranks) else ELSEWHERE
    if not any(highest) and not is_alone:
        evidence = f"{for_long}. Every rank waits for the others or for its device, and none is behind."
        return Finding("hang", None, 1.0, evidence, location, own_advice=further)
    if not (is_alone or highest.is_not_waiting or (highest.is_last and len(blamed) <= len(stalls) / 2)):
        lines = ", ".join(
            str(line) for line, _ in Counter(each["location"] for each in stalls.values()).most_common(3) if line
        )
        evidence = (
            f"{for_long}. The ranks wait in different collectives{f', at {lines}' * bool(lines)}, and none stands out."
        )
        return Finding("hang", None, 1.0, evidence, own_advice=SAME_COLLECTIVES if is_whole_job(ranks) else ELSEWHERE)
    if (wait := stalls[first].get("loader")) is not None:
        loader, advice = _stuck_loader(wait)
        whose = f" That is on rank {first}." if len(blamed) > 1 else ""
        return Finding("hang", numbers_of(blamed), 1.0, f"{for_long}. {loader}{whose}", location, own_advice=advice)
    if len(blamed) == len(stalls) and not highest.is_behind and not is_alone:
        advice = f"Look at that line. If it uses the device, it may only be waiting for it. In that case: {further}"
        evidence = f"{for_long}, and no rank is behind."
        return Finding("hang", numbers_of(blamed), 1.0, evidence, location, own_advice=advice)
    behind = " It has not entered the collective that the others are in." if highest.is_behind else ""
    advice = _ALONE if is_alone else advice_for("hang", blamed)
    evidence = f"{for_long}.{behind}{_handling(stalls[first])}"
    return Finding("hang", numbers_of(blamed), 1.0, evidence, location, own_advice=advice)
