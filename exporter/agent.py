"""Wires capture, accounting and the sinks into one running agent."""

from contextlib import AbstractContextManager
from dataclasses import replace
from time import perf_counter, time
from typing import TYPE_CHECKING, Any

from exporter.accounting.accountant import Accountant
from exporter.core.snapshot import Snapshot
from exporter.devices.hardware import Hardware
from exporter.devices.sensors import Sensors
from exporter.flops.conventions import CONVENTIONS
from exporter.handle import Agent
from exporter.recording.recorder import Recorder
from exporter.recording.user_blocks import PhaseBlock, StepBlock
from exporter.runtime.errors import ErrorReporter
from exporter.runtime.identity import Identity, identify
from exporter.settings import Settings, otlp_requested
from exporter.sinks.prometheus.server import NodeMetricsServer
from exporter.torch_compat.private_api import compilations

if TYPE_CHECKING:
    from exporter.sinks.otlp.sink import OtlpSink

IMPLAUSIBLE = "MFU reads {:.2f}, above the device's peak. Check peak_flops, peak_dtype and parallelism."


class LiveAgent(Agent):
    def __init__(self, settings: Settings, errors: ErrorReporter) -> None:
        super().__init__(identify(settings.run))
        self.settings, self.errors = settings, errors
        self._accountant = Accountant(CONVENTIONS[settings.convention], errors)
        self._sensors = Sensors(errors)
        self._recorder = Recorder(
            self._accountant, settings, errors, lambda: self._identify().world_size, self._on_hardware
        )
        self._service = NodeMetricsServer(settings, errors, self._identify, self.snapshot)
        self._otlp: OtlpSink | None = None
        self._recompilations, self._recompilations_seen = 0, compilations()[1]
        self._last_step: tuple[float | None, float | None] = (None, None)  # on the monotonic clock, and as Unix time
        self._final: Snapshot | None = None

    def begin(self, models: list[Any], meter_provider: Any) -> None:
        with self.errors.guard("capture"):
            self._recorder.install()
        self.watch(models)
        with self.errors.guard("serving"):
            self._service.start()
        with self.errors.guard("process"):
            self._sensors.start()
        if meter_provider is not None or (otlp_requested() if self.settings.otlp is None else self.settings.otlp):
            with self.errors.guard("otlp"):
                self._begin_otlp(meter_provider)

    def watch(self, models: list[Any]) -> None:
        for model in models:
            with self.errors.guard("discovery"):
                self._recorder.models.add(model, None)

    def _begin_otlp(self, meter_provider: Any) -> None:
        try:
            from exporter.sinks.otlp.sink import OtlpSink

            self._otlp = OtlpSink(meter_provider, self.errors, self.snapshot)
        except ImportError as error:
            self.errors.warn("otlp", f"OTLP is off ({error}). Install mfu-exporter with its `otlp` extra.")
            return
        if meter_provider is not None:
            self._accountant.follow_steps(self._otlp.durations.extend)
        self._otlp.start()

    def _identify(self) -> Identity:
        self._identity = identify(self.settings.run, self._identity)
        return self._identity

    def _on_hardware(self, hardware: Hardware) -> None:
        self._sensors.watch([card.gpu for card in hardware.cards if card.gpu is not None])

    @property
    def port(self) -> int | None:
        return self._service.port

    def snapshot(self) -> Snapshot:
        if self._final is not None:
            return self._final
        identity, state = self._identify(), self._recorder.phases.state
        with self.errors.guard("accounting"):
            return Snapshot(identity.run, identity.rank, identity.world_size, state, **self._numbers())
        errors = dict(self.errors.counts)
        return Snapshot(
            identity.run, identity.rank, identity.world_size, state, unavailable="unknown_model", errors=errors
        )

    def _numbers(self) -> dict[str, Any]:
        steps = self._recorder.steps
        ended_at = steps.ended_at
        idle_seconds = 0.0 if ended_at is None else perf_counter() - ended_at
        if ended_at != self._last_step[0]:
            self._last_step = ended_at, time() - idle_seconds
        numbers = self._accountant.numbers(idle_seconds, steps.ended)
        if numbers.get("implausible"):
            self.errors.warn("implausible", IMPLAUSIBLE.format(numbers["mfu"]))
        seen, self._recompilations_seen = self._recompilations_seen, compilations()[1]
        self._recompilations += max(0, self._recompilations_seen - seen)  # resetting dynamo resets its count
        gpus, process = self._sensors.latest()
        return numbers | {
            "last_step_timestamp": self._last_step[1],
            "sync_waiting": self._recorder.phases.waiting if "sync_wait_seconds" in numbers else None,
            "gc_seconds": self._recorder.gc_seconds,
            "recompilations": self._recompilations,
            "gpus": {gpu.uuid: gpu.values for gpu in gpus},
            "gpu_throttling": {gpu.uuid: gpu.throttled for gpu in gpus},
            "process": process,
            "errors": dict(self.errors.counts),
        }

    def step(self, seq_lens: Any, tokens: Any, flops: Any) -> AbstractContextManager[None]:
        return StepBlock(self._recorder, self.errors, seq_lens, tokens, flops)

    def phase(self, name: object) -> AbstractContextManager[None]:
        return PhaseBlock(self._recorder, self.errors, name)

    def end(self, failure: str | None, linger: bool) -> None:
        state, failed_at = ("failed", time()) if failure else ("finished", None)
        with self.errors.guard("capture"):
            self._recorder.remove()
            self._recorder.flush()
        self._final = replace(self.snapshot(), state=state, failure=failure, failure_timestamp=failed_at)
        if self._otlp is not None:
            with self.errors.guard("otlp"):
                self._otlp.stop()
        try:
            with self.errors.guard("serving"):
                if linger and self.settings.linger_seconds and self._service.scraped:
                    self._service.wake()
                    self._service.final_state_scraped.wait(self.settings.linger_seconds)
        finally:
            with self.errors.guard("serving"):
                self._service.stop()
            self._sensors.stop()

    def abandon(self) -> None:
        """In a forked child, which has none of the threads, and must neither hold the port nor count."""
        self._final = Agent.snapshot(self)
        self._recorder.remove()
        self._service.close_sockets()
