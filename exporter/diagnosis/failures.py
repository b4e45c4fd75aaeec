"""What an exit tells of a rank's end: the error that began it, its line and its phase."""

import os
import re
from collections.abc import Iterator
from itertools import islice

import torch

from ..core.ending import PEER_GONE, PEER_LATE, Ending
from ..runtime.exit import Exit
from .stacks import error_and_line, locations_in, own_location_in

MAX_CHAIN, MAX_MESSAGE_LETTERS = 16, 300
# The functions of torch that tell a phase. Backward and a loader can call a model, and an optimizer both of those.
_PHASES = {
    "torch.autograd.backward": "backward",
    "torch.utils.data.dataloader.__next__": "data",
    "torch.serialization.save": "checkpoint",
    "torch.nn.modules.module._call_impl": "forward",
    "torch.optim.optimizer.wrapper": "optimizer",
}


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    while error is not None:
        yield error
        error = error.__cause__ or error.__context__


def _lost_peer(error: BaseException) -> str | None:
    """Gloo's errors have no class of their own, but they begin with the file of its transport that raised them.

    NCCL's class also covers a rank's own troubles, such as a lack of memory, so only the words can tell.
    """
    text = str(error).lower() if isinstance(error, RuntimeError) else ""
    is_of_gloo = "gloo/transport" in text
    if not (is_of_gloo or isinstance(error, getattr(torch.distributed, "DistError", ()))):
        return None
    if re.search("timed? ?out", text):
        return PEER_LATE
    return (
        PEER_GONE
        if is_of_gloo or re.search("remote|connection|aborted|socket|broken pipe|failed to recv", text)
        else None
    )


def _is_from_a_worker(exit: Exit) -> bool:
    return bool(exit.lines) and exit.lines[-1][0].f_code.co_name == "reraise"


def message_of(exit: Exit) -> str | None:
    """One line of it. That of a loader's worker ends a traceback."""
    error = exit.error
    if error is None or (isinstance(error, SystemExit) and not isinstance(error.code, str)):
        return None
    lines = (str(error.args[0]) if _is_from_a_worker(exit) and error.args else str(error)).strip().splitlines() or [""]
    line = lines[-1].partition(": ")[2] if _is_from_a_worker(exit) else lines[0]
    return line[:MAX_MESSAGE_LETTERS] + "..." * (len(line) > MAX_MESSAGE_LETTERS) or None


def ending_of(exit: Exit, names_lines: bool) -> Ending:
    ending = Ending() if exit.code is None else Ending(exit_code=exit.code)
    if exit.failure is None:
        return ending
    calls = {f"{frame.f_globals.get('__name__')}.{frame.f_code.co_name}" for frame, _ in exit.lines}
    if phase := next((phase for function, phase in _PHASES.items() if function in calls), None):
        ending["phase"] = phase
    own, library = locations_in(exit.lines) if names_lines else (None, None)
    if names_lines and exit.error is not None and exit.error.args and _is_from_a_worker(exit):
        own, library = (found, None) if (found := own_location_in(str(exit.error.args[0]))) else (own, library)
    if own:
        ending["location"] = own
    if library:
        ending["library_location"] = library
    handler, launcher = locations_in(exit.exit_lines) if names_lines else (None, None)
    if handler and not launcher:
        ending["exit_location"] = handler
    is_of_kernel = isinstance(exit.error, RuntimeError) and str(exit.error).startswith(("CUDA error", "HIP error"))
    if is_of_kernel and os.environ.get("CUDA_LAUNCH_BLOCKING") != "1":
        ending["is_reported_late"] = True
    chain = list(islice(_chain(exit.error), MAX_CHAIN))
    if lost := next(filter(None, map(_lost_peer, reversed(chain))), None):
        ending["lost_peer"] = lost
        if not _lost_peer(chain[-1]):
            ending["handling"] = error_and_line(chain[-1], names_lines)
    return ending
