"""What a rank knows of how it ended. It goes to a port, so it never holds an exception's message."""

from typing import TypedDict

from .memory import OutOfMemory


class Ending(TypedDict, total=False):
    """A key is left out if it is unknown, or does not apply."""

    exit_code: int  # negative for a signal
    step: int  # that was under way
    phase: str
    location: str  # the innermost line of the user's own code
    library_location: str  # inside that, the innermost line of a library
    signal: str  # a request to stop, which the program had received shortly before
    lost_peer: bool  # its error is that of a collective which another rank did not complete
    memory: OutOfMemory
