"""Reading a record's files, whether they are ended, cut off, joined or still being written."""

import codecs
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from itertools import chain, islice
from pathlib import Path
from typing import IO

import msgspec

from ..core.run_record import FILE_PATTERN, RUN_FOLDER_PREFIX, VERSION, AnyRow, End, Interval, Row, Setup
from ..runtime.files import open_input
from .folders import files_in, named_runs
from .rank_history import RankHistory

MAX_LINE_BYTES = 1 << 20
# Intervals hold totals, so a sample of them gives the same sums, and a history that is as fine as a chart.
MOST_SAMPLED, LEAST_SAMPLED, ALL_SAMPLED = 512, 16, 1 << 18
_ROUTINE = (b'{"kind":"interval",', b'{"kind":"alive",', b'{"kind":"samples",')
_SETUP = re.compile(rb'\{\s*"kind":\s*"setup"')
OPENING_LINES = 8  # after a file's first set-up, among which is its first interval
DATING_SECONDS = 0.01  # within which that set-up is dated at the start of the interval's steps
_DECODER: msgspec.json.Decoder[Row] = msgspec.json.Decoder(AnyRow, strict=False)  # which takes 5.0 for 5


class _Version(msgspec.Struct):
    version: int = 0


@dataclass
class Record:
    """The files of one folder, and what the user should know of them."""

    path: Path
    histories: list[RankHistory]
    notes: list[str] = field(default_factory=list)


