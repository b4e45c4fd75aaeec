"""What a rank knows of how it ended. It goes to a port, so it never holds an exception's message."""

from typing import TypedDict

from .memory import OutOfMemory
from .stall import Stall

KILLED = "killed"  # the failure of a rank that left without a word
PEER_GONE, PEER_LATE = "gone", "late"


class BriefVerdict(TypedDict):
    """As much of the job's verdict as the metrics carry."""

    kind: str
    culprits: list[int]  # the first few. It is empty if the evidence singles out nobody
    location: str | None


class Ending(TypedDict, total=False):
    """A key is left out if it is unknown, or does not apply."""

    exit_code: int  # negative for a signal
    is_block: bool  # of `exporter.run()`, which has no exit code
    step: int  # that was under way
    phase: str
    location: str  # the innermost line of the user's own code
    library_location: str  # inside that, the innermost line of a library
    exit_location: str  # at which the user's own handler of the error exited
    signal: str  # a request to stop, which the program had received shortly before
    lost_peer: str  # if its error is that of a collective: whether the other rank was gone or late
    handling: str  # with `lost_peer`: an earlier exception that it had caught, or was cleaning up after
    is_reported_late: bool  # its error is a kernel's, which comes out at some later line
    order: int  # among the failures that the job's store has heard of, which needs no clock
    stall: Stall  # that it was in
    memory: OutOfMemory
