"""The context managers behind `exporter.step()` and `exporter.phase()`."""

import math
from collections.abc import Iterable
from numbers import Real
from typing import Any

from torch import Tensor

from ...adapters.interface import InPhase
from ...core.phases import PHASES
from ...core.records import Reading
from ...runtime.errors import ErrorReporter
from ...runtime.signals import raise_if_from_signal_handler
from ...torch_compat.private_api import dynamo_skip_recursive
from ..recorder import Recorder


def _amount(value: Any) -> Any:
    if isinstance(value, Tensor):
        return value  # its values are checked when they have arrived
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 <= float(value) < math.inf:
        raise ValueError
    return float(value)


def _checked(name: str, value: Any, errors: ErrorReporter) -> Any:
    """A bad argument becomes an unknown amount, so that the step is still timed."""
    try:
        if value is None or name != "seq_lens" or isinstance(value, Tensor):
            return None if value is None else _amount(value)
        if not isinstance(value, Iterable) or isinstance(value, str | bytes | dict):
            raise ValueError
        return [_amount(length) for length in value]
    except Exception as error:
        raise_if_from_signal_handler(error)
        expected = "a list of lengths" if name == "seq_lens" else "a number"
        errors.warn(f"step {name}", f"{name} of exporter.step() is ignored: it must be {expected}, and not negative")
        return Reading()


class StepBlock:
    """What `exporter.step()` returns."""

    @dynamo_skip_recursive
    def __init__(self, recorder: Recorder, errors: ErrorReporter, seq_lens: Any, tokens: Any, flops: Any) -> None:
        self._recorder = recorder
        self._arguments = [
            _checked(*pair, errors) for pair in (("seq_lens", seq_lens), ("tokens", tokens), ("flops", flops))
        ]

    @dynamo_skip_recursive
    def __enter__(self) -> None:
        self._began, self._counts = self._recorder.marked_steps.enter(*self._arguments)

    @dynamo_skip_recursive
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._began:
            self._recorder.marked_steps.leave(self._counts, kind is None)


class PhaseBlock:
    """What `exporter.phase()` returns."""

    @dynamo_skip_recursive
    def __init__(self, recorder: Recorder, errors: ErrorReporter, name: object) -> None:
        self._recorder = recorder
        self._name = name if isinstance(name, str) and name in PHASES else None
        if self._name is None:
            shown = repr(name) if isinstance(name, str) else f"<{type(name).__name__}>"
            errors.warn("phase", f"exporter.phase({shown}) is ignored: the phases are {', '.join(PHASES)}")

    @dynamo_skip_recursive
    def __enter__(self) -> None:
        self._token = None if self._name is None else self._recorder.enter_phase(InPhase(self._name))

    @dynamo_skip_recursive
    def __exit__(self, kind: object, error: object, traceback: object) -> None:
        if self._token is not None:
            self._recorder.leave_phase(self._token)
