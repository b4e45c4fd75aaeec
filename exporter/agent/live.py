"""Wires the recorder, the accountant and the sinks into one running agent."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, ExitStack
from dataclasses import replace
from numbers import Integral
from typing import Any

from ..accounting.accountant import Accountant
from ..core.snapshot import Snapshot, ending
from ..devices.sensors import Sensors
from ..diagnosis.findings import own_shares
from ..diagnosis.watcher import Watcher
from ..flops.conventions import CONVENTIONS
from ..history.closing import ClosingSummary
from ..recording.hooks.install import Hooks
from ..recording.hooks.user_blocks import PhaseBlock, StepBlock
from ..recording.recorder import Recorder
from ..recording.timing.gc_timer import GcTimer
from ..runtime.errors import ErrorReporter
from ..runtime.identity import Identity, identify
from ..settings import MAX_PROFILE_STEPS, Settings
from ..sinks import wanted_sinks
from ..sinks.interface import Sink, Source
from ..torch_compat.private_api import compilations
from .handle import Agent
from .runs import Run, RunStack

IMPLAUSIBLE = (
    "MFU reads {:.2f}, above the device's peak. Check peak_flops, peak_dtype and parallelism. "
    "If the peak was measured while the machine was busy, `mfu-exporter calibrate` measures it again."
)


class LiveAgent(Agent):
    """The agent of a process that is being measured."""

    def __init__(self, settings: Settings, errors: ErrorReporter) -> None:
        super().__init__(identify(settings.run))
        self.settings, self.errors = settings, errors
        self._closing = ClosingSummary(settings)
        self._accountant = Accountant(CONVENTIONS[settings.convention], errors)
        self._sensors = Sensors(errors)
        self._gc_timer = GcTimer()
        self._hooks = Hooks(errors)
        self._recorder = Recorder(
            self._accountant,
            settings,
            errors,
            lambda: self._identify().world_size,
            self._hooks.wrap_class,
            self._hooks.follow_events,
            self._sensors.watch,
        )
        self._watcher = Watcher(self._recorder, self._accountant, settings, errors, lambda: self._identify().rank)
        self.runs = RunStack(self._accountant, self._recorder, errors)
        self._sinks: list[Sink] = []
        self._recompilations, self._recompilations_seen = 0, compilations()[1]
        self._final: dict[Run, Snapshot] | None = None  # of the runs that were open

    def begin(self, models: list[Any], meter_provider: Any, earlier_scrapes: Sequence[Any] | None) -> None:
        with self.errors.guard("capture"):
            self._hooks.install(self._recorder)
            self._gc_timer.start()
        self.track(models)
        with self.errors.guard("process"):
            self._sensors.start()
        with self.errors.guard("diagnosis"):
            self._watcher.start()
        source = Source(
            self.settings,
            self.errors,
            self._identify,
            self.snapshot,
            self._accountant.subscribe,
            self._other_runs,
            meter_provider,
            earlier_scrapes,
        )
        for sink in wanted_sinks(source):
            self._sinks.append(sink)
            with self.errors.guard(sink.component):
                sink.start()

    def track(self, models: list[Any]) -> None:
        for model in models:
            self._recorder.track(model)

    def expect(self, optimizer: Any) -> None:
        self._recorder.on_new_optimizer(optimizer)

    @property
    def models(self) -> list[Any]:
        return self._recorder.models.roots()

    @property
    def has_trained(self) -> bool:
        return self._recorder.boundary.steps_ended > 0

    def _identify(self) -> Identity:
        self._identity = identify(self.settings.run, self._identity)
        self._closing.note(self._identity)
        return self._identity

    @property
    def port(self) -> int | None:
        return next((sink.port for sink in self._sinks if sink.port is not None), None)

    def snapshot(self) -> Snapshot:
        return self.snapshot_of(self.runs.open[-1])

    def _other_runs(self) -> list[Snapshot]:
        return [*self.runs.lately_ended(), *map(self.snapshot_of, self.runs.open[:-1])]

    def snapshot_of(self, run: Run) -> Snapshot:
        if self._final is not None:
            return self._final.get(run) or Agent.snapshot(self)
        identity = self._identify()
        labels = run.name or identity.run, identity.rank, identity.world_size, self.runs.state_of(run)
        with self.errors.guard("capture"):
            self._recorder.flush()
        with self.errors.guard("accounting"):
            snapshot = Snapshot(*labels, **self._numbers(run))
            with self.errors.guard("diagnosis"):
                return replace(snapshot, findings=own_shares(snapshot))
            return snapshot
        return Snapshot(*labels, unavailable="internal_error", errors=dict(self.errors.counts))

    def _numbers(self, run: Run) -> dict[str, Any]:
        numbers = self.runs.numbers(run)
        if numbers.get("implausible"):
            self.errors.warn("implausible", IMPLAUSIBLE.format(numbers["mfu"]))
        seen, self._recompilations_seen = self._recompilations_seen, compilations()[1]
        self._recompilations += max(0, self._recompilations_seen - seen)  # resetting dynamo resets its count
        gpus, process = self._sensors.latest()
        return numbers | {
            "sync_waiting": self._recorder.waits.waiting if "sync_wait_seconds" in numbers else None,
            "audit_ratio": self._recorder.auditor.ratio,
            "allocator_peak_bytes": self._recorder.allocator.peak_bytes,
            "allocator_retries": self._recorder.allocator.retries,
            "gc_seconds": self._gc_timer.seconds,
            "recompilations": self._recompilations,
            "gpus": {gpu.uuid: gpu.values for gpu in gpus},
            "gpu_throttling": {gpu.uuid: gpu.throttled for gpu in gpus},
            "process": process,
            "evidence": self._watcher.evidence if run is self.runs.open[-1] else {},
            "errors": dict(self.errors.counts),
            "mfu_floor": self.settings.mfu_floor,
        }

    def step(self, seq_lens: Any, tokens: Any, flops: Any) -> AbstractContextManager[None]:
        return StepBlock(self._recorder, self.errors, seq_lens, tokens, flops)

    def phase(self, name: object) -> AbstractContextManager[None]:
        return PhaseBlock(self._recorder, self.errors, name)

    def profile(self, steps: object) -> None:
        if not (isinstance(steps, Integral) and 1 <= int(steps) <= MAX_PROFILE_STEPS):
            self.errors.warn("profile steps", f"exporter.profile() takes 1 to {MAX_PROFILE_STEPS} steps, not {steps!r}")
            return
        with self.errors.guard("profile"):
            if self._watcher.profiles.ask(int(steps), 0):
                self._recorder.begin_profile_if_between_steps()

    def end_run(self, run: Run, failure: str | None) -> Callable[[], Snapshot]:
        """Returns the function that gives its last snapshot."""
        last = self.snapshot_of(run)
        with self.errors.guard("capture"):
            if self._final is None:
                read = self.runs.end(run, last := replace(last, **ending(failure)))
                for sink in self._sinks:
                    sink.on_run_end(last)
                with self.errors.guard("summary"):
                    self._closing.end_named_run(last)
                return read
        return lambda: last

    def end(self, failure: str | None, linger: bool) -> None:
        with ExitStack() as stopping:  # so that every part stops, even if a signal interrupts one
            stopping.callback(self._sensors.stop)
            for sink in sorted(self._sinks, key=lambda sink: sink.port is None):  # one that serves may linger, so last
                stopping.callback(self._stop_sink, sink, linger)
            with self.errors.guard("capture"):
                self._remove_hooks()
                self._recorder.close()
            while_watched = self._watcher.evidence.copy()
            with self.errors.guard("diagnosis"):
                self._watcher.stop()
            self._final = {run: replace(self.snapshot_of(run), **ending(failure)) for run in self.runs.open}
            with self.errors.guard("summary"):
                while_watched.pop("stall", None)  # which is how a script looks that goes on after training
                self._closing.end(replace(self.snapshot(), evidence=while_watched | self._watcher.evidence))

    def _stop_sink(self, sink: Sink, may_linger: bool) -> None:
        with self.errors.guard(sink.component):
            sink.stop(may_linger)

    def _remove_hooks(self) -> None:
        self._hooks.remove()
        self._gc_timer.stop()

    def abandon(self) -> None:
        """In a forked child, which has none of the threads, and must neither hold the port nor count."""
        self._recorder.phases.timeline.abandon()
        self._final, sinks, self._sinks = {}, self._sinks, []
        self._remove_hooks()
        self._watcher.abandon()
        self._closing.abandon()
        for sink in sinks:
            sink.abandon()
