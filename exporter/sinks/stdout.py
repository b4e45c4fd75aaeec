"""Lines on rank 0's standard output."""

import os
import sys

from ..core.snapshot import Snapshot
from ..runtime.stderr import unwritten_text_dropped
from .interface import Sink, Source
from .logger import PREFIX, LoggerSink


class StdoutSink(LoggerSink):
    component = "stdout"

    def write(self, values: dict[str, float], snapshot: Snapshot) -> bool:
        if self.source.identify().rank == 0:
            figures = " ".join(f"{name.removeprefix(PREFIX)}={value:.4g}" for name, value in values.items())
            line = f"mfu-exporter: step={snapshot.step_number} {figures}\n"
            stream = sys.stdout
            if stream is sys.__stdout__ and stream is not None:
                # Past its buffer, whose lock Python needs in order to exit, in case nobody reads the pipe.
                os.write(stream.fileno(), line.encode())
            elif stream is not None:
                with unwritten_text_dropped("stdout"):
                    stream.write(line)
        return True


def create(source: Source) -> Sink | None:
    return StdoutSink.if_wanted(source)
