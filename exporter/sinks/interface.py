"""What a sink is given, and what it must do."""

import queue
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

from ..core.records import IntervalRecord
from ..core.snapshot import Snapshot, counters_only
from ..runtime.errors import ErrorReporter
from ..runtime.identity import UNNAMED, Identity
from ..settings import Settings
from .job_name import JobName, job_name

LAST_PUSH_SECONDS = 1.2
MAX_OTHER_RUNS = 8
MAX_QUEUED_INTERVALS = 8192  # beyond it a sink that is stuck loses the oldest


@dataclass(frozen=True)
class Source:
    """The running agent, as a sink sees it."""

    settings: Settings
    errors: ErrorReporter
    identify: Callable[[], Identity]
    snapshot: Callable[[], Snapshot]  # any thread may call it
    subscribe: Callable[[Callable[[IntervalRecord], None]], None]
    other_runs: Callable[[], list[Snapshot]]  # those that ended lately, then those that enclose the current one
    meter_provider: Any = None
    earlier_scrapes: Sequence[Any] | None = None  # the times of those that this rank's stand-in answered
    # That of the exception with which the run has failed. It can hold secrets, so it is only for the job's own files.
    failure_message: Callable[[], str | None] = lambda: None
    store_address: Callable[[], tuple[str, int] | None] = lambda: None
    training_thread: Callable[[], int | None] = lambda: None

    def job_name(self) -> JobName | None:
        """None if the user or a scheduler has named the job."""
        identity = self.identify()
        is_unnamed = self.settings.run is None and identity.run == UNNAMED
        return job_name(identity, self.store_address()) if is_unnamed else None

    def for_a_fleet(self, snapshots: list[Snapshot]) -> list[Snapshot]:
        """The same, with a name of the job's own where it has none."""
        if (own := self.job_name()) is None:
            return snapshots
        return [
            replace(each, run=own.name) if (each.run, each.run_number) == (UNNAMED, 0) else each for each in snapshots
        ]

    def labels(self) -> dict[str, str]:
        """Those of every series, beside `run` and `rank`."""
        own = {"slurm_job": self.identify().slurm_job, "muted_alerts": ",".join(self.settings.muted_alerts)}
        return {**self.settings.labels, **{name: value for name, value in own.items() if value}}

    def runs_beside(self, current: Snapshot) -> list[Snapshot]:
        """The counters of the latest run of each other name, which must be seen to idle or end, and not to vanish."""
        by_name: dict[str, Snapshot] = {}
        for each in reversed(self.other_runs()):
            if each.run != current.run and len(by_name) < MAX_OTHER_RUNS:
                by_name.setdefault(each.run, each)
        return list(map(counters_only, by_name.values()))


class Sink(ABC):
    """One destination of the numbers. It does its work on a thread of its own."""

    component: str  # the label of its errors in `training_agent_errors_total`
    port: int | None = None  # on which it serves, if it does

    @abstractmethod
    def start(self) -> None: ...

    def on_run_end(self, last: Snapshot) -> None:  # noqa: B027
        """A `with exporter.run()` has ended. This is on the training thread."""

    @abstractmethod
    def stop(self, may_linger: bool) -> None:
        """By now the source's snapshot is the final one. Without `may_linger`, the user is waiting."""

    @abstractmethod
    def abandon(self) -> None:
        """In place of `stop`, in a forked child, which has none of the threads and must hold nothing open."""


class PushSink(Sink):
    """A sink that is handed a snapshot and the finished intervals every `period_seconds`, and once more at the end."""

    def __init__(self, source: Source, period_seconds: float) -> None:
        self.source, self._period_seconds = source, period_seconds
        self._intervals: deque[IntervalRecord] = deque(maxlen=MAX_QUEUED_INTERVALS)
        self._requests: queue.SimpleQueue[threading.Event | None] = queue.SimpleQueue()  # None is to stop
        self._pushed: threading.Event | None = None  # that of the latest `push_now`
        self.thread = threading.Thread(target=self._run, name=f"mfu-exporter-{self.component}", daemon=True)

    @abstractmethod
    def push(self, snapshot: Snapshot, intervals: list[IntervalRecord], is_last: bool) -> None:
        """`intervals` are those since the push before."""

    def close(self) -> None:
        """After the last push, or else during it, to cut short one that is taking too long."""

    def start(self) -> None:
        self.source.subscribe(self._intervals.append)
        self.thread.start()

    def stop(self, may_linger: bool) -> None:
        self._requests.put(None)
        self.thread.join(LAST_PUSH_SECONDS)
        self.close()
        self.thread.join(LAST_PUSH_SECONDS / 6)

    @property
    def is_pushing(self) -> bool:
        """After `stop`, whether the last push was given up on."""
        return self.thread.is_alive()

    def abandon(self) -> None:
        """Its thread is not in the child, so nothing is pushed from there."""

    def push_now(self) -> None:
        """Waits briefly for it, unless the thread is stuck in the one before."""
        if self.thread.is_alive() and not self.is_urged:
            self._pushed = pushed = threading.Event()
            self._requests.put(pushed)
            pushed.wait(LAST_PUSH_SECONDS)

    @property
    def is_urged(self) -> bool:
        return self._pushed is not None and not self._pushed.is_set()

    def _run(self) -> None:
        is_last = False
        while not is_last:
            request = None
            with suppress(queue.Empty):
                is_last = (request := self._requests.get(timeout=self._period_seconds)) is None
            with self.source.errors.guard(self.component):
                snapshot = self.source.snapshot()
                self.push(snapshot, [self._intervals.popleft() for _ in range(len(self._intervals))], is_last)
            if request is not None:
                request.set()
