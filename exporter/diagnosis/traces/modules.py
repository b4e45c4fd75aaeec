"""The time and the FLOPs of each module in a trace."""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import cached_property
from itertools import dropwhile

from ...core.profile import ModuleRow, folded_path
from .events import COMPILED_RANGES, Event
from .module_calls import Call, ModuleCalls
from .nesting import Nesting
from .rates import flops_of
from .spans import MICROSECOND, Span, length
from .work import Piece

MAX_ROWS = 60
_MULTIPLYING = ("matmul", "attention")


@dataclass
class Operation:
    """One of torch's operators with all that it ran, or a kernel that belongs to none. It is read once it is whole."""

    event: Event
    pieces: list[Piece] = field(default_factory=list)
    is_repeated: bool = False
    is_opaque: bool = False  # it is compiled or a library's own, so its work is not known

    @cached_property
    def time(self) -> float:
        return sum(length(piece.spans) for piece in self.pieces)

    @cached_property
    def multiplies(self) -> bool:
        return any(piece.kind in _MULTIPLYING for piece in self.pieces)

    @cached_property
    def values(self) -> list[int]:
        """Of each of its tensors."""
        return [math.prod(shape) for shape in self.event.shapes() if shape]

    @cached_property
    def flops(self) -> float | None:
        """Attention that is told to be causal does half of its pairs."""
        if not self.multiplies:
            return 0
        flops = flops_of(self.event)
        return flops / 2 if flops and _is_causal(self.event) else flops


def _is_causal(operator: Event) -> bool:
    """In the operators of a fused attention, that is the first flag after the dropout's probability."""
    if not operator.name.startswith(("aten::_scaled_dot_product", "aten::_flash_attention")):
        return False
    later = dropwhile(lambda value: "." not in str(value), operator.listed("values"))
    return next((value for value in later if value in ("True", "False")), None) == "True"


@dataclass
class OwnWork:
    """What one call did itself. Times are in microseconds."""

    operations: list[Operation] = field(default_factory=list)
    idle: list[Span] = field(default_factory=list)  # in which the host was in it, and nothing ran

    @property
    def time(self) -> float:
        return length(self.idle) + sum(operation.time for operation in self.operations)


def _operation_of(piece: Piece, nesting: Nesting, has_device: bool) -> tuple[Event, bool]:
    """The event that stands for it, and whether it is opaque."""
    if piece.operator is not None:
        return piece.operator, False
    around = list(nesting.around(piece.event))
    if operators := [event for event in around if event.name.startswith("aten::")]:
        return operators[-1], False
    is_custom = any("::" in event.name and "autograd::" not in event.name for event in around)
    return piece.event, has_device or is_custom or any(event.name.startswith(COMPILED_RANGES) for event in around)


def own_work(
    calls: ModuleCalls, nesting: Nesting, pieces: list[Piece], idle: list[Span], has_device: bool
) -> dict[Call, OwnWork]:
    """A kernel is the work of the call that launched it. Collectives are nobody's."""
    work = {call: OwnWork() for call in calls.calls}
    operations: dict[Event, Operation] = {}
    for piece in pieces if work else ():
        on_host = nesting.parent(piece.event) if has_device else piece.event
        if on_host is None or piece.kind == "exposed_communication":
            continue
        if (owner := calls.owner_of(on_host)).call is not None:
            event, is_opaque = _operation_of(piece, nesting, has_device)
            if event not in operations:
                operations[event] = Operation(event, [], owner.is_repeated, is_opaque)
                work[owner.call].operations.append(operations[event])
            operations[event].pieces.append(piece)
    for call, span in calls.during(idle):
        work[call].idle.append(span)
    return work


def name_of(calls: Iterable[Call]) -> str:
    """Of calls whose paths fold alike."""
    paths = {call.path for call in calls}
    return paths.pop() if len(paths) == 1 else folded_path(paths.pop())


def forwards_in(work: dict[Call, OwnWork]) -> int:
    """The calls of the model, which is the outermost module with the most FLOPs."""
    roots: dict[Call, Call] = {}
    flops: dict[str, float] = defaultdict(float)
    for call, own in work.items():  # each comes after the one that calls it
        roots[call] = call if call.parent is None else roots[call.parent]
        flops[roots[call].path] += sum(each.flops or 0 for each in own.operations)
    model = max(flops, key=flops.__getitem__)
    return max(1, sum(call.parent is None and not call.is_repeated and call.path == model for call in work))


def rows_of(work: dict[Call, OwnWork]) -> list[ModuleRow]:
    """The FLOPs leave out forwards that were repeated, as the MFU does. The time has them."""
    alike: dict[tuple[str, str], list[Call]] = defaultdict(list)
    for call in work:
        alike[folded_path(call.path), call.type].append(call)
    rows = []
    for (_, kind), calls in alike.items():
        flops = [each.flops for call in calls for each in work[call].operations if not each.is_repeated]
        seconds = sum(work[call].time for call in calls) * MICROSECOND
        known = None if None in flops else float(sum(filter(None, flops)))
        rows.append(ModuleRow(name=name_of(calls), type=kind, seconds=seconds, flops=known))
    return sorted((row for row in rows if row["seconds"]), key=lambda row: -row["seconds"])[:MAX_ROWS]
