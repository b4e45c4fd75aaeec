"""`mfu-exporter run`."""

import json
import os
import signal
import sys
from pathlib import Path
from typing import Annotated

import typer

from ..runtime.errors import ErrorReporter
from ..runtime.identity import release_descendants
from ..settings import read_settings


def run(
    command: Annotated[list[str], typer.Argument(help="A Python script or any command, with its arguments.")],
    port: Annotated[int | None, typer.Option(help="The port to serve on.")] = None,
    name: Annotated[str | None, typer.Option("--run", help="The name of the run.")] = None,
    as_json: Annotated[
        bool, typer.Option("--json", help="First print the command as JSON, on standard error.")
    ] = False,
) -> None:
    """Run a training program with the agent in it, and no change to its code.

    The agent starts in each Python process that creates an optimizer. MFU_EXPORTER_* variables set its options.

    Example: mfu-exporter run -- torchrun --nproc-per-node 8 train.py
    """
    given = {"port": port, "run": name}
    read_settings(given, ErrorReporter())
    variables = {f"MFU_EXPORTER_{option.upper()}": str(value) for option, value in given.items() if value is not None}
    paths = (str(Path(__file__).parents[1] / "autostart" / "bootstrap"), os.environ.get("PYTHONPATH"))
    variables["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    if command[0].endswith(".py"):
        command = [sys.executable, *command]
    if as_json:
        print(json.dumps({"command": command, "environment": variables}), file=sys.stderr, flush=True)
    if hasattr(signal, "SIGPIPE"):
        signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, and the program would inherit that
    release_descendants()  # whoever started this command, the program is to be measured
    try:
        # The program takes this process's place, so signals and the exit code need no passing on.
        os.execvpe(command[0], command, {**os.environ, **variables})
    except OSError as error:
        raise ValueError(f"cannot run {command[0]}: {error.strerror}") from error
