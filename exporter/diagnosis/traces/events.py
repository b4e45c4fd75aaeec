"""The events of a trace file, whichever version of torch and whichever vendor's tracer wrote it."""

import gzip
import io
import json
import math
import re
import zlib
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, cast

import msgspec

from ...runtime.files import open_input

MAX_BYTES = 2**30  # unpacked
COMPILED_RANGES = ("Torch-Compiled Region", "CompiledFunction")  # how the names of compiled code's events begin
_PIECE_CHARACTERS = 2**20
_NO_CONTROLS = bytes.maketrans(bytes(range(32)), b" " * 32)  # which torch has written into names, against JSON's rules
_GZIP_MAGIC = b"\x1f\x8b"
_OF_A_TRACE = re.compile(rb'"traceEvents"|"ph"\s*:\s*"')  # a tokenizer's vocabulary has "ph" too, with a number
_ABSENT = msgspec.Raw(b"[]")
# What each category is here. The capitalised ones are from before 2022, and the last two stand for the process
# names of the profiler before Kineto, whose events have no category.
_LISTS = {
    **dict.fromkeys(("kernel", "Kernel", "CUDA functions"), "kernels"),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), "copies"),
    "Runtime": "calls",
    "python_function": "frames",
    **dict.fromkeys(("cpu_op", "user_annotation", "Operator", "CPU functions"), "operators"),
}
_CALL_ENDINGS = ("_runtime", "_driver")  # of each vendor's categories
_PROFILERS_OWN = ("Trace", "overhead", "gpu_user_annotation", "cuda_sync")  # on no host's process, and yet no work


class NotATraceError(ValueError):
    """The file is of another kind, and not a trace that is damaged."""


class Arguments(msgspec.Struct, gc=False, frozen=True):
    """What the analysis reads of an event's arguments. The lists are parsed only for the few that need them."""

    correlation: int | None = None  # shared by a launch and its kernels
    sequence: int | None = msgspec.field(default=None, name="Sequence number")  # shared by an operator and its backward
    shapes: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input Dims")
    types: msgspec.Raw = msgspec.field(default=_ABSENT, name="Input type")
    values: msgspec.Raw = msgspec.field(default=_ABSENT, name="Concrete Inputs")


class Event(msgspec.Struct, gc=False, eq=False):
    """One event, with the trace format's names. Times are in microseconds."""

    ph: str = ""
    cat: str | None = None
    name: str = ""
    ts: float = 0.0
    dur: float = 0.0
    pid: int | str | None = None
    tid: int | str | None = None
    args: Arguments | None = None

    @property
    def end(self) -> float:
        return self.ts + self.dur

    def listed(self, argument: str) -> list[Any]:
        value = msgspec.json.decode(getattr(self.args, argument, _ABSENT))
        return value if isinstance(value, list) else []

    def shapes(self) -> list[tuple[int, ...]]:
        """One for each argument; empty for one that is no single tensor."""
        return [tuple(shape) if _is_shape(shape) else () for shape in self.listed("shapes")]


def _is_shape(value: object) -> bool:
    is_sizes = isinstance(value, list) and all(type(size) is int and size >= 0 for size in value)
    return is_sizes and math.prod(cast(list[int], value)) < 2**63


class _Device(msgspec.Struct):
    name: str = ""


class _Place(msgspec.Struct):
    rank: int | None = None


class _File(msgspec.Struct, rename="camel"):
    trace_events: list[Event]
    device_properties: list[_Device] = []
    distributed_info: _Place | None = None


@dataclass
class Trace:
    """The events that last some time, by what they are, each list in order of time."""

    device: str = ""
    rank: int | None = None
    kernels: list[Event] = field(default_factory=list)
    copies: list[Event] = field(default_factory=list)  # and fills, on the device
    calls: list[Event] = field(default_factory=list)  # of the host into the device's runtime
    operators: list[Event] = field(default_factory=list)  # and labelled ranges, on the host
    frames: list[Event] = field(default_factory=list)  # Python's calls, if it was taken with stacks
    others: list[Event] = field(default_factory=list)  # of unknown categories, outside the host's process

    @property
    def has_device(self) -> bool:
        return bool(self.kernels or self.copies)


def _contents(path: Path) -> bytearray:
    """As UTF-8."""
    contents = bytearray()
    with open_input(path) as file:
        plain = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP_MAGIC) else file
        text = io.TextIOWrapper(plain, json.detect_encoding(plain.peek(4)[:4]), errors="replace")
        for piece in iter(partial(text.read, _PIECE_CHARACTERS), ""):
            contents += piece.encode().translate(_NO_CONTROLS)
            if max(len(contents), path.stat().st_size) > MAX_BYTES:
                raise ValueError(f"it is over the limit of {MAX_BYTES // 2**20} MiB, unpacked. Profile fewer steps")
    return contents


def _decoded(path: Path) -> _File:
    try:
        contents = _contents(path)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"its gzip data is damaged or cut short: {error}") from None
    try:
        found = msgspec.json.decode(contents, type=_File | list[Event], strict=False)
    except (msgspec.DecodeError, RecursionError) as error:
        is_trace = _OF_A_TRACE.search(contents)
        raise (ValueError if is_trace else NotATraceError)(f"it is not a whole Chrome trace: {error}") from None
    return found if isinstance(found, _File) else _File(found)


def read_trace(path: Path) -> Trace:
    """Raises ValueError, with the cause, for a file that is no whole trace."""
    file = _decoded(path)
    names = {device.name for device in file.device_properties}
    trace = Trace(names.pop() if len(names) == 1 else "", file.distributed_info.rank if file.distributed_info else None)
    lists = {category: getattr(trace, name) for category, name in _LISTS.items()}
    unknown = []
    for event in file.trace_events:
        if event.ph == "X" and event.dur >= 0:
            category = event.cat or str(event.pid)
            if (own := lists.get(category)) is not None:
                own.append(event)
            elif category.endswith(_CALL_ENDINGS):
                trace.calls.append(event)
            elif category not in _PROFILERS_OWN:
                unknown.append(event)
    hosts = {event.pid for event in trace.operators}
    trace.others = [event for event in unknown if hosts and event.pid not in hosts]
    if not trace.kernels:  # what a call launched is a kernel, whatever its vendor calls it
        launches = {call.args.correlation for call in trace.calls if call.args} - {None}
        trace.kernels = [event for event in trace.others if event.args and event.args.correlation in launches]
    for own in (trace.kernels, trace.copies, trace.calls, trace.operators, trace.frames):
        own.sort(key=lambda event: (event.ts, -event.dur))
    return trace
