"""What a rank knows of its memory. Sizes are in bytes, and one that is unknown is left out."""

from typing import TypedDict


class HostMemory(TypedDict):
    """At the last look. The limit is the tightest of the host's, its container's and its Slurm job's."""

    used_bytes: int
    limit_bytes: int


class MemoryGrowth(TypedDict):
    """Memory that grows steadily from step to step."""

    kind: str  # "device" or "host"
    bytes_per_step: float
    steps_left: float  # until it is full


class OutOfMemory(TypedDict, total=False):
    """An allocation that failed, and what filled the memory then."""

    kind: str  # "device" or "host"
    asked_bytes: int
    free_bytes: int
