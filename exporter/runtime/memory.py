"""How much memory this process holds, and how much more it could get."""

import ctypes
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import psutil

from .signals import ignoring

CGROUPS = Path("/sys/fs/cgroup")
OWN_CGROUPS = Path("/proc/self/cgroup")
# By the controller's name in /proc/self/cgroup, which is empty in version 2: the files of the limit and of the use,
# and what the rows of memory.stat begin with.
_FILES = {
    "": ("memory.max", "memory.current", ""),
    "memory": ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
}
_OWN_SIZES = re.compile(rb"\n(?:VmSize|RssAnon|RssShmem|VmSwap):\s+(\d+)")
_PRIVATE_SIZE = re.compile(rb"\nPrivate_Dirty:\s+(\d+)")


class Use(NamedTuple):
    """Of one limit. Cached files do not count, since the kernel drops them before it kills."""

    used_bytes: int
    limit_bytes: int

    @property
    def free_bytes(self) -> int:
        return max(0, self.limit_bytes - self.used_bytes)


class Footprint(NamedTuple):
    """What a process takes."""

    held_bytes: int  # without the files that it has mapped, such as a dataset's
    address_bytes: int


def resident_bytes() -> int:
    return int(psutil.Process().memory_info().rss)


def _sizes_in(path: str, pattern: re.Pattern[bytes]) -> list[int]:
    with ignoring(OSError), open(path, "rb", buffering=0) as file:
        return [1024 * int(kib) for kib in pattern.findall(file.read(8192))]
    return []


def footprint() -> Footprint:
    if len(sizes := _sizes_in("/proc/self/status", _OWN_SIZES)) > 1:
        return Footprint(sum(sizes[1:]), sizes[0])
    return Footprint(*psutil.Process().memory_info()[:2])


def private_bytes(pid: int) -> int | None:
    """What a forked process has added, the pages that it has copied included. Its resident size does not show those.

    The kernel walks the process's pages for this, which takes milliseconds for each GiB.
    """
    return next(iter(_sizes_in(f"/proc/{pid}/smaps_rollup", _PRIVATE_SIZE)), None)


def address_limit() -> int | None:
    """That of `ulimit -v`."""
    if not hasattr(psutil, "RLIMIT_AS"):
        return None
    limit: int = psutil.Process().rlimit(psutil.RLIMIT_AS)[0]
    return None if limit == psutil.RLIM_INFINITY else limit


def trim_heap() -> None:
    """Has glibc hand back the pages that are free. Until then, what is put into them does not show as growth."""
    with suppress(AttributeError, OSError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)


def tightest_use() -> Use:
    """That with the least free, of the host and of each enclosing container or Slurm job."""
    host = psutil.virtual_memory()
    uses = [Use(host.total - host.available, host.total)]
    for line in OWN_CGROUPS.read_text().splitlines() if OWN_CGROUPS.exists() else ():
        _, controller, group = line.split(":", 2)
        if controller in _FILES:
            own = PurePosixPath(group.lstrip("/"))
            limit_file, use_file, prefix = _FILES[controller]
            for enclosing in (own, *own.parents):
                folder = CGROUPS / controller / enclosing
                with suppress(OSError, ValueError):  # it has no limit, or lies outside the container
                    if (limit := int((folder / limit_file).read_text())) < host.total:
                        used = int((folder / use_file).read_text()) - _cached_bytes(folder, prefix)
                        uses.append(Use(max(0, used), limit))
    return min(uses, key=lambda use: use.free_bytes)


def free_bytes() -> int:
    return tightest_use().free_bytes


def _cached_bytes(folder: Path, prefix: str) -> int:
    statistics = dict(row.split() for row in (folder / "memory.stat").read_text().splitlines())
    return sum(int(statistics.get(f"{prefix}{name}", 0)) for name in ("inactive_file", "active_file"))
