"""Which ranks a job's dumps single out. Each test gives a verdict or leaves it to the next, the surest first."""

import math
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable

from ...core.words import rank_list
from ..finding import Finding
from .dump import Call, Dump, Group, State
from .job import Job, Wait, needs_everyone

_SAME_CALLS = "Make every rank call the same collectives in the same order, with the same sizes and types."
_LEFT = (
    "Read the end of that rank's log, and look at what it does after that call. If it ran out of batches, give every "
    "rank as many."
)
_DEVICE = "Check that rank's device and link, as with `nvidia-smi` and `dmesg`, and read the end of its log."
_GATHER = "Gather the dumps of every node in one folder. Read the logs of the ranks that wrote none."
_NETWORK = "Check the network and the GPUs. With TORCH_NCCL_ENABLE_TIMING=1, a dump shows whose device is stuck."


def _named(ranks: Iterable[int]) -> str:
    return rank_list(sorted(ranks))


def _title(call: Call) -> str:
    group = call.group
    description = f" ({group.description})" if group.description not in ("", "undefined") else ""
    what = call.operation + (f" of {call.data}" if call.data else "")
    if call.peer is not None:
        what += f" {'to' if call.operation == 'send' else 'from'} rank {call.peer}"
    which = "in" if call.number is None else f"as call {call.number} of"
    return f"{what} {which} group {group.name}{description}" + (f", at {call.location}" if call.location else "")


def _waiting(ranks: Iterable[int], example: Wait) -> str:
    return f"Waiting: {_named(ranks)}. Rank {example.rank} is in {_title(example.call)}."


def _hang(ranks: Collection[int], calls: Iterable[Call], evidence: str, advice: str) -> Finding:
    """Its location is the commonest of those of `calls`."""
    locations = Counter(call.location for call in calls if call.location)
    location = max(locations, key=locations.__getitem__, default=None)
    return Finding("hang", sorted(ranks) or None, 1.0, evidence, location, own_advice=advice)


def _odd_ones(kinds: dict[int, object]) -> list[int]:
    """The ranks outside the majority, if there is one."""
    usual, count = Counter(kinds.values()).most_common(1)[0]
    return [rank for rank, kind in kinds.items() if kind != usual] if 2 * count > len(kinds) else []


def _mismatched(job: Job) -> Finding | None:
    """Only a group's first mismatch counts, since the later ones follow from it. One that all got past does not."""
    waited = {wait.call.group for waits in job.waits.values() for wait in waits}
    firsts: dict[Group, dict[int, Call]] = {}
    for (group, number), calls in sorted(job.collectives.items(), key=lambda each: each[0][1]):
        may_have_failed = group in waited or any(call.state is State.RETURNED for call in calls.values())
        is_live = any(call.is_unfinished for call in calls.values()) or (
            number >= job.fewest[group] and may_have_failed
        )
        if is_live and len({(call.operation, call.data) for call in calls.values()}) > 1:
            firsts.setdefault(group, calls)
    culprits: dict[int, Call] = {}
    evidence = ""
    for group, calls in firsts.items():
        kinds: dict[int, object] = {rank: (call.operation, call.data) for rank, call in calls.items()}
        odd = _odd_ones(kinds)
        if 2 * (len(kinds) - len(odd)) <= len(job.members(group)):  # those that are not seen could outvote them
            odd = []
        if not evidence or (odd and not culprits):
            sides = defaultdict(list)
            for rank, kind in kinds.items():
                sides[kind].append(rank)
            shown = sorted(sides.values(), key=len)[-3:]
            evidence = "; ".join(f"{_named(side)} called {_title(calls[side[0]])}" for side in shown)
        culprits.update((rank, calls[rank]) for rank in odd)
    if not firsts:
        return None
    doubt = "" if culprits else " The dumps single out nobody, since no side is a majority."
    return _hang(culprits, culprits.values(), f"The ranks' calls do not match: {evidence}.{doubt}", _SAME_CALLS)


def _left_behind(job: Job) -> dict[int, Call]:
    """The ranks that still wait in a collective which at least as many of its members have finished."""
    behind = {}
    for (group, number), calls in job.collectives.items():
        waiting = {rank: call for rank, call in calls.items() if call.is_unfinished and needs_everyone(call)}
        if waiting and len(waiting) <= sum(last >= number for last in job.finished[group].values()):
            behind.update({rank: job.waits[rank][0].call for rank in waiting})
    return behind


