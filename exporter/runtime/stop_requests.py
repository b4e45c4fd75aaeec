"""The signals that ask a job to stop, as the program's own handlers get them. No handler is added or changed."""

import signal
import socket
from collections.abc import Callable
from contextlib import suppress
from time import monotonic

CLOSING_SECONDS = 600.0  # that a job may take to save and end
# A job may go on after these, as when they ask it to save. So they count only if it ends within these steps.
WARNINGS, WARNED_STEPS = ("SIGINT", "SIGUSR1", "SIGUSR2"), 2
_NAMES = {each.value: each.name for each in signal.Signals if each.name in ("SIGTERM", *WARNINGS)}


class StopRequests:
    """Python writes each handled signal's number to one file. This is that file, unless the program has its own."""

    def __init__(self, steps_ended: Callable[[], int]) -> None:
        self._steps_ended = steps_ended
        self._latest: tuple[str, float, int] | None = None
        self.socket, self._writer = socket.socketpair()
        self.socket.setblocking(False)
        self._writer.setblocking(False)
        self._is_set = False
        with suppress(ValueError):  # only the main thread may
            earlier = signal.set_wakeup_fd(self._writer.fileno(), warn_on_full_buffer=False)
            self._is_set = earlier == -1
            if not self._is_set:
                signal.set_wakeup_fd(earlier, warn_on_full_buffer=False)

    def read(self, _: object = None) -> None:
        """For whenever `socket` is readable."""
        with suppress(OSError):
            for name in filter(None, map(_NAMES.get, self.socket.recv(65536))):
                self._latest = name, monotonic(), self._steps_ended()

    def forget(self) -> None:
        self.read()
        self._latest = None

    def pending(self) -> str | None:
        """The name of the signal which a program that ends now is obeying, if there is one."""
        self.read()
        if self._latest is None:
            return None
        name, received_at, steps = self._latest
        has_gone_on = name in WARNINGS and self._steps_ended() > steps + WARNED_STEPS
        return None if has_gone_on or monotonic() - received_at > CLOSING_SECONDS else name

    def close(self) -> None:
        """If Python may still write to it, both ends stay open, or another file could get those bytes."""
        is_released = not self._is_set
        if self._is_set:
            with suppress(ValueError):
                current = signal.set_wakeup_fd(-1)
                is_released = current == self._writer.fileno()
                if not is_released:  # the program's, which may put this one back
                    signal.set_wakeup_fd(current, warn_on_full_buffer=False)
        self._is_set = False
        for each in (self.socket, self._writer):
            each.close() if is_released else each.detach()
