"""The serving rank's entry in a folder that Prometheus reads with `file_sd_configs`."""

import json
import os
import re
import socket
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil

from ...runtime.errors import ErrorReporter
from ...runtime.identity import as_label

RENEW_SECONDS, SWEEP_SECONDS = 30.0, 600.0
ABANDONED_SECONDS = 600.0  # without renewal, for an entry of another host
STOP_SECONDS = 1.0
_ENTRY = re.compile(r"mfu-(?P<host>[\w.-]*)-(?P<port>\d{1,5})-(?P<pid>\d{1,8})\.(json|draft)", re.ASCII)


def reachable_at(address: str, port: int) -> str:
    host = socket.gethostname() if address in ("0.0.0.0", "::") else address
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def _entry_text(address: str, port: int) -> str:
    """Only the host is described. An entry that a kill left behind then cannot mislabel the port's next job."""
    labels = {
        "node": os.environ.get("SLURMD_NODENAME") or socket.gethostname(),
        "cluster": os.environ.get("SLURM_CLUSTER_NAME"),
    }
    known = {name: as_label(value) for name, value in labels.items() if value}
    return json.dumps([{"targets": [reachable_at(address, port)], "labels": known}]) + "\n"


class TargetEntry:
    """Keeps the entry, on a thread of its own, since a shared file system can block for minutes."""

    def __init__(self, folder: Path, errors: ErrorReporter) -> None:
        self._folder, self._errors = folder, errors
        self._host = re.sub(r"[^\w.-]", "_", socket.gethostname(), flags=re.ASCII)
        self._wanted: tuple[str, int] | None = None
        self._written: Path | None = None
        self._sweep_at = 0.0
        self._stopped, self._wake = False, threading.Event()
        self._thread = threading.Thread(target=self._run, name="mfu-exporter-targets", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def point_to(self, wanted: tuple[str, int] | None) -> None:
        """The address and port that this process serves, or None while it serves none."""
        self._wanted = wanted
        self._wake.set()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(STOP_SECONDS)

    def _run(self) -> None:
        is_last = False
        while not is_last:
            self._wake.wait(RENEW_SECONDS)
            self._wake.clear()
            is_last = self._stopped
            with self._errors.guard("serving"):
                try:
                    self._keep(None if is_last else self._wanted)
                except OSError as error:
                    problem = f"cannot write to targets_dir {str(self._folder)!r} ({error.strerror})"
                    self._errors.warn("targets", f"{problem}, so Prometheus may not find this job")

    def _keep(self, wanted: tuple[str, int] | None) -> None:
        path = None if wanted is None else self._folder / f"mfu-{self._host}-{wanted[1]}-{os.getpid()}.json"
        if self._written is not None and self._written != path:
            self._written.unlink(missing_ok=True)
            self._written = None
        if wanted is None or path is None:
            return
        if self._written is not None and path.exists():
            path.touch()
        else:
            self._folder.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".draft")
            with open(os.open(draft, os.O_WRONLY | os.O_CREAT | os.O_TRUNC | os.O_NOFOLLOW), "w") as file:
                os.fchmod(file.fileno(), 0o644)  # Prometheus is another user, whatever the job's umask
                file.write(_entry_text(*wanted))
            self._written, self._sweep_at = draft.replace(path), 0.0
        if time.monotonic() >= self._sweep_at:
            self._sweep_at = time.monotonic() + SWEEP_SECONDS
            self._sweep(path, wanted[1])

    def _sweep(self, own: Path, port: int) -> None:
        """Removes the entries of jobs that were killed. Ages are on the file system's clock."""
        now = own.stat().st_mtime
        for path in self._folder.iterdir():
            if path != own and (found := _ENTRY.fullmatch(path.name)):
                with suppress(OSError):  # another job was quicker, or the folder is sticky
                    is_gone = int(found["port"]) == port or not psutil.pid_exists(int(found["pid"]))
                    if (found["host"] == self._host and is_gone) or now - path.lstat().st_mtime > ABANDONED_SECONDS:
                        path.unlink()
