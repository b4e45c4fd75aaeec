"""Watching a rank's memory, for steady growth and for the facts of an allocation that fails."""

import mmap
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from time import perf_counter

from ..core.memory import HostMemory, MemoryGrowth, OutOfMemory
from ..recording.recorder import Recorder
from ..recording.steps.memory_trail import Look
from ..runtime import memory
from ..runtime.errors import ErrorReporter
from ..runtime.identity import ranks_on_this_host
from .growth import Point, Rise, Series
from .memory_report import report_of
from .memory_words import growth_advice, growth_evidence

SPARE_BYTES = 16 * 2**20  # of address space, which is never touched, and is given up for the report
# Growth is reported once it has taken a share of the room that it had. The share falls as the growth goes on.
MOST_SHARE, LEAST_SHARE, SHARE_SECONDS = 0.2, 0.01, 1.0
CACHE_EPOCHS = 1.5  # that growth must outlast, if it has the room for twice as many
FEW_STEPS = 20  # which a warm-up can last
LOCK_SECONDS = 1.0
WORKER_SECONDS, WORKER_TIME_SHARE = 0.005, 0.005  # for reading workers: in one review, and of all the time


class _Workers:
    """The memory of the loader's workers. They are read in turn, since a large one takes long."""

    def __init__(self) -> None:
        self.held_bytes = 0
        self._unread: list[int] = []
        self._sum = 0
        self._read_at = 0.0

    def read_some(self, pids: list[int]) -> bool:
        """Returns whether `held_bytes` is new."""
        began = perf_counter()
        if began < self._read_at:
            return False
        if not self._unread:
            self._unread, self._sum = list(pids), 0
        while self._unread and perf_counter() - began < WORKER_SECONDS:
            self._sum += memory.private_bytes(self._unread.pop()) or 0
        self._read_at = began + (perf_counter() - began) / WORKER_TIME_SHARE
        if not self._unread:
            self.held_bytes = self._sum
        return not self._unread


