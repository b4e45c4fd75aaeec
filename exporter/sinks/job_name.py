"""A name for a job that nobody named, for the metrics of a fleet, where all such jobs would be one run.

Each rank works it out alone. So it is made only of what the ranks of a job are sure to share, and a restart to keep.
"""

import hashlib
import os
import re
import socket
import sys
import threading
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ..runtime import local_socket
from ..runtime.identity import Identity, as_label, ranks_on_this_host

MAX_TWINS = 64  # jobs on one host at one time that nothing else tells apart
FIRST_PICKED_PORT = 32768  # from here on, Linux hands them out
MeetingPoint = tuple[str, str]  # the host and the port at which the ranks meet; empty if unknown


class JobName(NamedTuple):
    name: str
    is_on_one_host: bool
    job: str | None  # that it was made for
    is_final: bool  # not so until it is known where the ranks meet


_lock = threading.Lock()
_named: JobName | None = None
_claims: list[socket.socket] = []


def _script() -> str:
    given = sys.argv[0] if sys.argv else ""
    if given == "-m" and "-m" in sys.orig_argv[:-1]:  # while the module's package is being imported
        return sys.orig_argv[sys.orig_argv.index("-m") + 1].rpartition(".")[2]
    path = Path(given)
    name = path.parent.name if path.stem == "__main__" else path.stem
    return name if name and not name.startswith("-") else "python"


def _arguments() -> list[str]:
    """A spawned process has its parent's in `sys.argv`, and the numbers of its own pipes in the original."""
    given = sys.argv if "--multiprocessing-fork" in sys.orig_argv else sys.orig_argv
    return [each for each in given[1:] if not re.match("--local[-_]rank=", each)]


def _short(host: str) -> str:
    is_address = re.fullmatch(r"[\d.]+|.*:.*", host)
    return host.lower() if is_address else host.lower().partition(".")[0]


def _digest(*parts: object) -> str:
    return hashlib.sha256(repr(parts).encode(errors="replace")).hexdigest()[:8]


def _is_held_by(launch: str, address: str) -> bool:
    """Nobody answers at these addresses. The kernel says who listens."""
    with suppress(PermissionError):
        if channel := local_socket.follow(address):
            with channel:
                holder = local_socket.pid_of_peer(channel)
            if mark := local_socket.follow(local_socket.address_of(launch, holder)):
                mark.close()
                return True
    return False


def _place_among_twins(digest: str, launch: str | None) -> int:
    """The first that no running job holds. The ranks of one `launch` share it."""
    if not local_socket.SUPPORTED:
        return 0
    addresses = [local_socket.address_of(f"name {digest}", place) for place in range(MAX_TWINS)]
    if launch is not None:
        _claims.extend(filter(None, [local_socket.lead(local_socket.address_of(launch, os.getpid()))]))
        for place, address in enumerate(addresses):
            if _is_held_by(launch, address):
                return place
    for place, address in enumerate(addresses):
        if claim := local_socket.lead(address):
            _claims.append(claim)
            return place
        if launch is not None and _is_held_by(launch, address):
            return place
    return 0


def _on_this_host(identity: Identity, meeting: MeetingPoint) -> str:
    """Only torchrun is sure to give every rank the same arguments, and even it may give each its own device."""
    script, host, is_alone = _script(), socket.gethostname(), identity.world_size == 1
    arguments = _arguments() if is_alone or "TORCHELASTIC_RUN_ID" in os.environ else None
    devices = os.environ.get("CUDA_VISIBLE_DEVICES") if is_alone else None
    # The variable stays as it was when a trainer moves to a new folder for each launch.
    digest = _digest(script, host, os.environ.get("USER"), os.environ.get("PWD"), arguments, devices)
    # Where the launcher has said that they are all here, some ranks may not know yet where they meet.
    launch = f"name {identity.job} {None if ranks_on_this_host() else meeting}"
    place = _place_among_twins(digest, None if is_alone else launch)
    return f"{script}-{_short(host)}-{digest}" + f"-{place + 1}" * bool(place)


def _across_hosts(meeting: MeetingPoint) -> str:
    """Where torchrun has a free port picked for each restart, its own id tells jobs apart."""
    script, (host, port), run_id = _script(), meeting, os.environ.get("TORCHELASTIC_RUN_ID")
    is_picked = run_id not in (None, "none") and port.isdecimal() and int(port) >= FIRST_PICKED_PORT
    place = _short(host) or os.environ.get("PMIX_NAMESPACE")  # MPI's ranks may never say where they meet
    digest = _digest(script, place, None if is_picked else port, run_id)
    return "-".join(filter(None, (script, _short(host), digest)))


def _is_on_one_host(identity: Identity, host: str) -> bool:
    if identity.world_size == 1:
        return True
    if here := ranks_on_this_host():
        return here >= identity.world_size
    return host in ("localhost", "::1") or host.startswith("127.")


def job_name(identity: Identity, store: tuple[str, int] | None) -> JobName:
    """It changes only as the process learns of its job, which is before it trains."""
    global _named
    meeting = os.environ.get("MASTER_ADDR", ""), os.environ.get("MASTER_PORT", "")
    if not meeting[0] and store is not None:
        meeting = store[0], str(store[1])
    is_local, job = _is_on_one_host(identity, meeting[0]), identity.job if identity.world_size > 1 else None
    is_final = is_local or bool(meeting[0])
    with _lock:
        if _named is None or _named.job != job or (is_final and not _named.is_final):
            _drop_claims()
            name = _on_this_host(identity, meeting) if is_local else _across_hosts(meeting)
            _named = JobName(as_label(name), is_local, job, is_final)
        return _named


def _drop_claims() -> None:
    while _claims:
        _claims.pop().close()


def release_name() -> None:
    """As the agent ends, and in a forked child. A rank's stand-in leaves its name to the agent."""
    global _lock, _named
    _lock, _named = threading.Lock(), None
    _drop_claims()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=release_name)