def read_record(path: Path) -> Record:
    """Raises ValueError, with the cause."""
    if not path.exists():
        raise ValueError(f"{path} does not exist. A job with the option `record` makes it just after its first step")
    if not (path.is_dir() or path.is_file()):
        raise ValueError(f"{path} is neither a record's folder nor one of its files")
    notes, named = [], named_runs(path) if path.is_dir() else []
    if named and not files_in(path):
        path = max(named, key=lambda each: max(file.name.split("-")[2:3] for file in files_in(each)))
        notes += [f"This is {path.name}, the latest of {len(named)} named runs. Each has a folder."] * (len(named) > 1)
    elif named:
        notes.append(f"The runs that were named with exporter.run() are not included. They are in {path}/run-*.")
    files = files_in(path) if path.is_dir() else [path]
    if not files:
        raise ValueError(f"{path} holds no record, whose files are named {FILE_PATTERN}")

    sampled = max(LEAST_SAMPLED, min(MOST_SAMPLED, ALL_SAMPLED // len(files)))
    histories: dict[object, RankHistory] = {}
    problems = []
    for file in files:
        found, problem = _read_file(file, sampled)
        problems += [f"{file.name} {problem}"] * bool(problem)
        for history in found:  # a copy of a file is no second launch
            key = history.setup.host, history.setup.pid, history.rank, history.began
            histories[key] = max(history, histories.get(key, history), key=lambda each: each.heard_at)
    if problems:
        notes.append(problems[0] + f" So it is with {len(problems) - 1} more files." * (len(problems) > 1))
    kept = [each for each in histories.values() if each.last.steps or each.end]
    if not kept:
        raise ValueError(f"{path} has no steps. {problems[0] if problems else 'Has the job taken any yet?'}")
    return Record(path, kept, notes)


def _decoded(line: bytes) -> Row | None:
    try:
        return _DECODER.decode(line)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
        return None


class _Fold:
    """The lines of one rank in one launch. Of the routine ones, only a sample is ever decoded."""

    def __init__(self, setup: Setup, sampled: int) -> None:
        self.history, self.is_damaged = RankHistory(setup), False
        self._sampled, self._stride, self._seen = sampled, 1, 0
        self._kept: list[bytes] = []
        self._latest: dict[bytes, tuple[bytes, bytes]] = {}  # the last two of each routine kind
        self._intervals: list[Interval] = []

    def add_routine(self, lines: Iterator[bytes]) -> bytes:
        """Returns the first line that is not, or that may be two in one; or nothing, at the end of the file."""
        latest = self._latest
        for line in lines:
            if not line.startswith(_ROUTINE) or (line.find(b"{", 1) > 0 and _SETUP.search(line, 1)):
                return line
            kind = line[9:10]
            latest[kind] = latest.get(kind, (line, line))[1], line
            self._seen += 1
            if self._seen % self._stride == 0:
                self._kept.append(line)
                if len(self._kept) > self._sampled:
                    self._kept, self._stride = self._kept[::2], 2 * self._stride
        return b""

    def add(self, line: bytes) -> None:
        """A line that lacks its end is still being written, or was cut off by a kill."""
        if isinstance(row := _decoded(line), Interval):
            self._intervals.append(row)
            if len(self._intervals) > 2 * self._sampled:
                self._intervals[:-1] = self._intervals[:-1:2]
        elif row is not None:
            self.history.add(row)
        elif line.strip() and line.endswith(b"\n"):
            self.is_damaged = True

    def goes_on_with(self, setup: Setup, following: Interval | End | None) -> bool:
        """Whether the set-up is this launch's own again. In containers, two launches can have one host and pid."""
        history, own = self.history, self.history.setup
        if (own.host, own.pid, own.process_started) != (setup.host, setup.pid, setup.process_started):
            return False
        if not isinstance(following, Interval):
            return not (following and history.end)
        latest = chain(self._intervals[-1:], map(_decoded, self._latest.get(b"i", ())))
        if any(isinstance(row, Interval) and row.steps > following.steps for row in latest):
            return False
        if (setup.timestamp, setup.rank) == (history.began, history.rank):  # as after trouble with the disk
            return True
        elapsed = following.timestamp - setup.timestamp
        return abs(elapsed - following.seconds) > DATING_SECONDS and not (history.end and elapsed >= 0)

    def close(self) -> None:
        for line in chain(self._kept, *self._latest.values()):
            self.add(line)
        self.history.add_intervals(self._intervals)
        self._kept, self._latest, self._intervals = [], {}, []


def _split_at_setup(line: bytes, path: Path) -> tuple[bytes, Setup | None]:
    """What is left of the line, and its set-up. `cat` puts that right after a last line which lacks its end."""
    for start in (0, *(match.start() for match in islice(_SETUP.finditer(line, 1), OPENING_LINES))):
        text = line[start:].removeprefix(codecs.BOM_UTF8)
        with suppress(msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            if (version := msgspec.json.decode(text, type=_Version, strict=False).version) > VERSION:
                raise ValueError(f"{path} is in version {version} of the format. Upgrade mfu-exporter to read it")
        if isinstance(setup := _decoded(text), Setup):
            return line[:start].removesuffix(codecs.BOM_UTF8), setup
    return line, None


def _following(file: IO[bytes]) -> Interval | End | None:
    """The first such row after a set-up, if it comes soon. The file is left where it was."""
    position = file.tell()
    lines = islice(filter(bytes.strip, iter(partial(file.readline, MAX_LINE_BYTES), b"")), OPENING_LINES)
    rows = (_decoded(_SETUP.split(line)[0] or line) for line in lines)
    row = next((row for row in rows if isinstance(row, Interval | End | Setup)), None)
    file.seek(position)
    return None if isinstance(row, Setup) else row


def _read_file(path: Path, sampled: int) -> tuple[list[RankHistory], str]:
    """One history, or one for each of the files that were joined to make it; and any problem."""
    folds: list[_Fold] = []
    has_stray_lines = False
    try:
        with open_input(path) as file:
            lines = iter(partial(file.readline, MAX_LINE_BYTES), b"")
            while whole := folds[-1].add_routine(lines) if folds else next(lines, b""):
                line, setup = _split_at_setup(whole, path) if not folds or b'"setup"' in whole else (whole, None)
                if folds:
                    folds[-1].add(line)
                elif line.removeprefix(codecs.BOM_UTF8).strip():
                    has_stray_lines = True
                if setup is None:
                    continue
                if folds and folds[-1].goes_on_with(setup, _following(file)):
                    folds[-1].history.add(setup)
                    continue
                if folds:
                    folds[-1].close()
                folds.append(_Fold(setup, sampled))
    except OSError as error:
        return [], f"is left out, since it cannot be read ({error.strerror})."
    if not folds:
        return [], "is left out, since it does not begin with a line of UTF-8 JSON that holds the set-up."
    folds[-1].close()
    if path.parent.name.startswith(RUN_FOLDER_PREFIX):
        for fold in folds:
            fold.history.ledger_began = None
    is_damaged = has_stray_lines or any(fold.is_damaged for fold in folds)
    return [fold.history for fold in folds], "has damaged lines, which were passed over." * is_damaged
