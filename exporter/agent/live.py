"""Wires the recorder, the accountant and the sinks into one running agent."""

import socket
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import partial
from numbers import Integral
from threading import get_ident
from typing import Any

from ..accounting.accountant import Accountant
from ..core.records import IntervalRecord
from ..core.snapshot import Snapshot
from ..devices.sensors import Sensors
from ..diagnosis.findings import own_shares
from ..diagnosis.rank_evidence import RankEvidence
from ..diagnosis.verdict_log import judged_alone
from ..diagnosis.watcher import Watcher
from ..flops.conventions import CONVENTIONS
from ..history.closing import ClosingSummary
from ..recording.hooks.install import Hooks
from ..recording.hooks.user_blocks import PhaseBlock, StepBlock
from ..recording.recorder import Recorder
from ..recording.timing.gc_timer import GcTimer
from ..runtime.errors import ErrorReporter
from ..runtime.exit import Exit
from ..runtime.identity import Identity, as_label, tell_descendants
from ..runtime.process_start import close_ledger
from ..settings import MAX_PROFILE_STEPS, Settings
from ..torch_compat.counters import compilations
from .fate import Fate
from .handle import Agent, OpenRun
from .runs import Run, RunStack
from .serving import ServingAgent
from .unsupported import supported_only

IMPLAUSIBLE = (
    "MFU reads {:.2f}, above the device's peak. Check peak_flops, peak_dtype and parallelism. "
    "If the peak was measured while the machine was busy, `mfu-exporter calibrate` measures it again."
)


