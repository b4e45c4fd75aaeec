"""What the analysis of a trace finds. These are plain dicts, since they travel between processes as JSON."""

import re
from typing import Any, TypedDict

from .job_settings import JobSettings

CPU, UNKNOWN_DEVICE = "CPU", "unknown accelerator"
# How the range of a module's call begins in a trace. The agent's go on with its class, its path and its input's size.
MODULE_LABEL, UNKNOWN_PATH = "nn.Module: ", "?"
DEVICE_TIME_KINDS = ("matmul", "attention", "other_compute", "exposed_communication", "memory", "idle")


class Kernel(TypedDict):
    """All the runs of one kernel in a profile; on a CPU, of one operator."""

    name: str
    kind: str
    seconds: float
    calls: int
    flops_per_second: float | None


class Place(TypedDict):
    """The function that has the largest part in a sign."""

    location: str
    share: float  # of the sign's time


class ModuleRow(TypedDict):
    """What a module did itself, forward and backward, without the modules that it called."""

    name: str  # its path, with `*` for the numbers of those that repeat
    type: str
    seconds: float
    flops: float | None  # None where a product's shapes are not in the trace


class SlowModule(TypedDict):
    """The module that takes most time beyond what its work explains."""

    name: str
    type: str
    seconds: float
    explained_seconds: float
    operators: int  # in one call
    kernels: list[str]  # those that took longest
    idle_share: float  # of its time, in which nothing ran


class _LaterFields(TypedDict, total=False):
    """Those that a stored profile may lack."""

    sign_places: dict[str, Place]  # where the trace has stacks, and one function stands out
    settings: JobSettings  # the few that a trace shows
    modules: list[ModuleRow]  # where the trace shows their calls, the longest first
    forwards: int  # of the model, that those rows cover
    slow_module: SlowModule


class Profile(_LaterFields):
    """What one trace shows."""

    rank: int | None
    device: str  # CPU where operators' times stand in for kernels'
    device_seconds: dict[str, float]  # by kind
    matmul_flops_per_second: float | None
    kernels: list[Kernel]  # those that took longest
    sign_seconds: dict[str, float]  # by known way of being slow


def device_time_shares(profile: Profile | None) -> dict[str, float]:
    seconds = {} if profile is None else profile["device_seconds"]
    return {kind: each / sum(seconds.values()) for kind, each in seconds.items()}


def folded_path(path: str) -> str:
    """As in `layers.*.mlp`."""
    return re.sub(r"(?:(?<=[._])|^)\d+(?=\.|$)", "*", path)


def modules_with_mfu(profile: Profile | None, peak_flops_per_second: float | None) -> list[dict[str, Any]]:
    """The rows as the commands give them."""
    rows = [] if profile is None else profile.get("modules", [])
    peak = peak_flops_per_second
    return [
        {
            **row,
            "mfu": row["flops"] / (row["seconds"] * peak)
            if row["flops"] is not None and row["seconds"] and peak
            else None,
        }
        for row in rows
    ]
