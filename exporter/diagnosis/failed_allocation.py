"""Knowing a failed allocation by its exception, and reading the figures in its message.

Torch writes those as the allocation fails. By the time that anyone else can look, the activations may have been freed.
"""

import re
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

import torch

MAX_LINKS, MAX_CHARACTERS = 32, 20_000
MAX_BYTES = 2**63 - 1  # that a record can hold
LIBRARY = "library"  # CUDA or one of its libraries, on the device
# These two are for lack of memory only if there is another sign of that.
KILLED_WORKER = "killed_worker"
NO_NVML = "no_nvml"  # the allocator asks NVML for its message, which fails on a MIG slice and in some containers

# Only the allocators have an exception of their own. The first row that matches counts.
_KINDS = {
    "device": r"\b(CUDA|HIP|XPU|NPU|MPS backend) out of memory|would exceed allowed memory",
    "shared": r"unable to allocate shared memory|unable to (write to|resize) file </torch_.*No space left",
    "host": r"DefaultCPUAllocator: (can't allocate|not enough) memory|std::bad_alloc|_HOST_ALLOCATION_FAILED"
    r"|MemoryError: Unable to allocate|(unable to mmap .*|\[Errno 12\] )Cannot allocate memory",
    LIBRARY: r"(?i)\b(cuda|hip|nccl)\b.{0,40}out of memory|_STATUS_\w*ALLOC(ATION)?_FAILED|CUFFT_ALLOC_FAILED"
    r"|_ERROR_OUT_OF_(DEVICE_)?MEMORY|cudaErrorMemoryAllocation|Failed to CUDA calloc|Out of memory allocating",
    KILLED_WORKER: r"DataLoader worker \(pid \d+\) is killed by signal: Killed",
    NO_NVML: r"(?i)nvml.*INTERNAL ASSERT FAILED|INTERNAL ASSERT FAILED.*libnvidia-ml",
}
_SIZE = r"(\d+(?:\.\d*)?) ?(bytes|[KMGTPE]i?B)"
# Those of torch's native allocator, of cudaMallocAsync, of MPS, of the CPU's allocator and of numpy.
_FIGURES = {
    "asked": (r"(?:[Tt]ried|Unable) to (?:allocate|mmap) (?:more than )?#", r"Requested(?: size)? *: #"),
    "total": (r"total capacity of #", r"Device limit *: #", r"max allowed: #"),
    "free": (r"of which # is free", r"Free \(according to CUDA\): #"),
    "allowed": (r"# allowed;", r"memory fraction\)\s*: #"),
    "tensors": (r"# is allocated by PyTorch", r"Currently allocated *: #", r"MPS allocated: #"),
    "reserve": (r"# is reserved by PyTorch but unallocated",),
    "process": (r"this process has # memory in use",),
    "outside": (r"other allocations: #",),
}


class FailedAllocation(NamedTuple):
    """What an exception says."""

    error: BaseException
    kind: str
    device: int | None
    figures: dict[str, int]  # in bytes


def _links(error: BaseException) -> Iterator[BaseException]:
    """The exception, what caused it, what was being handled, and the members of a group."""
    found = [error]
    for link in found:
        yield link
        members = link.args[1] if "ExceptionGroup" in type(link).__name__ and len(link.args) > 1 else ()
        for other in (link.__cause__, link.__context__, *members):
            if isinstance(other, BaseException) and len(found) < MAX_LINKS and all(other is not x for x in found):
                found.append(other)


def _message(error: BaseException) -> str:
    with suppress(Exception):
        return str(error)[-MAX_CHARACTERS:]
    return ""


def _kind(error: BaseException, message: str) -> str | None:
    if not isinstance(error, RuntimeError | MemoryError | OSError):
        return None
    by_class = "host" if isinstance(error, MemoryError) else None
    if isinstance(error, torch.OutOfMemoryError):
        by_class = "device"
    return next((kind for kind, pattern in _KINDS.items() if re.search(pattern, message)), by_class)


def _figures(message: str) -> Iterator[tuple[str, int]]:
    for name, patterns in _FIGURES.items():
        if found := next(filter(None, (re.search(each.replace("#", _SIZE), message) for each in patterns)), None):
            yield name, round(min(float(found[1]) * 1024 ** "bKMGTPE".index(found[2][0]), MAX_BYTES))


def failed_allocation(error: BaseException) -> FailedAllocation | None:
    """Of several in a chain, the innermost with the most figures, since a wrapper often repeats only a part."""
    failures = []
    for link in _links(error):
        if (kind := _kind(link, message := _message(link))) is not None:
            device = re.search(r"\bGPU (\d+) has|Allocation on device (\d+)", message)
            index = int(device[1] or device[2]) if device else None
            failures.append(FailedAllocation(link, kind, index, dict(_figures(message))))
    return max(reversed(failures), key=lambda failure: len(failure.figures), default=None)
