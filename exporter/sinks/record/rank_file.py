"""One rank's file for one launch: which rows are due, and appending them."""

import math
import platform
import secrets
import shutil
import sys
import time
from contextlib import suppress
from datetime import datetime, timezone
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import replace

from ...adapters import ADAPTERS
from ...core import snapshot_rows
from ...core.run_record import (
    MAX_FINDINGS_SECONDS,
    MAX_ROW_SECONDS,
    TRACE_FOLDER,
    Alive,
    End,
    Findings,
    Interval,
    Profiled,
    Row,
    Samples,
    Setup,
    WarmUp,
)
from ...core.snapshot import Snapshot
from ...runtime.cache import traces_folder
from ...runtime.identity import as_label
from ...runtime.process_start import ledger_began, process_started
from ...settings import Settings

EARLY_SECONDS = 0.5  # by which a row may come before it is due, or it would wait a whole tick more
# Shares of the host's limit of memory: from which each new high is written, from which any change is, and how large.
HIGH_MEMORY, NEARLY_FULL, MEMORY_CHANGE = 0.5, 0.8, 0.005
MAX_SAMPLES_SECONDS = 900.0  # between two rows of samples, which are the longest
KEPT_TRACES = 3
_LIBRARIES = sorted({patch.module.partition(".")[0] for adapter in ADAPTERS for patch in adapter.patches})
_ENCODER = msgspec.json.Encoder()


def _versions() -> dict[str, str]:
    found = {name: getattr(sys.modules.get(name), "__version__", None) for name in _LIBRARIES}
    return {"python": platform.python_version()} | {name: str(each) for name, each in found.items() if each}


def _options(settings: Settings) -> dict[str, str]:
    """Those that are not at their defaults."""
    usual = vars(Settings())
    given = {name: value for name, value in vars(settings).items() if value != usual[name] and name != "record"}
    return {name: as_label(",".join(each) if isinstance(each, tuple) else str(each)) for name, each in given.items()}


def _gist(row: Findings) -> object:
    slowdown, stall = row.slowdown, row.stall
    where = slowdown and (slowdown["activity"], next(iter(slowdown["hotspots"]), None))
    growing = row.memory_growth and row.memory_growth["kind"]
    return set(row.shares), where, stall and (stall["activity"], stall["location"]), growing


def _diverged_at(row: Findings) -> int | None:
    return row.divergence["step"] if row.divergence else None


def _fullness(row: Findings) -> float:
    memory = row.host_memory
    return min(1.0, memory["used_bytes"] / memory["limit_bytes"]) if memory and memory["limit_bytes"] else 0.0


class _Allowance:
    """The part of the file that one kind of news may take, so that none which keeps changing crowds out another."""

    def __init__(self, bytes_at_once: int, bytes_per_second: float) -> None:
        self._bytes_left, self._bytes_per_second = bytes_at_once, bytes_per_second

    def spend(self, rows: list[Row], age: float) -> bool:
        """Returns whether the rows may be written."""
        if self._bytes_left + self._bytes_per_second * age < 0:
            return False
        self._bytes_left -= len(_ENCODER.encode_lines(rows))
        return True


