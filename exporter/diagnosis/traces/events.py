"""The events of a trace file, whichever version of torch and whichever vendor's tracer wrote it."""

import codecs
import gzip
import zlib
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ...runtime.files import open_input

MAX_BYTES = 2**30  # unpacked
_GZIP_MAGIC = b"\x1f\x8b"
_ABSENT = msgspec.Raw(b"[]")
# What each category is here. The capitalised ones are from before 2022, and the last two stand for the process
# names of the profiler before Kineto, whose events have no category.
_LISTS = {
    **dict.fromkeys(("kernel", "Kernel", "CUDA functions"), "kernels"),
    **dict.fromkeys(("gpu_memcpy", "gpu_memset", "Memcpy", "Memset"), "copies"),
    **dict.fromkeys(("cuda_runtime", "cuda_driver", "xpu_runtime", "Runtime"), "calls"),
    **dict.fromkeys(("cpu_op", "user_annotation", "Operator", "CPU functions"), "operators"),
}


class Arguments(msgspec.Struct, gc=False, frozen=True):
    """What the analysis reads of an event's arguments. The lists are parsed only for the few that need them."""

    correlation: int | None = None  # shared by a launch and its kernels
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
        return [
            tuple(shape) if isinstance(shape, list) and all(type(size) is int for size in shape) else ()
            for shape in self.listed("shapes")
        ]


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


def _contents(path: Path) -> bytes:
    with open_input(path) as file:
        is_packed = file.peek(2).startswith(_GZIP_MAGIC)
        if path.stat().st_size <= MAX_BYTES:
            contents = (gzip.GzipFile(fileobj=file) if is_packed else file).read(MAX_BYTES + 1)
            if len(contents) <= MAX_BYTES:
                return contents.removeprefix(codecs.BOM_UTF8)
    raise ValueError(f"it is over the limit of {MAX_BYTES // 2**20} MiB, unpacked. Profile fewer steps")


def read_trace(path: Path) -> Trace:
    """Raises ValueError, with the cause, for a file that is no whole trace."""
    try:
        found = msgspec.json.decode(_contents(path), type=_File | list[Event], strict=False)
    except (EOFError, zlib.error, gzip.BadGzipFile) as error:
        raise ValueError(f"its gzip data is damaged or cut short: {error}") from None
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise ValueError(f"it is not a whole Chrome trace in UTF-8 JSON: {error}") from None
    file = found if isinstance(found, _File) else _File(found)
    names = {device.name for device in file.device_properties}
    trace = Trace(names.pop() if len(names) == 1 else "", file.distributed_info.rank if file.distributed_info else None)
    lists = {category: getattr(trace, name) for category, name in _LISTS.items()}
    for event in file.trace_events:
        if event.ph == "X" and event.dur >= 0 and (own := lists.get(event.cat or str(event.pid))) is not None:
            own.append(event)
    for own in (trace.kernels, trace.copies, trace.calls, trace.operators):
        own.sort(key=lambda event: (event.ts, -event.dur))
    return trace
