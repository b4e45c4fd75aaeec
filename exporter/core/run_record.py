"""The stored form of a run: for each rank and launch, one file with one JSON object on each line.

Users keep these files, so a field is never renamed or given another meaning. docs/record.md describes each.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

from .attainable import Attainable
from .divergence import Divergence
from .ending import Ending
from .evidence import Slowdown
from .job_settings import JobSettings
from .memory import HostMemory, MemoryGrowth
from .profile import Profile
from .stall import Stall

VERSION = 1
FILE_PATTERN, RUN_FOLDER_PREFIX, TRACE_FOLDER = "rank-*.jsonl", "run-", "traces"
MAX_ROW_SECONDS = 9.0  # between two rows of a rank that is running
MAX_FINDINGS_SECONDS = 600.0  # between two rows of findings
MAX_RANKS = 1_000_000

Amount = Annotated[float, Meta(ge=0, le=1e40)]


class Row(Struct, tag_field="kind", omit_defaults=True, kw_only=True):
    """One line. Its time is in seconds since 1970."""

    timestamp: Annotated[float, Meta(ge=0, le=1e11)]


class Setup(Row, tag="setup", kw_only=True):
    """The first line, dated when the first counted step began, or else at the failure. It comes again if it changes."""

    version: int
    run: str
    rank: Annotated[int, Meta(ge=0, lt=MAX_RANKS)]
    world_size: Annotated[int, Meta(ge=1, le=MAX_RANKS)]
    host: str
    pid: int
    info: dict[str, str]  # the labels of `training_info`
    devices: Annotated[int, Meta(ge=1, le=MAX_RANKS)] | None = None
    peak_flops_per_second: Amount | None = None
    unavailable: str | None = None  # why FLOPs or the peak are unknown
    process_started: Amount | None = None
    ledger_began: Amount | None = None  # later than that if an earlier agent of the process saw training
    options: dict[str, str] = {}
    versions: dict[str, str] = {}


class Totals(Row, kw_only=True):
    """Sums since the launch began, dated when the last of their steps ended. None is unknown."""

    steps: Annotated[int, Meta(ge=0, le=10**15)] = 0
    seconds: Amount = 0.0
    model_flops: Amount | None = None
    promised_flops: Amount | None = None
    padding_flops: Amount | None = None
    recomputed_flops: Amount | None = None
    tokens: Amount | None = None
    padding_tokens: Amount | None = None
    samples: Amount | None = None
    new_trainings: Amount = 0.0  # each by another model or trainer, after the first
    # Parts of `seconds` that do not overlap. What they leave over is "other".
    compute: Amount = 0.0
    data: Amount = 0.0
    optimizer: Amount = 0.0
    eval: Amount = 0.0
    generate: Amount = 0.0
    reference: Amount = 0.0
    encode: Amount = 0.0
    checkpoint: Amount = 0.0
    communication: Amount = 0.0
    bubble: Amount = 0.0
    waited: Amount | None = None  # seconds for other ranks, in any part
    # Parts of `compute`. What they leave over is backward.
    forward: Amount = 0.0
    graph: Amount = 0.0


COUNTERS = Totals.__struct_fields__[1:]
TIME_PARTS = COUNTERS[COUNTERS.index("compute") : COUNTERS.index("waited")]


class Interval(Totals, tag="interval", kw_only=True):
    """The totals after some more steps."""

    loss: float | Literal["nan", "inf", "-inf"] | None = None  # the latest. JSON has no number for those three


class WarmUp(Totals, tag="warm_up", kw_only=True):
    """The totals just before the first steady step."""


class Findings(Row, tag="findings", kw_only=True):
    """What the rank knew of why it was slow, and of what may end it."""

    shares: dict[str, Annotated[float, Meta(ge=0, le=1)]] = {}
    slowdown: Slowdown | None = None
    stall: Stall | None = None
    fusable_optimizer: bool = False
    allows_tf32: bool = False
    settings: JobSettings = {}
    memory_bytes: Amount | None = None
    peak_memory_bytes: Amount | None = None
    memory_growth: MemoryGrowth | None = None
    host_memory: HostMemory | None = None
    divergence: Divergence | None = None
    attainable: Attainable | None = None  # over the launch so far


class Samples(Row, tag="samples", kw_only=True):
    """What the totals need beside them to make the ledger, over the launch so far."""

    sightings: list[tuple[str, str, str | None, Amount]] = []
    compared_steps: list[tuple[int, Amount, Amount, Amount]] = []
    hides_waits: bool = False


class Profiled(Row, tag="profile", kw_only=True):
    """A profile, and the path of its trace within the record."""

    profile: Profile
    trace: str | None = None


class Alive(Row, tag="alive", kw_only=True):
    """The rank is running, but has ended no step since its last row."""

    state: str


class End(Row, tag="end", kw_only=True):
    """The run has finished or failed. A rank that was killed has none."""

    failure: str | None = None
    ending: Ending = {}
    message: str | None = None  # the exception's


AnyRow = Setup | Interval | WarmUp | Findings | Samples | Profiled | Alive | End
