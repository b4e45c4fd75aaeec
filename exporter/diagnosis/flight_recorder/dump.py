"""One rank's dump, as the calls that the rank made, whichever version of torch and whichever backend wrote it."""

import math
import re
from dataclasses import dataclass
from enum import Enum, auto
from functools import lru_cache
from pathlib import Path
from typing import Annotated, NamedTuple

import msgspec

from ...runtime.files import read_input
from .plain_data import MAX_VALUES, plain_data

MAX_MEBIBYTES, MAX_RANKS, MAX_NAME_LENGTH = 64, 2**20, 80
_DEFAULT_GROUP = ("0", "default_pg")
_PEER = re.compile(r"\w+ \d+(?:->|<-)(\d{1,7})")  # as in "send 0->3" and "recv 0<-3", by rank in the group
# The collectives to which every member gives as many elements.
_EVEN = re.compile(r"all_?reduce|broadcast|reduce|_?(all_?gather|reduce_scatter)_(base|single|(into_)?tensor)")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_RUNTIME = re.compile(r"(^|/)(torch|exporter/recording)/|/lib/python[\d.]+t?/(?!(site|dist)-packages/)")

_Text = Annotated[str, msgspec.Meta(max_length=4096)]
_Number = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]
_Rank = Annotated[int, msgspec.Meta(ge=0, lt=MAX_RANKS)]


class _Frame(msgspec.Struct, gc=False):
    filename: str
    name: str
    line: _Number


class _Entry(msgspec.Struct, gc=False):
    process_group: tuple[_Text, _Text]  # its name and description
    collective_seq_id: _Number
    profiling_name: _Text
    state: _Text
    retired: bool = False
    is_p2p: bool = False
    p2p_seq_id: _Number = 0
    pg_id: _Number = -1
    input_sizes: list[Annotated[list[_Number], msgspec.Meta(max_length=64)]] = []
    input_dtypes: list[_Text] = []
    time_created_ns: _Number = 0
    time_discovered_completed_ns: _Number | None = None
    timeout_ms: _Number = 0
    frames: list[_Frame] = []


class _Config(msgspec.Struct):
    ranks: str | list[_Rank]
    desc: _Text = ""


class _Status(msgspec.Struct):
    last_enqueued_collective: _Number
    last_completed_collective: _Number


class _File(msgspec.Struct):
    entries: list[_Entry] | None = None
    pg_config: dict[_Text, _Config] = {}
    pg_status: dict[_Text, _Status] = {}


class State(Enum):
    QUEUED = auto()  # or started, if the job does not time its collectives
    STARTED = auto()
    FINISHED = auto()
    RETURNED = auto()  # finished or failed: before torch 2.16, gloo's entries do not say which


@dataclass(frozen=True, eq=False)
class Group:
    """Equal groups of one job's dumps are one object. `members` is empty where the dump does not give them."""

    name: str
    description: str
    members: tuple[int, ...]

    @property
    def is_default(self) -> bool:
        return (self.name, self.description) == _DEFAULT_GROUP


class Call(NamedTuple):
    """A collective, which has a number in its group, or else a send or a receive."""

    group: Group
    number: int | None
    peer: int | None
    operation: str
    data: str  # that every member must give alike, as in "1,024 Float"
    state: State
    location: str | None

    @property
    def is_unfinished(self) -> bool:
        return self.state in (State.QUEUED, State.STARTED)


@dataclass(frozen=True)
class Dump:
    rank: int
    calls: list[Call]  # the oldest first
    groups: list[Group]
    finished: dict[Group, int]  # the number of the last collective that is known to have finished
    has_unlisted_waits: bool  # its counters show unfinished calls that have no entry
    has_unlisted_sends: bool  # or receives, so it may wait in one


Groups = dict[tuple[str, tuple[int, ...]], Group]


@lru_cache(maxsize=4096)
def _distance(filename: str) -> int:
    """From the user: 0 for the user's own code, 1 for a library's, and 2 for Python's, torch's or ours."""
    path = filename[-4096:].replace("\\", "/")
    if not path.endswith(".py") or _RUNTIME.search(path):
        return 2
    return 1 if _INSTALLED.search(path) else 0


def _location(frames: list[_Frame]) -> str | None:
    """The frames are from the inside out."""
    frame = min(frames, key=lambda each: _distance(each.filename), default=None)
    if frame is None or _distance(frame.filename) == 2:
        return None
    file = re.split(r"[\\/]", frame.filename[-MAX_NAME_LENGTH:])[-1]
    return f"{file}:{frame.line} {frame.name[:MAX_NAME_LENGTH]}".encode(errors="replace").decode()


def _state(entry: _Entry) -> State:
    if entry.state == "completed":
        waited_ns = (entry.time_discovered_completed_ns or 0) - entry.time_created_ns
        was_aborted = entry.time_created_ns > 0 and 0 < entry.timeout_ms * 10**6 <= waited_ns  # which ends its kernel
        return State.QUEUED if was_aborted else State.FINISHED
    if entry.retired and entry.profiling_name.startswith("gloo:"):
        return State.RETURNED
    return State.STARTED if entry.state == "started" else State.QUEUED


