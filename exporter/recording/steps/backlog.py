"""Bounding what the agent holds when nobody reads its numbers."""

from ...accounting.accountant import Accountant
from ...core.records import StepRecord
from ..models.run_info import RunInfoBuilder
from ..timing.phase_tracker import PhaseTracker
from .open_step import CALL_BYTES

MAX_QUEUED_MARKS = 512
MAX_QUEUED_BYTES = 2 * 2**20
COLLECT_SECONDS = 0.03


class Backlog:
    """Collects the marks that the device has passed, and has the training thread account for them once they pile up."""

    def __init__(self, accountant: Accountant, phases: PhaseTracker, run: RunInfoBuilder) -> None:
        self._accountant = accountant
        self._phases = phases
        self._run = run
        self._record_bytes = 0  # of all the steps so far, their readings apart
        self._bytes_at_last_drain = 0
        self._collected_at = 0.0

    def add_bytes(self, count: int) -> None:
        self._record_bytes += count

    def after_step(self, step: StepRecord, now: float) -> None:
        self._record_bytes += CALL_BYTES * len(step.calls)
        # Steps that are too short to time in full are also cheaper to collect from the device several at a time.
        if step.compute_timed or now - self._collected_at > COLLECT_SECONDS:
            self._collected_at = now
            self.keep_short()

    def keep_short(self) -> None:
        timeline = self._phases.timeline
        timeline.poll()
        all_bytes = self._record_bytes + timeline.bytes_read
        full = (
            len(self._accountant.marks) > MAX_QUEUED_MARKS or all_bytes - self._bytes_at_last_drain > MAX_QUEUED_BYTES
        )
        if full and not self._run.awaits_hardware:
            self._bytes_at_last_drain = all_bytes
            self._accountant.drain_if_free()
