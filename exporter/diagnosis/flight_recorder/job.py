"""The ranks' dumps side by side: which call each waits in, and for whom."""

from collections import defaultdict
from itertools import dropwhile
from typing import NamedTuple

from .dump import Call, Dump, Group, State

Collective = tuple[Group, int]


class Wait(NamedTuple):
    rank: int
    call: Call
    awaited: frozenset[int]  # the ranks that have not entered it


def needs_everyone(call: Call) -> bool:
    """Whether it can finish on one rank only after all have entered it. The root of a broadcast need not wait."""
    return call.operation.lstrip("_").startswith(("all", "barrier", "reduce_scatter"))


class Job:
    def __init__(self, dumps: list[Dump]) -> None:
        self.dumps = {dump.rank: dump for dump in dumps}
        groups = {group for dump in dumps for group in dump.groups}
        self.world = frozenset(range(1 + max(*self.dumps, *(max(each.members, default=0) for each in groups), 0)))
        self.absent = self.world - self.dumps.keys()
        self.collectives: dict[Collective, dict[int, Call]] = defaultdict(dict)
        self.entered: dict[Group, dict[int, int]] = defaultdict(dict)  # each rank's last number
        self.finished: dict[Group, dict[int, int]] = defaultdict(dict)
        for dump in dumps:
            for group, number in dump.finished.items():
                self.finished[group][dump.rank] = number
            for call in dump.calls:
                if call.number is not None:
                    self.collectives[call.group, call.number][dump.rank] = call
                    self.entered[call.group][dump.rank] = call.number
        for (group, number), calls in self.collectives.items():
            if number == 1 and group.is_default and any(call.state is State.RETURNED for call in calls.values()):
                self.entered[group].update((dump.rank, 0) for dump in dumps if not dump.calls)
        self.fewest = {group: min(numbers.values()) for group, numbers in self.entered.items()}
        self.early: set[int] = set()  # whose dumps were written before what the others show
        self._failed: set[tuple[int, Group]] = set()
        self._compare_times()
        self._awaited: dict[Collective, frozenset[int]] = {}
        self._transfers = {
            (dump.rank, call.group, call.peer, call.operation)
            for dump in dumps
            for call in dump.calls
            if call.peer is not None and call.is_unfinished
        }
        self.waits = {dump.rank: waits for dump in dumps if (waits := self._waits_of(dump))}
        self.idle = {dump.rank for dump in dumps if dump.rank not in self.waits and not dump.has_unlisted_waits}

    def members(self, group: Group) -> frozenset[int]:
        """Where the dumps do not list them, those that have used it."""
        return frozenset(group.members) or (self.world if group.is_default else frozenset(self.entered.get(group, ())))

    def _compare_times(self) -> None:
        """A collective that a member never entered has not succeeded, unless that member's dump is the older one.

        A failure raises, so a rank that has gone on to another line or to the next step has had none.
        """
        passed: dict[Group, int] = defaultdict(int)
        for dump in self.dumps.values():
            leads = defaultdict(list)
            for call in dump.calls:
                if call.number is not None and call.number > self.fewest[call.group]:
                    if call.state is State.FINISHED and needs_everyone(call):
                        passed[call.group] = max(passed[call.group], call.number)
                    elif call.state is State.RETURNED:
                        leads[call.group].append(call)
            for group, calls in leads.items():
                lead = list(dropwhile(lambda call: not needs_everyone(call), calls))
                if any(call.location != lead[0].location or call.data == lead[0].data for call in lead[1:]):
                    passed[group] = max(passed[group], lead[0].number or 0)
                else:
                    self._failed.add((dump.rank, group))
        for group, number in passed.items():
            self.early.update(rank for rank, last in self.entered[group].items() if last < number)

    def _awaited_in(self, rank: int, call: Call) -> frozenset[int]:
        if call.number is None:
            answer = (call.peer, call.group, rank, "recv" if call.operation == "send" else "send")
            return frozenset(() if call.peer is None or answer in self._transfers else (call.peer,))
        key = (call.group, call.number)
        if key not in self._awaited:
            entered = self.entered[call.group]
            self._awaited[key] = frozenset(n for n in self.members(call.group) if entered.get(n, -1) < call.number)
        return self._awaited[key]

    def _waits_of(self, dump: Dump) -> list[Wait]:
        """The oldest first. Of a group's collectives only the oldest counts, and the first that a member lacks."""
        waits: dict[tuple[Group, int | None, str, bool], Wait] = {}
        for call in dump.calls:
            is_ahead = call.number is not None and call.number > self.fewest[call.group]
            has_failed = is_ahead and call.state is State.RETURNED and (dump.rank, call.group) in self._failed
            if call.is_unfinished or has_failed:
                key = (call.group, call.peer, call.operation if call.number is None else "", is_ahead)
                if key not in waits:
                    waits[key] = Wait(dump.rank, call, self._awaited_in(dump.rank, call))
        return list(waits.values())