def _is_news_to(others: Iterable[int], calls: dict[int, Call], job: Job) -> bool:
    """Whether each of the ranks has made a call in its group like none of the others', as far back as they recall."""
    since: dict[Group, int] = {}
    known = set()
    for call in (call for other in others for call in job.dumps[other].calls):
        if call.number is not None:
            since[call.group] = min(call.number, since.get(call.group, call.number))
            known.add((call.group, call.operation, call.data, call.location))
    return all(
        any(
            (each.group, each.operation, each.data, each.location) not in known
            for each in job.dumps[rank].calls
            if each.group is call.group and (each.number or 0) > since.get(each.group, math.inf)
        )
        for rank, call in calls.items()
    )


def _outnumbered(job: Job, idle: set[int], wait: Wait) -> Finding:
    """Either a few ranks have made a call too many, or most of the job has stopped."""
    calls = {rank: waits[0].call for rank, waits in job.waits.items()}
    evidence = f"Only {_named(job.waits)} entered {_title(wait.call)}. Nothing is unfinished on {_named(idle)}"
    if _is_news_to(idle, calls, job):
        return _hang(calls, calls.values(), f"{evidence}, whose dumps have no such call.", _SAME_CALLS)
    doubt = "The dumps single out nobody: either that is a call too many, or those ranks have all stopped early."
    advice = "Check that every rank gets as many batches, and read their logs."
    return _hang((), calls.values(), f"{evidence}. {doubt}", advice)


def _stopped(job: Job) -> Finding | None:
    """The ranks that others wait for, and that wait for nobody."""
    behind = _left_behind(job)
    waits = [wait for rank, own in job.waits.items() if rank not in behind for wait in own]
    idle = job.idle & frozenset().union(*{wait.awaited for wait in waits})
    if not idle and len(job.idle) == 1 and not job.absent:
        unlisted = [wait for wait in waits if not wait.call.group.members and not wait.call.group.is_default]
        idle = job.idle if unlisted else idle  # it may be a member that has never used the group
    if not waits or not (idle or behind):
        return None
    wait = next((each for each in waits if each.awaited & idle), waits[0])
    waiting = _waiting(job.waits.keys() - behind.keys(), wait)
    if behind:
        rank, call = min(behind.items())
        evidence = f"Rank {rank} has not finished {_title(call)}, and its peers have gone further. {waiting}"
        evidence += f" Nothing is unfinished on {_named(idle)}." if idle else ""
        return _hang(idle | behind.keys(), behind.values(), evidence, _DEVICE)
    if len(job.idle) > 1 and any(job.dumps[rank].has_unlisted_sends for rank in idle):
        evidence = (
            f"{waiting} The dumps single out nobody: any of {_named(job.idle)} may be waiting in a send or a receive, "
            "which this torch's gloo does not record."
        )
        return _hang((), [wait.call], evidence, "Look at those ranks' stacks, as with `py-spy dump`.")
    last = [call for rank in sorted(idle) for call in job.dumps[rank].calls[-1:]]
    if job.absent and any(call.state is State.RETURNED for call in last):
        evidence = (
            f"{waiting} The dumps single out nobody: the last call of {_named(idle)} may have failed for want of "
            f"{_named(job.absent)}, which this torch's gloo would not show."
        )
        return _hang((), [wait.call], evidence, _GATHER)
    if len(idle) >= 2 * (len(job.waits) + len(job.absent)):
        return _outnumbered(job, idle, wait)
    evidence = f"Nothing is unfinished on {_named(idle)}, which the others wait for. {waiting}"
    if any(call.location for call in last):
        evidence += " The line above is that of the last call before the stop."
    return _hang(idle, last, evidence, _LEFT)


def _never_started(job: Job) -> Finding | None:
    """A rank's device has not reached its oldest call, though no other holds it up and a peer's device has."""
    started = {key for key, calls in job.collectives.items() if any(c.state is State.STARTED for c in calls.values())}
    late = {
        rank: call
        for rank, ((_, call, _), *_) in job.waits.items()
        if (call.group, call.number) in started
        and not any(each.state is State.STARTED for each in job.dumps[rank].calls)
        and call is not job.dumps[rank].calls[0]  # before which the buffer may have lost what it waits in
    }
    if not late:
        return None
    evidence = f"The device of {_named(late)} has not reached {_title(late[min(late)])}, which its peers have started."
    return _hang(late, late.values(), evidence, _DEVICE)