class LiveAgent(ServingAgent):
    """The agent of a process that is being measured."""

    def __init__(self, settings: Settings, errors: ErrorReporter) -> None:
        super().__init__(settings, errors)
        self._closing = ClosingSummary(settings)
        self._accountant = Accountant(CONVENTIONS[settings.convention], errors)
        self._sensors = Sensors(errors)
        self._gc_timer = GcTimer()
        self._hooks = Hooks(errors)
        self._recorder = Recorder(
            self._accountant,
            settings,
            errors,
            self._world_size,
            self._hooks.wrap_class,
            self._hooks.follow_events,
            self._sensors.watch,
        )
        self._fate = Fate(self._recorder, settings, errors, self._rank, self.snapshot, self._served_at)
        self._host = as_label(socket.gethostname())
        self._watcher = Watcher(
            self._recorder,
            self._accountant,
            settings,
            errors,
            self._rank,
            self._gc_timer.was_collecting,
            self._fate.review,
        )
        self._watcher.listen(self._fate.stop_requests.socket, self._fate.stop_requests.read)
        self.runs = RunStack(self._accountant, self._recorder, settings, errors)
        self._recompilations = 0
        self._recompilations_seen = compilations()[1]
        self._final: dict[Run, Snapshot] | None = None  # of the runs that were open

    def begin(self, models: list[Any], meter_provider: Any, earlier_scrapes: Sequence[Any] | None) -> None:
        self.begin_measuring(models)
        super().begin(models, meter_provider, earlier_scrapes)

    def begin_measuring(self, models: list[Any]) -> None:
        with self.errors.guard("capture"):
            self._hooks.install(self._recorder)
            self._gc_timer.start()
        self.track(models)
        with self.errors.guard("process"):
            self._sensors.start()
        with self.errors.guard("diagnosis"):
            self._watcher.start()

    def _subscribe(self, on_interval: Callable[[IntervalRecord], None]) -> None:
        self._accountant.subscribe(on_interval)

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
        identity = super()._identify()
        self._closing.note(identity)
        return identity

    def _rank(self) -> int:
        return self._identify().rank

    def _world_size(self) -> int:
        """Asked on the training thread as a model is found, by when any launcher has given this process its rank."""
        tell_descendants(self.settings.run)
        self._fate.find_store()
        return self._identify().world_size

    def _served_at(self) -> tuple[str, int] | None:
        address = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.settings.address, self.settings.address)
        return None if self.port is None else (address, self.port)

    def _failure_message(self) -> str | None:
        return self._fate.message

    def _store_address(self) -> tuple[str, int] | None:
        return self._fate.store_address

    def _training_thread(self) -> int | None:
        return self._recorder.phases.thread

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
            snapshot = Snapshot(*labels, **supported_only(self._numbers(run), self.settings))
            with self.errors.guard("diagnosis"):
                return replace(snapshot, findings=own_shares(RankEvidence.of(snapshot)))
            return snapshot
        return Snapshot(*labels, unavailable="internal_error", errors=dict(self.errors.counts))

    def _numbers(self, run: Run) -> dict[str, Any]:
        numbers = self.runs.numbers(run)
        if numbers.get("implausible"):
            self.errors.warn("implausible", IMPLAUSIBLE.format(numbers["mfu"]))
        seen = self._recompilations_seen
        self._recompilations_seen = compilations()[1]
        self._recompilations += max(0, self._recompilations_seen - seen)  # resetting dynamo resets its count
        gpus, process = self._sensors.latest()
        evidence = self._watcher.evidence_of(run.totals) if run is self.runs.open[-1] else {}
        if evidence and (growth := self._fate.memory.growth) is not None:
            evidence = {**evidence, "memory_growth": growth}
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
            "evidence": evidence,
            "host": self._host,
            "host_memory": self._fate.memory.host,
            "verdict": self._fate.verdict if run is self.runs.open[-1] else None,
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

    def begin_run(self, name: str) -> OpenRun:
        with self.errors.guard("capture"):
            self._fate.stop_requests.forget()
            run = self.runs.begin(name)
            return OpenRun(partial(self.snapshot_of, run), partial(self._end_run, run))
        return super().begin_run(name)

    def _end_run(self, run: Run, exit: Exit) -> Callable[[], Snapshot]:
        """Returns the function that gives its last snapshot."""
        last = self.snapshot_of(run)
        with self.errors.guard("capture"):
            if self._final is None:
                last = replace(last, **self._fate.fields_of(exit))
                last = judged_alone(replace(last, ending={**(last.ending or {}), "is_block": True}))
                read = self.runs.end(run, last)
                for sink in self._sinks:
                    sink.on_run_end(last)
                with self.errors.guard("summary"):
                    self._closing.end_named_run(last)
                return read
        return lambda: last

    def _fields_of(self, exit: Exit) -> dict[str, Any]:
        return self._fate.note(exit)

    def note_exit(self, exit: Exit) -> None:
        """A crash is told at once, since a thread or an exit handler can keep the process for good."""
        if self._final is None:
            super().note_exit(exit)
            if exit.failure and self._recorder.phases.thread == get_ident():
                self._end_measuring()

    def end(self, exit: Exit) -> None:
        try:
            super().end(exit)
        finally:
            self._sensors.stop()
            self._fate.close()
            if self.has_trained:
                close_ledger()

    def _end_measuring(self) -> None:
        if self._final is not None:
            return
        with self.errors.guard("capture"):
            self._remove_hooks()
            self._recorder.close()
        while_watched = self._watcher.evidence_of(self.runs.open[-1].totals).copy()
        with self.errors.guard("diagnosis"):
            self._watcher.stop()
        final = {run: replace(self.snapshot_of(run), **(self._noted or {})) for run in self.runs.open}
        last = self._fate.posted(final[self.runs.open[-1]])
        self._final = final | {self.runs.open[-1]: last}
        last = self._fate.judged(last, is_hurried=not self._may_linger)
        self._final = final | {self.runs.open[-1]: last}
        with self.errors.guard("summary"):
            while_watched.pop("stall", None)  # which is how a script looks that goes on after training
            self._closing.end(replace(last, evidence=while_watched | last.evidence), last.verdict is not None)

    def _remove_hooks(self) -> None:
        self._hooks.remove()
        self._gc_timer.stop()

    def abandon(self) -> None:
        self._recorder.phases.timeline.abandon()
        self._final = {}
        self._remove_hooks()
        self._watcher.abandon()
        self._fate.close()
        self._closing.abandon()
        super().abandon()
