"""An agent that has sinks. By itself it measures nothing, and they say why."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import replace
from typing import Any

from ..core.records import IntervalRecord
from ..core.snapshot import Snapshot, ending
from ..runtime.errors import ErrorReporter
from ..runtime.exit import Exit
from ..runtime.identity import Identity, identify
from ..settings import Settings
from ..sinks import wanted_sinks
from ..sinks.interface import Sink, Source
from ..sinks.job_name import release_name
from .handle import Agent, OpenRun


class ServingAgent(Agent):
    """What `start()` falls back on where it cannot measure, so that the port stays open and gives the `reason`.

    It is also the base of the agent that does measure.
    """

    def __init__(self, settings: Settings, errors: ErrorReporter, reason: str = "internal_error") -> None:
        super().__init__(identify(settings.run))
        self.settings = settings
        self.errors = errors
        self._reason = reason
        self._sinks: list[Sink] = []
        self._noted: dict[str, Any] | None = None  # the fields that say how it ends, once that is known
        self._ending: dict[str, Any] = {}
        self._may_linger = True

    def begin(self, models: list[Any], meter_provider: Any, earlier_scrapes: Sequence[Any] | None) -> None:
        source = Source(
            self.settings,
            self.errors,
            self._identify,
            self.snapshot,
            self._subscribe,
            self._other_runs,
            meter_provider,
            earlier_scrapes,
            self._failure_message,
            self._store_address,
            self._training_thread,
        )
        for sink in wanted_sinks(source):
            self._sinks.append(sink)
            with self.errors.guard(sink.component):
                sink.start()

    def _identify(self) -> Identity:
        self._identity = identify(self.settings.run, self._identity)
        return self._identity

    def _subscribe(self, on_interval: Callable[[IntervalRecord], None]) -> None:
        """No interval ever comes."""

    def _other_runs(self) -> list[Snapshot]:
        return []

    def _failure_message(self) -> str | None:
        return None

    def _store_address(self) -> tuple[str, int] | None:
        return None

    def _training_thread(self) -> int | None:
        return None

    @property
    def port(self) -> int | None:
        return next((sink.port for sink in self._sinks if sink.port is not None), None)

    def snapshot(self) -> Snapshot:
        """It sees no step, and in any state but `idle` that would read as a stall."""
        identity = self._identify()
        labels = identity.run, identity.rank, identity.world_size, "idle"
        return replace(Snapshot(*labels, unavailable=self._reason, errors=dict(self.errors.counts)), **self._ending)

    @property
    def models(self) -> list[Any]:
        return []

    @property
    def has_trained(self) -> bool:
        return False

    def track(self, models: list[Any]) -> None:
        """The user has named these."""

    def expect(self, optimizer: Any) -> None:
        """The optimizer has just been made."""

    def step(self, seq_lens: Any, tokens: Any, flops: Any) -> AbstractContextManager[None]:
        return nullcontext()

    def phase(self, name: object) -> AbstractContextManager[None]:
        return nullcontext()

    def profile(self, steps: object) -> None:
        self.errors.warn("profile", f"no profile is taken, since the agent measures nothing ({self._reason})")

    def begin_run(self, name: str) -> OpenRun:
        def read() -> Snapshot:
            return replace(self.snapshot(), run=name)

        return OpenRun(read, lambda exit: read)

    def note_exit(self, exit: Exit) -> None:
        """The program is over, but its process may go on for long."""
        self._noted, self._may_linger = self._fields_of(exit), not exit.is_hurried

    def _fields_of(self, exit: Exit) -> dict[str, Any]:
        return ending(exit.failure, None if exit.code is None else {"exit_code": exit.code})

    def end(self, exit: Exit) -> None:
        """`exit` counts unless one has been noted."""
        with ExitStack() as stopping:  # so that every part stops, even if a signal interrupts one
            stopping.callback(release_name)
            for sink in sorted(self._sinks, key=lambda sink: sink.port is None):  # one that serves may linger, so last
                stopping.callback(self._stop_sink, sink)
            if self._noted is None:
                self.note_exit(exit)
            self._end_measuring()

    def _end_measuring(self) -> None:
        """From here on, the snapshot is the last."""
        self._ending = self._noted or {}

    def _stop_sink(self, sink: Sink) -> None:
        with self.errors.guard(sink.component):
            sink.stop(self._may_linger)

    def abandon(self) -> None:
        """In a forked child, which has none of the threads, and must neither hold the port nor count."""
        sinks = self._sinks
        self._sinks = []
        for sink in sinks:
            sink.abandon()
