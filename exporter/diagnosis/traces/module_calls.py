"""Which module's call each moment of a trace belongs to, in forward and in backward.

The calls are the agent's labels, or the frames that torch adds to a trace with stacks. A node of the backward belongs
to the call whose operator made it, which has the same sequence number.
"""

import math
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from ...core.profile import MODULE_LABEL, UNKNOWN_PATH
from .events import Event, Trace
from .spans import Span

NODE, FETCH = "autograd::engine::evaluate_function: ", "enumerate(DataLoader)"
MAX_NAME_LENGTH = 120


@dataclass(eq=False)
class Call:
    """One call of a module."""

    path: str
    type: str
    size: int  # the values in its first argument, or 0 if that is unknown
    parent: "Call | None"
    is_repeated: bool  # by activation checkpointing
    children: list["Call"] = field(default_factory=list)


class Owner(NamedTuple):
    """What a thread is doing."""

    call: Call | None
    in_backward: bool = False
    is_repeated: bool = False
    is_fetching: bool = False  # a batch, whose transforms may be modules too


_NOBODY = Owner(None)


def _call_of(event: Event, outer: Owner) -> Call | None:
    """None for a module that is no part of a model, and is called by one that is."""
    parent = outer.call
    kind, path, size = [*event.name.removeprefix(MODULE_LABEL).split(" "), "", ""][:3]
    if not path:  # torch's own frame, which reads `Linear_3`
        instance, kind = kind, kind.rpartition("_")[0] or kind
        path = instance if parent is None or parent.parent is None else f"{parent.path}.{instance}"
    elif path == UNKNOWN_PATH and parent is not None:
        return None
    path = kind if path == UNKNOWN_PATH else path
    values = int(size) if size.isdecimal() and len(size) < 20 else 0
    return Call(path[-MAX_NAME_LENGTH:], kind[:MAX_NAME_LENGTH], values, parent, outer.in_backward)


class ModuleCalls:
    """Of one trace."""

    def __init__(self, trace: Trace) -> None:
        self.calls: list[Call] = []
        self._starts: dict[str, list[float]] = defaultdict(list)  # by thread, as are the owners from then on
        self._owners: dict[str, list[Owner]] = defaultdict(list)
        labels = [event for event in trace.operators if event.name.startswith(MODULE_LABEL)]
        frames = [] if labels else [event for event in trace.frames if event.name.startswith(MODULE_LABEL)]
        if labels or frames:
            self._follow(sorted([*frames, *trace.operators], key=lambda event: (event.ts, -event.dur)))

    def _follow(self, events: list[Event]) -> None:
        stacks: dict[str, list[tuple[float, Owner]]] = defaultdict(lambda: [(math.inf, _NOBODY)])
        # Forwards that are repeated in backward may be on another thread, which counts by itself.
        makers: dict[tuple[bool, int], Call | None] = {}
        for event in events:
            thread, sequence = str(event.tid), None if event.args is None else event.args.sequence
            stack = stacks[thread]
            self._leave(thread, stack, event.ts)
            end, outer = stack[-1]
            if outer.is_fetching:
                continue
            if event.name.startswith(FETCH):
                owner = Owner(None, is_fetching=True)
            elif event.name.startswith(MODULE_LABEL) and (call := _call_of(event, outer)) is not None:
                self.calls.append(call)
                if call.parent is not None and not call.is_repeated:
                    call.parent.children.append(call)
                owner = Owner(call, outer.in_backward, outer.in_backward)
            elif event.name.startswith(NODE):
                owner = Owner(None if sequence is None else makers.get((outer.in_backward, sequence)), True)
            else:
                if sequence is not None and (outer.is_repeated or not outer.in_backward):
                    makers[outer.is_repeated, sequence] = outer.call
                continue
            stack.append((min(end, event.end), owner))
            self._change(thread, event.ts, owner)
        for thread, stack in stacks.items():
            self._leave(thread, stack, math.inf)

    def _leave(self, thread: str, stack: list[tuple[float, Owner]], now: float) -> None:
        while len(stack) > 1 and stack[-1][0] <= now:
            self._change(thread, stack.pop()[0], stack[-1][1])

    def _change(self, thread: str, moment: float, owner: Owner) -> None:
        self._starts[thread].append(moment)
        self._owners[thread].append(owner)

    def owner_of(self, event: Event) -> Owner:
        """Of an event of the host."""
        thread = str(event.tid)
        index = bisect_right(self._starts.get(thread, ()), event.ts) - 1
        return _NOBODY if index < 0 else self._owners[thread][index]

    def during(self, spans: Iterable[Span]) -> Iterator[tuple[Call, Span]]:
        """The parts of these spans in which a thread was in a call."""
        for start, end in spans:
            for thread, starts in self._starts.items():
                index = max(0, bisect_right(starts, start) - 1)
                while index < len(starts) - 1 and starts[index] < end:
                    if (call := self._owners[thread][index].call) is not None:
                        yield call, (max(start, starts[index]), min(end, starts[index + 1]))
                    index += 1
