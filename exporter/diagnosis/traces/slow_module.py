"""Finding the module that takes far more time than its work explains.

The yardstick is the rest of the same trace: its rate of products, its time for a value, and its time for an operator.
So it needs no figure for the device, and a machine that is slow all over has no slow module.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable
from dataclasses import dataclass
from itertools import zip_longest
from statistics import median_low

from ...core.profile import SlowModule, folded_path
from .events import Event
from .module_calls import Call
from .modules import Operation, OwnWork, name_of
from .spans import MICROSECOND, length

LEAST_TIMES = 3.0  # what its work explains
LEAST_SHARE = 0.15  # of the profile, that it takes beyond that
OPERAND_PASSES = 4  # of a product over its operands, as where it must reorder them
LARGE_VALUES, LARGE_TIME = 10_000, 10.0  # from which an operator moves data, and is no view or mere launch
DEPTHWISE_SLOWDOWN = 16  # such a convolution is no matrix product, and cannot reach the rate of one
EXCUSED_OPERATIONS = 16  # the longest that are no products. A norm or an activation has so many, with its backward
USUAL_OPERATIONS = 100  # of one call with its backward. The cost of launching that many is excused
LEAST_GAP = 1.0
INFLATION = 16
LEAST_PIECES, OPERATIONS_OF_A_PIECE = 8, 3
NAMED_KERNELS, MAX_KERNEL_NAME = 3, 60


@dataclass(frozen=True)
class Yardstick:
    """In microseconds."""

    for_flop: float
    for_value: float
    for_operation: float  # that does next to nothing, with the gap before it


def _weighted_median(pairs: Iterable[tuple[float, float]]) -> float:
    """Of the first of each pair, by the second."""
    ordered = sorted(pairs)
    left = sum(weight for _, weight in ordered) / 2
    for value, weight in ordered:
        if (left := left - weight) <= 0:
            return value
    return 0.0


def _yardstick(work: dict[Call, OwnWork]) -> Yardstick | None:
    """None without shapes."""
    operations = [operation for own in work.values() for operation in own.operations]
    products = [each for each in operations if each.flops]
    others = [each for each in operations if not each.multiplies and any(each.values)]
    if not products or not others:
        return None
    large = [each for each in others if sum(each.values) >= LARGE_VALUES and each.time >= LARGE_TIME]
    # Each kind of module has one say, or one that is called very often would set its own yardstick.
    gaps = {folded_path(call.path): length(own.idle) / (len(own.operations) + 1) for call, own in work.items()}
    between = max(LEAST_GAP, median_low(gaps.values()))
    return Yardstick(
        for_flop=_weighted_median((each.time / (each.flops or 1), each.flops or 0) for each in products),
        for_value=median_low([each.time / sum(each.values) for each in large] or [0.0]),
        for_operation=between + sorted(each.time for each in operations)[len(operations) // 10],
    )


def _is_depthwise(operator: Event) -> bool:
    if "convolution" not in operator.name:
        return False
    weight = operator.shapes()[2 if operator.name.endswith("backward") else 1]
    return weight[1:2] == (1,)


def _inflated_size(operation: Operation) -> int | None:
    """That of its result, if it broadcasts its operands to a far larger one, as a product that is written out does."""
    if operation.event.name not in ("aten::mul", "aten::sub", "aten::add") or len(operation.values) != 2:
        return None
    left, right = (shape[::-1] for shape in operation.event.shapes() if shape)
    size = math.prod(map(max, zip_longest(left, right, fillvalue=1)))
    return size if size >= INFLATION * max(operation.values) else None


def _explained(own: OwnWork, yardstick: Yardstick, named: Collection[Event]) -> float:
    time, others = 0.0, []
    inflated = {_inflated_size(operation) for operation in own.operations} - {None}
    for operation in own.operations:
        if operation.is_opaque or operation.flops is None or operation.pieces[0].event in named:
            time += operation.time
        elif operation.flops:
            flops = operation.flops * (DEPTHWISE_SLOWDOWN if _is_depthwise(operation.event) else 1)
            needed = flops * yardstick.for_flop + OPERAND_PASSES * sum(operation.values) * yardstick.for_value
            time += min(operation.time, needed)
        elif inflated.isdisjoint([*operation.values, _inflated_size(operation)]):
            others.append(operation.time)
    time += sum(sorted(others)[-EXCUSED_OPERATIONS:])
    return time + min(len(own.operations) + 1, USUAL_OPERATIONS) * yardstick.for_operation


def _pieces_of(call: Call, own: OwnWork) -> list[Call]:
    """The calls that it makes in a loop over pieces of its input, such as experts or time steps."""
    alike: dict[str, list[Call]] = defaultdict(list)
    for child in call.children if call.parent is not None else ():
        alike[folded_path(child.path)].append(child)
    pieces = []
    for calls in alike.values():
        # Unlike a stack of layers, a loop calls one module again and again, splits its input, or picks each piece.
        is_loop = (
            len({each.path for each in calls}) == 1
            or sum(each.size for each in calls) == call.size
            or len(own.operations) >= OPERATIONS_OF_A_PIECE * len(calls)
        )
        if is_loop and len(calls) >= LEAST_PIECES and all(0 < 2 * each.size <= call.size for each in calls):
            pieces += calls
    return pieces


def _with_loops(work: dict[Call, OwnWork]) -> dict[Call, OwnWork]:
    """What such a loop calls counts as the work of the call that has the loop."""
    heads: dict[Call, Call] = {}
    joined: dict[Call, OwnWork] = defaultdict(OwnWork)
    for call, own in work.items():  # each comes before those that it calls
        head = heads.get(call, call)
        inner = call.children if head is not call else _pieces_of(call, own)
        heads |= dict.fromkeys(inner, head)
        joined[head].operations += own.operations
        joined[head].idle += own.idle
    return joined


def _describe(calls: list[Call], work: list[OwnWork], excess: float) -> SlowModule:
    operations: list[Operation] = [operation for own in work for operation in own.operations]
    kernels: dict[str, float] = defaultdict(float)
    for piece in (piece for operation in operations for piece in operation.pieces):
        kernels[piece.event.name.removeprefix("void ")[:MAX_KERNEL_NAME]] += length(piece.spans)
    time = sum(own.time for own in work)
    return SlowModule(
        name=name_of(calls),
        type=calls[0].type,
        seconds=time * MICROSECOND,
        explained_seconds=(time - excess) * MICROSECOND,
        operators=len(operations) // len(calls),
        kernels=sorted(kernels, key=kernels.__getitem__, reverse=True)[:NAMED_KERNELS],
        idle_share=sum(length(own.idle) for own in work) / time,
    )


def slow_module(
    work: dict[Call, OwnWork], whole: float, named: Collection[Event]
) -> tuple[SlowModule, list[OwnWork]] | None:
    """With the work of its calls. `whole` is the profile's time, and another finding accounts for the `named` work."""
    if (yardstick := _yardstick(work)) is None:
        return None
    work = _with_loops(work)
    by_module: dict[tuple[str, str, bool], list[Call]] = defaultdict(list)
    for call in work:
        by_module[call.path, call.type, call.is_repeated].append(call)
    excesses: dict[tuple[str, str], float] = defaultdict(float)
    slow: dict[tuple[str, str], list[Call]] = defaultdict(list)
    for (path, kind, _), calls in by_module.items():
        # A pause that comes in one call, as for the garbage collector, is not the module's.
        times = [(work[call].time, _explained(work[call], yardstick, named)) for call in calls]
        if len(calls) == 1:
            times = [(times[0][0] - max((end - start for start, end in work[calls[0]].idle), default=0), times[0][1])]
        time, explained = median_low(times)
        if time > LEAST_TIMES * explained:
            excesses[folded_path(path), kind] += min(len(calls) * (time - explained), sum(a - b for a, b in times))
            slow[folded_path(path), kind] += calls
    worst = max(excesses, key=excesses.__getitem__, default=None)
    if worst is None or excesses[worst] < LEAST_SHARE * whole:
        return None
    own = [work[call] for call in slow[worst]]
    return _describe(slow[worst], own, excesses[worst]), own
