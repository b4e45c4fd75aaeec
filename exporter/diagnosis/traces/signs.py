"""The time in a trace that each known way of being slow accounts for."""

import math
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable

from ...core.profile import Place
from .events import Event, Trace
from .locations import Locations
from .module_calls import FETCH
from .nesting import Nesting
from .spans import Span, length, union, without
from .work import Piece, without_parameters

LAUNCH_GAP = 1000.0  # microseconds. In a longer gap the host did more than launch the next kernel
LAUNCH_DELAY = 10.0  # from a launch to its kernel's start on an idle device, and from a sync's last kernel to its end
LEAST_PLACED = 0.25  # of the time of a sign, for one function to be named
_TF32_KERNEL = re.compile(r"tf32|tensorop_s1688(gemm|dgrad|wgrad|fprop)(?!.*f16)")
_FP32_KERNEL = re.compile(r"sgemm|scudnn|simt_s|f32f32_f32f32|_engine<float|^Cijk_\w{4}_\w{4}_S[_B]")
_SYNC = re.compile(r"(cuda|hip|cu)((Stream|Device|Event|Ctx)Synchronize|Memcpy(WithStream)?$|MemcpyAsync)")
_ALLOCATION = re.compile(r"[a-z]+(Malloc|Free|HostAlloc|Mem(Alloc|Free|Create|Release|Map|Unmap|SetAccess))")
_SOFTMAX = ("aten::_softmax", "aten::_softmax_backward_data", "aten::_safe_softmax")


def _time_of(pieces: Iterable[Piece]) -> float:
    return length(union(span for piece in pieces for span in piece.spans))


def _ranges(trace: Trace, prefix: str) -> list[Span]:
    return union((event.ts, event.end) for event in trace.operators if event.name.startswith(prefix))


def _precision(piece: Piece) -> str:
    name = without_parameters(piece.event.name)
    if _TF32_KERNEL.search(name):
        return "tf32"
    is_float = piece.operator is not None and piece.operator.listed("types")[:1] == ["float"]
    return "fp32" if is_float or _FP32_KERNEL.search(name) else ""


def _scores_of(event: Event) -> set[tuple[int, ...]]:
    """Its operands, and a batched product's result, as (batch, rows, columns)."""
    shapes = [shape for shape in event.shapes() if len(shape) > 2]
    if event.name == "aten::bmm" and len(shapes) == 2:
        shapes.append((*shapes[0][:2], shapes[1][-1]))
    return {(math.prod(shape[:-2]), *shape[-2:]) for shape in shapes}


def eager_attention(trace: Trace, nesting: Nesting, pieces: list[Piece]) -> list[Piece]:
    """All that reads or makes a matrix of scores: the result of a batched product, which goes through a softmax."""
    scores = {shape for event in trace.operators if event.name in _SOFTMAX for shape in _scores_of(event)}
    scores &= {
        shape for event in trace.operators if scores and event.name == "aten::bmm" for shape in _scores_of(event)
    }
    touching = {event for event in trace.operators if scores and not scores.isdisjoint(_scores_of(event))}
    return [piece for piece in pieces if touching and not touching.isdisjoint(nesting.around(piece.event))]


def _unfused_updates(trace: Trace, nesting: Nesting, pieces: list[Piece]) -> tuple[list[Piece], list[Span]]:
    """The work of the optimizers' steps that launched nothing fused, and when the host was in them."""
    steps = {event for event in trace.operators if event.name.startswith("Optimizer.step#")}
    inside: dict[Event, list[Piece]] = defaultdict(list)
    for piece in pieces if steps else ():
        if step := next(filter(steps.__contains__, nesting.around(piece.event)), None):
            inside[step].append(piece)
    is_fused = re.compile(r"fused|Adam\w*Functor|LAMB|^triton_|Compiled", re.IGNORECASE).search
    unfused = {step: own for step, own in inside.items() if not any(is_fused(piece.event.name) for piece in own)}
    return [piece for own in unfused.values() for piece in own], union((step.ts, step.end) for step in unfused)


