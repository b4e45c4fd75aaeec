"""How much memory this process holds, and how much more it could get."""

import ctypes
from contextlib import suppress
from pathlib import Path, PurePosixPath

import psutil

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# By the controller's name in /proc/self/cgroup, which is empty in version 2: the files of the limit and of the use,
# and the row of memory.stat with the cached files that the kernel would drop first.
_FILES = {
    "": ("memory.max", "memory.current", "inactive_file"),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file"),
}


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def trim_heap() -> None:
    """Has glibc hand back the pages that are free. Until then, what is put into them does not show as growth."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def free_bytes() -> int:
    """The least of what the host has available, and of what each enclosing container or Slurm job may still take."""
    free = [int(psutil.virtual_memory().available)]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _FILES:
            own = PurePosixPath(group.lstrip("/"))
            for enclosing in (own, *own.parents):
                with suppress(OSError, ValueError, KeyError):  # it has no limit, or lies outside the container
                    free.append(_free_in(CGROUPS / controller / enclosing, *_FILES[controller]))
    return max(0, min(free))


def _free_in(folder: Path, limit: str, use: str, cached: str) -> int:
    statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
    return int((folder / limit).read_text()) - int((folder / use).read_text()) + int(statistics[cached])