def _gone(job: Job) -> Finding | None:
    """Of several ranks without a dump, some may only be waiting."""
    wait = next((wait for waits in job.waits.values() for wait in waits if wait.awaited & job.absent), None)
    if wait is None:
        return None
    evidence = f"There is no dump of {_named(job.absent)}. {_waiting(job.waits, wait)}"
    if len(job.absent) == 1 and not job.idle:
        advice = "Read the end of its log: a rank that was killed writes no dump. If it wrote one, give that too."
        return _hang(job.absent, (), f"{evidence} None of them holds the others up.", advice)
    return _hang((), [wait.call], f"{evidence} The dumps that are here single out nobody.", _GATHER)


def _astray(job: Job) -> Finding | None:
    """In a deadlock across groups: the few that are alone in their call, if all the others wait because of them."""
    oldest = {rank: waits[0] for rank, waits in job.waits.items()}
    sizes = {group: len(job.members(group)) for group in {wait.call.group for wait in oldest.values()}}
    few = {
        rank: call
        for rank, call, awaited in oldest.values()
        if call.number is not None and 2 * len(awaited) > sizes[call.group] and awaited <= oldest.keys()
    }
    if len({(call.group, call.number) for call in few.values()}) != 1:
        return None
    rank, call = min(few.items())
    held = set(few)
    while more := {n for n, wait in oldest.items() if n not in held and wait.awaited and wait.awaited <= held}:
        held |= more
    if held != oldest.keys() or (len(few) > 1 and not _is_news_to(oldest[rank].awaited, few, job)):
        return None
    other = min(held - few.keys())
    evidence = (
        f"Only {_named(few)} entered {_title(call)}. The others wait for that elsewhere, as rank {other} does in "
        f"{_title(oldest[other].call)}."
    )
    return _hang(few, few.values(), evidence, _SAME_CALLS)


def _at_rarest_line(job: Job) -> Finding | None:
    calls = {rank: waits[0].call for rank, waits in job.waits.items()}
    if len({(call.group, call.number) for call in calls.values()}) != 1:
        return None
    if any(call.number is None or call.location is None for call in calls.values()):
        return None
    if not (odd := _odd_ones({rank: call.location for rank, call in calls.items()})):
        return None
    usual = calls[min(calls.keys() - set(odd))]
    evidence = f"The others wait in {_title(usual)}. On {_named(odd)} that call comes from another line."
    return _hang(odd, [calls[rank] for rank in odd], evidence, _SAME_CALLS)


def _nobody(job: Job) -> Finding | None:
    """There is no hang if the only unfinished calls are the last ones of a job, which others have finished."""
    waits = {rank: own[0] for rank, own in job.waits.items()}
    unlisted = [rank for rank, dump in job.dumps.items() if dump.has_unlisted_waits]
    if unlisted:
        evidence = f"The counters of {_named(unlisted)} show unfinished calls, but no entries single out anybody."
        return _hang((), (), evidence, "Write the dumps with their collectives.")
    if waits.keys() <= _left_behind(job).keys():
        return None
    is_deadlock = any(wait.awaited for wait in waits.values())
    why = "they wait for each other" if is_deadlock else "every member has entered the calls that they wait in"
    evidence = f"{_waiting(waits, waits[min(waits)])} The dumps single out nobody: {why}."
    return _hang((), [wait.call for wait in waits.values()], evidence, _SAME_CALLS if is_deadlock else _NETWORK)


def judge(dumps: list[Dump]) -> tuple[Finding | None, list[str]]:
    """The hang, if there is one, and notes on what the dumps cannot tell."""
    job = Job(dumps)
    notes = [f"There is no dump of {_named(job.absent)}."] if job.absent else []
    if job.early:
        return None, [
            *notes,
            f"The dumps are not of one moment: others have gone past collectives that {_named(job.early)} had not "
            "entered. Either the job was still running, or some dumps are of an earlier run.",
        ]
    tests = (_mismatched, _stopped, _never_started, _gone, _astray, _at_rarest_line, _nobody)
    for test in tests:
        if (finding := test(job)) is not None:
            return finding, notes
    if not any(dump.calls for dump in dumps):
        notes.append("The dumps list no call. If the recorder was off, set TORCH_FR_BUFFER_SIZE=2000.")
    elif job.waits:
        notes.append(f"On {_named(job.waits)} a collective is unfinished that its other members have finished.")
    elif any(call.state is State.RETURNED for dump in dumps for call in dump.calls[-1:]):
        notes.append("This torch's gloo records no send or receive, and marks a failed call like a finished one.")
    return None, notes
