"""Recording the steps that the user marks with `exporter.step()`."""

from typing import Any

from torch import Tensor

from ...core.records import Reading, UserStepCounts
from ...runtime.errors import ErrorReporter
from ...torch_compat import private_api
from ...torch_compat.private_api import dynamo_skip_recursive
from ..models.model_registry import ModelRegistry
from ..steps.backlog import Backlog
from ..steps.step_boundary import Mode, StepBoundary
from ..timing.phase_tracker import PhaseTracker

_LISTED_NUMBER_BYTES = 32


class MarkedStepRecorder:
    """Reads the counts that a block is given, and tells the step boundary of the block. It catches its own errors."""

    def __init__(
        self,
        phases: PhaseTracker,
        models: ModelRegistry,
        boundary: StepBoundary,
        backlog: Backlog,
        errors: ErrorReporter,
    ) -> None:
        self._phases = phases
        self._models = models
        self._boundary = boundary
        self._backlog = backlog
        self._errors = errors

    @dynamo_skip_recursive
    def enter(self, seq_lens: Any, tokens: Any, flops: Any) -> tuple[bool, UserStepCounts | None]:
        """Returns whether a block began, and its counts."""
        with self._errors.guard("capture"):
            if self._boundary.mode is Mode.BY_USER_BLOCK:
                self._errors.warn("nested step", "exporter.step() inside another is ignored")
            elif not private_api.is_being_traced():
                self._phases.claim_thread()
                given = seq_lens is not None or tokens is not None or flops is not None
                counts = UserStepCounts(*map(self._read_count, (seq_lens, tokens, flops))) if given else None
                self._phases.switch(self._phases.current)  # the first step's time begins here
                self._boundary.begin_block()
                return True, counts
        return False, None

    def _read_count(self, value: Any) -> Any:
        if isinstance(value, list):
            self._backlog.add_bytes(_LISTED_NUMBER_BYTES * len(value))
            return [self._read_count(item) for item in value]
        if not isinstance(value, Tensor):
            return value
        if not value.is_cpu:
            self._models.describe_once()
        reading: Reading = self._phases.timeline.read(_own_copy, value)
        return reading

    @dynamo_skip_recursive
    def leave(self, counts: UserStepCounts | None, completed: bool) -> None:
        with self._errors.guard("capture"):
            if completed:
                self._boundary.end_block(counts)
            else:
                self._boundary.abort_block()


def _own_copy(values: Any) -> Any:
    """An array may lie in pinned memory, which only the timeline may keep."""
    return values.copy() if hasattr(values, "copy") else values
