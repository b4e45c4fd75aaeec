"""The boundary that keeps the agent's troubles out of the training run."""

import logging
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

from .signals import raise_if_from_signal_handler
from .stderr import unwritten_text_dropped

MAX_ERRORS_SAID = 50
log = logging.getLogger("exporter")


def log_warning(message: str) -> None:
    # Through logging, since `-W error` would turn a Python warning into an exception in training.
    with unwritten_text_dropped():
        log.warning("mfu-exporter: %s", message)


class ErrorReporter:
    """Counts errors by component, and says each thing once."""

    def __init__(self) -> None:
        self.counts: dict[str, int] = {}
        self._said: set[str] = set()
        self._errors_said = 0

    def warn(self, topic: str, message: str) -> None:
        if topic not in self._said:
            self._said.add(topic)
            log_warning(message)

    def report(self, component: str, error: BaseException) -> None:
        """Two errors are the same if they have one class and were raised at one place."""
        raise_if_from_signal_handler(error)
        self.counts[component] = self.counts.get(component, 0) + 1
        places = [f"{frame.f_code.co_filename}:{line}" for frame, line in traceback.walk_tb(error.__traceback__)]
        topic = f"error {component} {type(error).__name__} {places[:1]} {places[-1:]}"
        if topic not in self._said and self._errors_said < MAX_ERRORS_SAID:
            self._errors_said += 1
            log.debug("mfu-exporter: error in %s", component, exc_info=error)
            self.warn(topic, f"error in {component}, training goes on: {error!r}")

    @contextmanager
    def guard(self, component: str) -> Iterator[None]:
        """Code that runs on every step uses a plain `try` with `report` instead, which is free."""
        try:
            yield
        except Exception as error:
            self.report(component, error)