class MemoryWatch:
    """Owns `growth` and `host`, which any thread may read."""

    def __init__(self, recorder: Recorder, errors: ErrorReporter, rank: Callable[[], int]) -> None:
        self.growth: MemoryGrowth | None = None
        self.host: HostMemory | None = None
        self._recorder, self._errors, self._rank = recorder, errors, rank
        self._device, self._held, self._addresses, self._with_workers = Series(), Series(), Series(), Series()
        self._latest: Look | None = None
        self._peak_step = 0  # in which the device's peak last changed
        self._workers = _Workers()
        self._lock = threading.Lock()
        self._spare: mmap.mmap | None = None
        with suppress(OSError):
            self._spare = mmap.mmap(-1, SPARE_BYTES, access=mmap.ACCESS_COPY)

    def review(self) -> None:
        """It touches no device."""
        with self._errors.guard("diagnosis"), suppress(MemoryError), self._lock:
            use = memory.tightest_use()
            risen = max(0, use.used_bytes - self.host["used_bytes"]) if self.host else 0
            self.host = HostMemory(used_bytes=use.used_bytes, limit_bytes=use.limit_bytes, risen_bytes=risen)
            if not self._take_looks() or (look := self._latest) is None:
                return
            if (pids := self._recorder.setup.worker_pids) and self._workers.read_some(pids):
                self._with_workers.add(Point(look.host.held_bytes + self._workers.held_bytes, look.step, look.seconds))
            found = [growth for rise, growth in self._growths(use.free_bytes) if self._is_a_threat(rise, growth)]
            self.growth = growth = min(found, key=lambda each: each["steps_left"], default=None)
            if growth is not None:
                said = (
                    f"on rank {self._rank()}, at step {look.step:,}: {growth_evidence(growth)} {growth_advice(growth)}"
                )
                self._errors.warn(f"growth of {growth['kind']} memory", said)

    def _take_looks(self) -> bool:
        looks, before = self._recorder.memory.looks, self._latest
        for _ in range(len(looks)):
            look = looks.popleft()
            when = look.step, look.seconds, look.batch_size
            self._held.add(Point(look.host.held_bytes, *when))
            self._addresses.add(Point(look.host.address_bytes, *when))
            if look.device is not None:
                self._device.add(Point(look.device.tensor_bytes, *when))
                if (
                    not (self._latest and self._latest.device)
                    or self._latest.device.peak_bytes != look.device.peak_bytes
                ):
                    self._peak_step = look.step
            self._latest = look
        return self._latest is not before

    def _growths(self, host_free_bytes: int) -> Iterator[tuple[Rise, MemoryGrowth]]:
        def growth(kind: str, rise: Rise, room: int) -> tuple[Rise, MemoryGrowth]:
            rate, grown = rise.bytes_per_step, int(rise.grown_bytes)
            steps_left = float(f"{max(0, room) // rate:.2g}")
            return rise, MemoryGrowth(kind=kind, bytes_per_step=rate, steps_left=steps_left, grown_bytes=grown)

        if (look := self._latest) is None:
            return
        if look.device and look.device_limit_bytes and (rise := self._device.rise()):
            # A peak from before the growth says nothing of what a step needs now.
            top = look.device.peak_bytes if self._peak_step > rise.first_step else look.device.tensor_bytes
            yield growth("device", rise, look.device_limit_bytes - top)
        own = self._held.rise()
        rise = self._with_workers.rise() if self._recorder.setup.worker_pids else None
        if rise and rise.bytes_per_step > 2 * (own.bytes_per_step if own else 0):
            rise, found = growth("host", rise, host_free_bytes)
            found["in_workers"] = True
            yield rise, found
        elif own:
            yield growth("host", own, host_free_bytes)
        if (limit := memory.address_limit()) is not None and (rise := self._addresses.rise()):
            yield growth("host", rise, limit - look.host.address_bytes)

    def _is_a_threat(self, rise: Rise, growth: MemoryGrowth) -> bool:
        """A cache that is still filling looks like a leak. So growth is left alone while there is time to see more."""
        steps_left = growth["steps_left"]
        if growth["kind"] == "host":  # whose other ranks may grow alike
            steps_left /= ranks_on_this_host() or 1
        planned = self._recorder.trainings.planned_steps()
        if planned is not None and steps_left > 2 * (planned - self._recorder.trainings.step_number()) >= 0:
            return False
        epoch_batches = self._recorder.setup.epoch_batches
        if rise.steps < CACHE_EPOCHS * epoch_batches < steps_left / 2:
            return False
        share = min(MOST_SHARE, max(LEAST_SHARE, SHARE_SECONDS / max(rise.seconds, 1e-3)))
        if rise.steps < FEW_STEPS or (growth.get("in_workers") and not epoch_batches):  # they may soon begin afresh
            share = MOST_SHARE
        return rise.steps >= share * (rise.steps + steps_left)

    def out_of_memory(self, error: BaseException) -> OutOfMemory | None:
        """None unless the error, or one in its chain, is a failed allocation. What cannot be found out is left out."""
        spare_bytes = 0 if self._spare is None else SPARE_BYTES
        self._spare = None
        report = report_of(error, self._errors, self._recorder, self.host, self._workers.held_bytes, spare_bytes)
        with self._errors.guard("diagnosis"), suppress(MemoryError):
            if report and (growth := self._growth_until_now(report["kind"], report.get("free_bytes", 0))):
                report["growth"] = growth
        return report

    def _growth_until_now(self, kind: str, free_bytes: int) -> MemoryGrowth | None:
        if not self._lock.acquire(timeout=LOCK_SECONDS):
            return None
        try:
            self._take_looks()
            found = (growth for _, growth in self._growths(free_bytes) if growth["kind"] == kind)
            return max(found, key=lambda growth: growth["grown_bytes"], default=None)
        finally:
            self._lock.release()
