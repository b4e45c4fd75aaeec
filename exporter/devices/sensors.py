"""Hardware and process readings, taken on their own thread because a sick GPU can block NVML for good."""

import math
import threading
import time
from collections.abc import Sequence
from typing import TYPE_CHECKING

import psutil

from ..runtime.errors import ErrorReporter
from .hardware import HardwareLookup

if TYPE_CHECKING:
    from .nvml import Gpu, GpuReading

POLL_SECONDS = 5.0
CHILD_SEARCH_SECONDS = 60.0  # finding children reads every process of the host
STALE_SECONDS = 30.0


class Sensors:
    """The thread that reads the GPUs and the process, and its latest readings."""

    def __init__(self, errors: ErrorReporter) -> None:
        self._errors = errors
        self._gpus: Sequence[Gpu] = ()
        self._wanted: HardwareLookup | None = None
        self._looked_up: HardwareLookup | None = None  # the one that `_gpus` came from
        self._process = psutil.Process()
        self._children: list[psutil.Process] = []
        self._searched_at = -math.inf
        self._worker_cpu_seconds = 0.0
        self._latest: tuple[float, tuple[GpuReading, ...], dict[str, float]] = (0.0, (), {})
        self._wake = threading.Event()
        self._stopped = False
        self._thread = threading.Thread(target=self._run, name="mfu-exporter-sensors", daemon=True)

    def start(self) -> None:
        self._thread.start()

    def stop(self) -> None:
        self._stopped = True
        self._wake.set()
        if self._thread.is_alive():
            self._thread.join(0.5)

    def watch(self, hardware: HardwareLookup) -> None:
        self._wanted = hardware
        self._searched_at = -math.inf  # training has begun, so its loader workers exist
        self._wake.set()

    def latest(self) -> "tuple[tuple[GpuReading, ...], dict[str, float]]":
        taken_at, gpus, process = self._latest
        return (gpus, process) if time.monotonic() - taken_at < STALE_SECONDS else ((), {})

    def _run(self) -> None:
        while not self._stopped:
            gpus: tuple[GpuReading, ...] = ()
            process: dict[str, float] = {}
            with self._errors.guard("nvml"):
                if (wanted := self._wanted) is not None and wanted is not self._looked_up:
                    self._looked_up, self._gpus = wanted, wanted.ask_nvml()
                gpus = tuple(gpu.read() for gpu in self._gpus)
            with self._errors.guard("process"):
                process = self._read_process()
            self._latest = (time.monotonic(), gpus, process)
            if self._wake.wait(POLL_SECONDS):
                self._wake.clear()

    def _read_process(self) -> dict[str, float]:
        if time.monotonic() - self._searched_at >= CHILD_SEARCH_SECONDS:
            self._searched_at = time.monotonic()
            self._children = self._process.children()
        own = self._process.cpu_times()
        worker_cpu, worker_memory = own.children_user + own.children_system, 0
        for child in self._children:
            try:
                worker_cpu += sum(child.cpu_times()[:2])
                worker_memory += child.memory_info().rss
            except psutil.Error:  # a new epoch has new workers
                self._searched_at = -math.inf
        # A worker that ends between the two reads is in neither, and a counter must not fall.
        self._worker_cpu_seconds = max(self._worker_cpu_seconds, worker_cpu)
        return {
            "cpu_seconds": own.user + own.system,
            "memory_bytes": self._process.memory_info().rss,
            "worker_cpu_seconds": self._worker_cpu_seconds,
            "worker_memory_bytes": worker_memory,
        }
