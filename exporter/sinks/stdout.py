"""Lines on rank 0's standard output."""

import sys

from ..runtime.stderr import unwritten_text_dropped
from .interface import Sink, Source
from .logger import PREFIX, LoggerSink


class StdoutSink(LoggerSink):
    component = "stdout"

    def write(self, values: dict[str, float], step: int) -> bool:
        if self.source.identify().rank == 0:
            figures = " ".join(f"{name.removeprefix(PREFIX)}={value:.4g}" for name, value in values.items())
            with unwritten_text_dropped("stdout"):
                sys.stdout.write(f"mfu-exporter: step={step} {figures}\n")
        return True


def create(source: Source) -> Sink | None:
    return StdoutSink.if_wanted(source)
