"""What a rank knows of its memory. Sizes are in bytes, and one that is unknown is left out."""

from typing import TypedDict


class _Rise(TypedDict, total=False):
    risen_bytes: int  # since the look before


class HostMemory(_Rise):
    """At the last look. The limit is the tightest of the host's, its container's and its Slurm job's."""

    used_bytes: int
    limit_bytes: int


class _Origin(TypedDict, total=False):
    grown_bytes: int  # in the steps in which it was seen to grow
    in_workers: bool  # most of it is in the loader's workers


class MemoryGrowth(_Origin):
    """Memory that grows steadily from step to step."""

    kind: str  # "device" or "host"
    bytes_per_step: float
    steps_left: float  # until it is full, if nothing else takes any


class Batch(TypedDict):
    """That of the forward in or after which an allocation failed. A size is its rows times their width."""

    rows: int
    size: int
    unit: str  # "tokens" or "values"
    largest_before: int  # of the earlier steps, or 0 if no batch of theirs was seen


class OutOfMemory(TypedDict, total=False):
    """An allocation that failed, and what filled the memory then."""

    kind: str  # "device", "host", or "shared" for the host's /dev/shm
    device: int  # its index
    asked_bytes: int
    free_bytes: int  # within the limit
    limit_bytes: int
    limited_by: str  # "fraction" or "address_space", where the process has a limit of its own
    by_library: bool  # CUDA or one of its libraries failed, and not torch's allocator

    # What filled it. No byte is in two of these.
    weight_bytes: int  # with buffers
    gradient_bytes: int
    optimizer_bytes: int
    rest_bytes: int  # activations and all other tensors. On the host, all else that the process holds
    reserve_bytes: int  # that the allocator holds and no tensor uses
    context_bytes: int  # that the process holds outside the allocator
    other_process_bytes: int
    outside_bytes: int  # those two together, where they cannot be told apart
    worker_bytes: int  # of the loader's workers

    needed_bytes: int  # by weights, gradients and optimizer state once they all exist
    during: str  # "setup", "training", "update", "between_steps", "inference" or "evaluation_with_gradients"
    batch: Batch
    growth: MemoryGrowth

    is_distributed: bool
    is_sharded: bool
    fusable_optimizer: bool
    expands_segments: bool  # the allocator's setting