class RankFile:
    """No other process writes to it, so it needs no lock. It is closed after each write, for a shared file system."""

    def __init__(self, folder: Path, first: Snapshot, settings: Settings) -> None:
        self._began, self._options = snapshot_rows.began_at(first), _options(settings)
        when = f"{datetime.fromtimestamp(self._began, timezone.utc):%Y%m%dT%H%M%S.%f}"[:-3] + "Z"
        self._path = folder / f"rank-{first.rank:05}-{when}-{secrets.token_hex(4)}.jsonl"
        self._starts = {"process_started": process_started(), "ledger_began": ledger_began()}
        self._written: dict[type[Row], Any] = {}  # the latest row of each kind
        self._opened_at, self._written_at = time.monotonic(), -math.inf
        self._for_news = _Allowance(20_000, 3.0)
        self._for_divergence = _Allowance(20_000, 0.5)
        self._for_memory = _Allowance(60_000, 2.0)
        self._fullest = HIGH_MEMORY
        self._traces: list[Path] = []

    @property
    def has_ended(self) -> bool:
        return End in self._written

    def update(self, snapshot: Snapshot, message: str | None = None) -> None:
        """Raises OSError. Rows hold totals, so one that fails is made up for by the next. `message` is a failure's."""
        if self.has_ended and snapshot.steps <= self._written[Interval].steps:
            return
        age = time.monotonic() - self._opened_at
        if rows := self._due(snapshot, age, message):
            try:
                self._append(rows)
            except OSError:
                self._written.clear()
                raise
            self._written |= {type(row): row for row in rows}

    def _due(self, snapshot: Snapshot, age: float, message: str | None) -> list[Row]:
        now, written = round(time.time(), 3), self._written
        end = snapshot_rows.end_of(snapshot, now)
        rows = self._news(snapshot, now, age, is_last=end is not None)
        if WarmUp not in written and (warm_up := snapshot_rows.warm_up_of(snapshot, self._began)):
            rows.append(warm_up)
        # Rows come more often at first, so that a short run has a history too.
        if end or not written or time.monotonic() - self._written_at > min(MAX_ROW_SECONDS, age / 60) - EARLY_SECONDS:
            self._written_at = time.monotonic()
            if Interval not in written or snapshot.steps != written[Interval].steps:
                rows.append(snapshot_rows.interval_of(snapshot))
            elif end is None:
                rows.append(Alive(timestamp=now, state=snapshot.state))
        # As each row has all the samples so far, it comes when the run has grown by a share of itself.
        is_due = Samples not in written or now - written[Samples].timestamp > min(MAX_SAMPLES_SECONDS, age / 4)
        if (is_due or (end and End not in written)) and (samples := snapshot_rows.samples_row_of(snapshot, now)):
            rows.append(samples)
        if (profiled := self._new_profile(snapshot, now)) is not None:
            rows.append(profiled)
        if end and End not in written:
            rows.append(replace(end, message=as_label(message) if message else None))
        return rows

    def _news(self, snapshot: Snapshot, now: float, age: float, is_last: bool) -> list[Row]:
        setup = snapshot_rows.setup_of(snapshot, self._began)
        setup = replace(setup, options=self._options, versions=_versions(), **self._starts)
        findings = snapshot_rows.findings_row_of(snapshot, now)
        if Setup not in self._written:
            return [setup, findings]
        rows: list[Row] = []
        if replace(self._written[Setup], timestamp=self._began) != setup:
            rows.append(replace(setup, timestamp=now))
        before: Findings = self._written[Findings]
        if is_last:  # a rank that has stopped no longer looks, which is no recovery
            growth, memory = findings.memory_growth or before.memory_growth, findings.host_memory or before.host_memory
            last = replace(findings, slowdown=before.slowdown, stall=before.stall)
            return [*rows, replace(last, memory_growth=growth, host_memory=memory)]
        if self._admit_urgent(findings, before, age):
            return [findings]
        if _gist(findings) != _gist(before) or now - before.timestamp > min(MAX_FINDINGS_SECONDS, max(30, age / 4)):
            rows.append(findings)
        return rows if rows and self._for_news.spend(rows, age) else []

    def _admit_urgent(self, findings: Findings, before: Findings, age: float) -> bool:
        """Whether they cannot wait, since a kill may come next. There can be only so many new highs of memory."""
        fullness, earlier = _fullness(findings), _fullness(before)
        if fullness >= self._fullest + MEMORY_CHANGE:
            self._fullest = fullness
            return True
        if _diverged_at(findings) != _diverged_at(before) and self._for_divergence.spend([findings], age):
            return True
        has_moved = max(fullness, earlier) >= NEARLY_FULL and abs(fullness - earlier) >= MEMORY_CHANGE
        return has_moved and self._for_memory.spend([findings], age)

    def _new_profile(self, snapshot: Snapshot, now: float) -> Profiled | None:
        """Copies its trace, since the cache is one node's and soon forgets."""
        profile, trace = snapshot.evidence.get("profile"), snapshot.evidence.get("trace")
        if (
            profile is None
            or trace is None
            or (Profiled in self._written and self._written[Profiled].profile == profile)
        ):
            return None
        name = f"{TRACE_FOLDER}/{trace}"
        copy = self._path.parent / name
        try:
            copy.parent.mkdir(parents=True, exist_ok=True)
            copy.touch(mode=0o600)  # a trace has the job's paths and host names, which other users need not see
            shutil.copyfile(traces_folder() / trace, copy)
        except OSError:
            with suppress(OSError):
                copy.unlink()
            return Profiled(timestamp=now, profile=profile)
        self._traces = [*(each for each in self._traces if each != copy), copy]
        while len(self._traces) > KEPT_TRACES:
            self._traces.pop(0).unlink(missing_ok=True)
        return Profiled(timestamp=now, profile=profile, trace=name)

    def _append(self, rows: list[Row]) -> None:
        if not self._written:
            self._path.parent.mkdir(parents=True, exist_ok=True)
        # Only a write that has the set-up may make the file, so one that has been deleted starts again with that.
        with self._path.open("r+b" if self._written else "ab", buffering=0) as file:
            size, data = file.seek(0, 2), _ENCODER.encode_lines(rows)
            try:
                while data:
                    data = data[file.write(data) :]
            except OSError:
                file.truncate(size)  # so that a full disk leaves no half line
                raise