def _call(entry: _Entry, group: Group, state: State) -> Call:
    title = entry.profiling_name.split(":", 1)[-1]
    operation = title[:MAX_NAME_LENGTH].partition(" ")[0]
    number, peer, data = None if entry.is_p2p else entry.collective_seq_id, None, ""
    if entry.is_p2p and (match := _PEER.fullmatch(title)):
        index = int(match[1])
        if index < len(group.members):
            peer = group.members[index]
        elif group.is_default and not group.members and index < MAX_RANKS:
            peer = index
    if entry.input_sizes and entry.input_dtypes and _EVEN.fullmatch(operation):
        data = f"{math.prod(entry.input_sizes[0]):,} {entry.input_dtypes[0]}"[:MAX_NAME_LENGTH]
    return Call(group, number, peer, operation, data, state, _location(entry.frames))


def _calls(file: _File, groups: dict[str, Group]) -> list[Call]:
    """The operations of a batch have entries that never finish. One more entry follows them, with the batch's state.

    A dump of only the active entries lacks that one once it has finished, and then the counters have to tell.
    """
    entries = file.entries or []
    is_only_active = not any(entry.state == "completed" or entry.retired for entry in entries)
    calls: list[Call] = []
    batches: dict[tuple[str, int, int], State] = {}
    later_groups: set[str] = set()
    for entry in reversed(entries):
        name, state = entry.process_group[0], _state(entry)
        batch = (name, entry.collective_seq_id, entry.p2p_seq_id)
        is_part, status = batch in batches, file.pg_status.get(str(entry.pg_id))
        if is_part:
            state = batches[batch]
        elif entry.profiling_name.endswith("coalesced"):
            batches[batch] = state
        elif is_only_active and status:
            completed = status.last_completed_collective
            is_passed = entry.is_p2p and name in later_groups and 0 < entry.p2p_seq_id < completed
            if is_passed or 0 < completed == status.last_enqueued_collective:
                state = State.FINISHED
        later_groups.add(name)
        call = _call(entry, groups[name], state)
        if is_part and entry.is_p2p and calls[-1].operation == "coalesced":
            calls.pop()  # its sends and receives say more
        if entry.is_p2p or not is_part:
            calls.append(call)
    return calls[::-1]


def _groups(file: _File, known: Groups) -> dict[str, Group]:
    if sum(len(config.ranks) for config in file.pg_config.values()) > MAX_VALUES:
        raise ValueError("its lists of ranks are too long")
    descriptions = {name: config.desc for name, config in file.pg_config.items()}
    descriptions.update(entry.process_group for entry in file.entries or ())
    groups = {}
    for name, description in descriptions.items():
        ranks = file.pg_config[name].ranks if name in file.pg_config else []
        members = tuple(msgspec.json.decode(ranks or "[]", type=list[_Rank]) if isinstance(ranks, str) else ranks)
        group = Group(name[:MAX_NAME_LENGTH], description[:MAX_NAME_LENGTH], members)
        groups[name] = known.setdefault((name, members), group)
    return groups


def _dump(rank: int, file: _File, known: Groups) -> Dump:
    groups = _groups(file, known)
    calls = _calls(file, groups)
    finished = {call.group: call.number for call in calls if call.number and call.state is State.FINISHED}
    last_entries = {str(entry.pg_id): entry for entry in file.entries or ()}
    oldest = {call.group: call.number for call in reversed(calls) if call.number and call.is_unfinished}
    has_unlisted_waits = has_unlisted_sends = False
    for key, status in file.pg_status.items():
        enqueued, completed = status.last_enqueued_collective, status.last_completed_collective
        if (entry := last_entries.get(key)) is None:
            has_unlisted_waits |= file.entries is None and enqueued > completed
        elif _state(entry) is State.RETURNED:
            has_unlisted_sends |= enqueued > entry.collective_seq_id
        elif (group := groups[entry.process_group[0]]) in oldest and not entry.profiling_name.startswith("gloo:"):
            # A device runs a group's collectives in order. Only the counter knows of those that the buffer has lost.
            finished.setdefault(group, min(oldest[group] - 1, completed))
    return Dump(rank, calls, list(groups.values()), finished, has_unlisted_waits, has_unlisted_sends)


def read_dump(path: Path, rank: int, known: Groups) -> Dump:
    """`known` collects the groups of the job's dumps. Raises ValueError, with the path and the cause."""
    contents = read_input(path, MAX_MEBIBYTES)
    try:
        file = msgspec.convert(plain_data(contents), _File, strict=False)
        if file.entries is None and not file.pg_config and not file.pg_status:
            raise ValueError("it has neither entries nor process groups")
        return _dump(rank, file, known)
    except (ValueError, msgspec.DecodeError) as error:
        raise ValueError(f"cannot read {path} as a dump of the flight recorder: {str(error)[:200]}") from None
