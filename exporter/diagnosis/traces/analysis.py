"""From a trace file to a Profile."""

from collections import defaultdict
from pathlib import Path

from ...core.job_settings import JobSettings
from ...core.profile import CPU, DEVICE_TIME_KINDS, UNKNOWN_DEVICE, Kernel, Profile
from ...runtime.collector import collector_paused
from .events import COMPILED_RANGES, Event, NotATraceError, Trace, read_trace
from .module_calls import ModuleCalls
from .modules import forwards_in, own_work, rows_of
from .nesting import Nesting
from .rates import flops_by_piece
from .signs import eager_attention, signs_of
from .slow_module import slow_module
from .spans import MICROSECOND, Span, length, union, without
from .work import Piece, device_pieces, host_pieces

TOP_KERNELS = 8
MAX_NAME_LENGTH = 120
LEAST_KNOWN_SHARE = 0.5  # of the time of some kernels, for the rate of those with known shapes to stand for them all
_COMPILED = (*COMPILED_RANGES, "triton_poi_", "triton_red_", "triton_per_")


def split(pieces: list[Piece]) -> tuple[dict[str, float], list[Span]]:
    """Each instant goes to the first kind that is running. Returns the time of each kind, and when none was."""
    spans = [span for piece in pieces for span in piece.spans]
    left = [(min(start for start, _ in spans), max(end for _, end in spans))]
    times = {}
    for kind in DEVICE_TIME_KINDS[:-1]:
        before, left = left, without(left, union(span for each in pieces if each.kind == kind for span in each.spans))
        times[kind] = max(0.0, length(before) - length(left))
    return times | {"idle": length(left)}, left


def _time(pieces: list[Piece]) -> float:
    return sum(length(piece.spans) for piece in pieces)


def _rate(pieces: list[Piece], flops: dict[Event, float]) -> float | None:
    known = [piece for piece in pieces if piece.event in flops]
    if not _time(known) or _time(known) < LEAST_KNOWN_SHARE * _time(pieces):
        return None
    return sum(flops[piece.event] for piece in known) / (_time(known) * MICROSECOND)


def _top_kernels(pieces: list[Piece], flops: dict[Event, float]) -> list[Kernel]:
    by_name: dict[tuple[str, str], list[Piece]] = defaultdict(list)
    for piece in pieces:
        by_name[piece.event.name, piece.kind].append(piece)
    return [
        Kernel(
            name=name[:MAX_NAME_LENGTH],
            kind=kind.removeprefix("exposed_"),
            seconds=_time(own) * MICROSECOND,
            calls=len(own),
            flops_per_second=_rate(own, flops),
        )
        for (name, kind), own in sorted(by_name.items(), key=lambda item: -_time(item[1]))[:TOP_KERNELS]
    ]


def _settings(trace: Trace) -> JobSettings:
    return JobSettings(
        has_device=trace.has_device,
        is_compiled=any(event.name.startswith(_COMPILED) for event in (*trace.operators, *trace.kernels)),
        uses_graphs=any("GraphLaunch" in call.name for call in trace.calls),
    )


def _check_device(trace: Trace) -> None:
    """Operators that only launch work would pass for a CPU's, and the wait for their device for idle time."""
    if not trace.kernels and (trace.others or any("Launch" in call.name for call in trace.calls)):
        raise ValueError(
            f"its work ran on {trace.device[:MAX_NAME_LENGTH] or f'an {UNKNOWN_DEVICE}'}, whose kernels it lacks or "
            "has in an unknown form. The host's operators alone do not show why that is slow"
        )


def analyse(path: Path) -> Profile:
    """Raises ValueError, with the cause, for a file that is no whole trace or cannot be judged."""
    with collector_paused():
        trace = read_trace(path)
        _check_device(trace)
        nesting = Nesting(trace)
        pieces = (device_pieces if trace.has_device else host_pieces)(trace, nesting)
        if not _time(pieces):
            raise NotATraceError("it has no kernels and no operators. Was it written by torch's profiler?")
        times, idle = split(pieces)
        flops = flops_by_piece(pieces)
        scores, calls = eager_attention(trace, nesting, pieces), ModuleCalls(trace)
        work = own_work(calls, nesting, pieces, idle, trace.has_device)
        slow, its_work = slow_module(work, sum(times.values()), {piece.event for piece in scores}) or (None, [])
        # What the slow module takes is under no other sign.
        its_pieces = {piece.event for own in its_work for each in own.operations for piece in each.pieces}
        other_pieces = [piece for piece in pieces if piece.event not in its_pieces]
        other_idle = without(idle, union(span for own in its_work for span in own.idle))
        signs, places = signs_of(trace, nesting, other_pieces, other_idle, scores)
        profile = Profile(
            rank=trace.rank,
            device=(trace.device or UNKNOWN_DEVICE) if trace.has_device else CPU,
            device_seconds={kind: time * MICROSECOND for kind, time in times.items()},
            matmul_flops_per_second=_rate([piece for piece in pieces if piece.kind == "matmul"], flops),
            kernels=_top_kernels(pieces, flops),
            sign_seconds={sign: time * MICROSECOND for sign, time in signs.items()},
            sign_places=places,
            settings=_settings(trace),
        )
        if work:
            profile["modules"], profile["forwards"] = rows_of(work), forwards_in(work)
        if slow is not None:
            profile["slow_module"] = slow
            profile["sign_seconds"]["slow_module"] = slow["seconds"] - slow["explained_seconds"]
        return profile