def _within(spans: list[Span], ranges: list[Span]) -> list[Span]:
    return without(spans, without(spans, ranges))


def _device_gaps(
    trace: Trace, nesting: Nesting, pieces: list[Piece], gaps: list[Span]
) -> tuple[dict[str, list[Span]], list[tuple[Event, float]]]:
    """Why the device had nothing to do, and the idle time after each sync.

    A gap before work that was already queued is nobody's fault.
    """
    syncs = [call for call in trace.calls if _SYNC.match(call.name) and call.dur > 2 * LAUNCH_DELAY]
    syncs.sort(key=lambda call: call.end)
    sync_ends = [call.end for call in syncs]
    allocations = union((call.ts, call.end) for call in trace.calls if _ALLOCATION.match(call.name))
    launches = {piece.event.ts: launch.end for piece in pieces if (launch := nesting.parent(piece.event))}
    found: dict[str, list[Span]] = {sign: [] for sign in ("sync", "launches", "host", "unexplained")}
    after_syncs = []
    for start, end in gaps:
        left, index = without([(start, end)], allocations), bisect_left(sync_ends, start)
        if launches.get(end, -math.inf) + LAUNCH_DELAY <= start:
            found["unexplained"] += left
        elif index < len(syncs) and sync_ends[index] < min(end, start + LAUNCH_GAP):
            found["sync"] += left
            after_syncs.append((syncs[index], length(left)))
        else:
            found["launches" if length(left) < LAUNCH_GAP else "host"] += left
    return found | {"allocator": _within(gaps, allocations)}, after_syncs


def _place(times: dict[str | None, float], whole: float) -> Place | None:
    location = max(filter(None, times), key=times.__getitem__, default=None)
    if location is None or times[location] <= LEAST_PLACED * whole:
        return None
    return Place(location=location, share=min(1.0, times[location] / whole))


def signs_of(
    trace: Trace, nesting: Nesting, pieces: list[Piece], idle: list[Span], scores: list[Piece]
) -> tuple[dict[str, float], dict[str, Place]]:
    """Microseconds by sign, and where in the program they arise. No idle time is under two signs.

    `scores` are the pieces of `eager_attention`.
    """
    fetches = _ranges(trace, FETCH)
    updates, update_ranges = _unfused_updates(trace, nesting, pieces)
    not_fetching = without(idle, fetches)
    gaps = without(not_fetching, update_ranges)
    idling = {"loader": _within(idle, fetches)}
    working = {"eager_attention": scores}
    after_syncs: list[tuple[Event, float]] = []
    if trace.has_device:
        device_gaps, after_syncs = _device_gaps(trace, nesting, pieces, gaps)
        idling |= device_gaps
        products = [piece for piece in pieces if piece.kind == "matmul"]
        for precision in ("tf32", "fp32"):
            working[precision] = [piece for piece in products if _precision(piece) == precision]
        named = {piece.event for piece in (*working["eager_attention"], *updates)}
        working["elementwise"] = [
            piece for piece in pieces if "elementwise_kernel" in piece.event.name and piece.event not in named
        ]
    else:
        idling["host"] = [gap for gap in gaps if gap[1] - gap[0] > LAUNCH_GAP]
    signs = {sign: length(spans) for sign, spans in idling.items()}
    signs |= {sign: _time_of(own) for sign, own in working.items()}
    signs["optimizer"] = _time_of(updates) + length(not_fetching) - length(gaps)
    if not trace.frames:
        return signs, {}

    locations = Locations(trace)
    times = {sign: locations.during(idling.get(sign, ())) for sign in ("loader", "host", "allocator")}
    times["sync"] = locations.of(after_syncs)
    for sign in ("eager_attention", "elementwise"):
        times[sign] = locations.of(
            (nesting.parent(piece.event) if trace.has_device else piece.event, length(piece.spans))
            for piece in working.get(sign, ())
        )
    return signs, {
        sign: place for sign, own in times.items() if signs.get(sign) and (place := _place(own, signs[sign]))
    }
