"""What each job does, and the one notification that it must cause, if any."""

from dataclasses import dataclass, field


@dataclass(frozen=True)
class Page:
    """`rank` is the culprit, whose node must be named too. `says` is a pattern for the alert's text."""

    alert: str
    rank: int | None = None
    says: str = ""
    within_seconds: float = float("inf")
    severity: str = "warning"
    may_name: int | None = None  # a rank that is guilty, but need not be named


@dataclass(frozen=True)
class Scenario:
    name: str
    faults: tuple  # of train.py, one for each launch. The next launch follows the end of the last
    page: Page | None
    ranks: int = 1
    healthy_steps: int = 30
    timeout_seconds: int = 1800  # of the process group
    watched_seconds: int = 780  # from the fault. The slowest alert on an ending takes 8 minutes, and the old stall 12
    variables: dict = field(default_factory=dict)  # None takes one away
    slurm_jobs: tuple = ()  # one for each launch


STUCK = r"train\.py:\d+ read_shard"
UNNAMED = {"MFU_EXPORTER_RUN": None}

INCIDENTS = (
    Scenario(
        "hang",
        ("hang",),
        Page("Stalled", 7, STUCK, 300, severity="critical"),
        ranks=8,
        timeout_seconds=300,
        watched_seconds=930,
    ),
    Scenario("early-timeout", ("hang",), Page("Stalled", 1, STUCK, 300), ranks=2, timeout_seconds=60),
    Scenario("crash-loop", ("crash",) * 99, Page("RestartLoop"), ranks=2, healthy_steps=25),
    Scenario("nan", ("nan",), Page("LossNotFinite", may_name=1), ranks=2),
    Scenario("out-of-memory", ("out of memory",), Page("RankLost", 1), ranks=2),
    Scenario("preemption", ("preempted",), Page("RunVanished"), ranks=8),
    Scenario("finish", ("finish",), None, ranks=2),
    Scenario("plain-finish", ("finish",), None, variables={"MFU_EXPORTER_LINGER_SECONDS": None}),
    Scenario("finish-then-crash", ("finish", "crash"), Page("RankLost", 0), healthy_steps=20),
    Scenario("resubmitted", ("crash", "none"), None, slurm_jobs=(41, 42)),
    Scenario("upload", ("upload",), None),
    Scenario("evaluation", ("evaluate",), None, ranks=2),
    Scenario("unnamed-hang", ("hang",), Page("Stalled", 0, STUCK, 300), variables=UNNAMED),
    Scenario("unnamed-healthy", ("none",), None, variables=UNNAMED),
)


def _from_the_start(name, fault, page, **more):
    return Scenario(name, (fault,), page, healthy_steps=1, **{"watched_seconds": 900} | more)


SLOWDOWNS = (
    Scenario(
        "drop",
        ("slow",),
        Page("MFUDrop", says="straggler on rank 1"),
        ranks=2,
        healthy_steps=280,
        watched_seconds=900,
    ),
    _from_the_start("straggler", "slow", Page("Straggler", 1), ranks=2),
    _from_the_start("starved", "slow loader", Page("DataStarved", 1), ranks=2),
    _from_the_start("throttled", "hot", Page("GPUThrottled", 1, "thermal"), ranks=2),
    _from_the_start("low", "none", Page("MFULow"), variables={"MFU_EXPORTER_MFU_FLOOR": 0.9}, watched_seconds=1260),
    _from_the_start("implausible", "none", Page("MFUImplausible", 0), variables={"MFU_EXPORTER_PEAK_FLOPS": 1e6}),
    _from_the_start(
        "unknown-device",
        "unknown device",
        Page("MFUUnavailable", says="unknown_device"),
        variables={"MFU_EXPORTER_PEAK_FLOPS": None},
    ),
)
