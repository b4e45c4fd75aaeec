"""What the sinks of `log_to` share. Each writes into a run that the job has opened, and never opens one."""

import functools
import threading
import time
import weakref
from abc import abstractmethod
from collections.abc import Callable
from importlib.util import find_spec
from types import ModuleType
from typing import Any, ClassVar, TypeVar

import wrapt

from ..core.logged import logged_values
from ..core.records import IntervalRecord
from ..core.snapshot import Snapshot
from ..runtime.signals import ignoring
from ..torch_compat.patcher import Patcher
from .interface import PushSink, Source

PREFIX = "efficiency/"
TICK_SECONDS, MAX_SPACING_SECONDS = 2.0, 10.0
PATIENCE_SECONDS = 120.0  # of training, for the job to open its run
# A module, "Class.method", and the sink's method that is told before each call. It may return one for the result.
Watch = tuple[str, str, str]
Logger = TypeVar("Logger", bound="LoggerSink")


class LoggerSink(PushSink):
    """Writes on its own thread, and once more just before the job closes its run."""

    clients: ClassVar[tuple[str, ...]] = ()  # packages, of which one must be installed
    watches: ClassVar[tuple[Watch, ...]] = ()

    def __init__(self, source: Source) -> None:
        super().__init__(source, TICK_SECONDS)
        self._patcher, self._is_watching = Patcher(), True
        self._ended_run: Snapshot | None = None
        self._logged: dict[int, int] = {}  # the steps of the process's own run and of the latest, by their numbers
        self._began = self._logged_at = time.monotonic()

    @classmethod
    def if_wanted(cls: type[Logger], source: Source) -> Logger | None:
        if cls.component not in source.settings.log_to:
            return cls(source) if "auto" in source.settings.log_to and cls.clients else None
        if cls.clients and not any(map(_is_installed, cls.clients)):
            if source.identify().rank == 0:
                source.errors.warn(cls.component, f"log_to names {cls.component}, which is not installed")
            return None
        return cls(source)

    @abstractmethod
    def write(self, values: dict[str, float], snapshot: Snapshot) -> bool:
        """Returns False if the job has no run open."""

    def start(self) -> None:
        super().start()
        for watch in self.watches:
            wrapt.register_post_import_hook(functools.partial(_on_import, weakref.ref(self), watch), watch[0])

    def watch(self, module: ModuleType, attribute: str, listener: str) -> None:
        def wrap(original: Callable[..., Any]) -> Callable[..., Any]:
            @functools.wraps(original)
            def watched(*args: Any, **kwargs: Any) -> Any:
                on_result = None
                if self._is_watching and threading.current_thread() is not self.thread:
                    with self.source.errors.guard(self.component):
                        on_result = getattr(self, listener)(*args, **kwargs)
                result = original(*args, **kwargs)
                if on_result is not None:
                    with self.source.errors.guard(self.component):
                        on_result(result)
                return result

            return watched

        with self.source.errors.guard(self.component):
            if self._is_watching:
                self._patcher.wrap_if_present(module, attribute, wrap)

    def before_closing(self) -> None:
        self.source.snapshot()  # which on the training thread collects the steps that the device has finished
        self.push_now()

    def on_run_end(self, last: Snapshot) -> None:
        """Now, before the next trial opens a run of its own."""
        self._ended_run = last
        self.push_now()

    def push(self, snapshot: Snapshot, intervals: list[IntervalRecord], is_last: bool) -> None:
        ended, self._ended_run, now = self._ended_run, None, time.monotonic()
        if ended is not None:
            self._log(ended, is_last=False)
            if not is_last:
                return
        # They come more often at first, so that a short run has a curve too.
        spacing = min(MAX_SPACING_SECONDS, (now - self._began) / 5) - TICK_SECONDS / 2
        if is_last or self.is_urged or now - self._logged_at > spacing:
            self._log(snapshot, is_last)

    def _log(self, snapshot: Snapshot, is_last: bool) -> None:
        values = {PREFIX + name: value for name, value in logged_values(snapshot).items()}
        # A run that another has interrupted has lost its step number until it goes on.
        if not (values and snapshot.step_number) or snapshot.steps == self._logged.get(snapshot.run_number):
            return
        self._logged_at = time.monotonic()
        if self.write(values, snapshot):
            self._logged = {0: self._logged.get(0, 0), snapshot.run_number: snapshot.steps}
        elif not self._logged and (is_last or snapshot.wall_seconds > PATIENCE_SECONDS):
            self._miss_run(snapshot)

    def _miss_run(self, snapshot: Snapshot) -> None:
        errors, name = self.source.errors, self.component
        if snapshot.rank == 0 and name in self.source.settings.log_to and name not in errors.counts:
            errors.warn(name, f"log_to names {name}, but the job has no run of it open. Turn it on in your trainer.")

    def stop(self, may_linger: bool) -> None:
        try:
            super().stop(may_linger)
            if self.is_pushing:
                self.source.errors.warn(f"error {self.component}", f"{self.component} did not take the last figures")
        finally:
            self.abandon()

    def abandon(self) -> None:
        self._is_watching = False
        self._patcher.undo()


def _is_installed(package: str) -> bool:
    with ignoring(ImportError, ValueError):
        return find_spec(package) is not None
    return False


def _on_import(sink: "weakref.ref[LoggerSink]", watch: Watch, module: ModuleType) -> None:
    """wrapt cannot take a hook back, so it must not keep the sink alive."""
    if (alive := sink()) is not None:
        alive.watch(module, *watch[1:])
