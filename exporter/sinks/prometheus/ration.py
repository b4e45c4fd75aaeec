"""Keeping the serving thread within a share of the time, whatever its clients do. While it runs, training cannot."""

from time import monotonic, thread_time

SHARE = 0.02
SAVED_SECONDS = 0.05  # of CPU time that it may save up, so that scrapers which come together do not wait
# A collection of the program's whole heap can fall on this thread, and must not silence the port for long.
MAX_REST_SECONDS = 2.0


class CpuRation:
    """The CPU time that the thread which makes it may still use."""

    def __init__(self) -> None:
        self._left_seconds = SAVED_SECONDS
        self._used_seconds = thread_time()
        self._asked_at = monotonic()

    def rest_seconds(self) -> float:
        """How long it must now rest, for what it has used since it last asked."""
        now, used_seconds = monotonic(), thread_time()
        earned = min(SAVED_SECONDS, self._left_seconds + SHARE * (now - self._asked_at))
        self._left_seconds = max(earned - (used_seconds - self._used_seconds), -SHARE * MAX_REST_SECONDS)
        self._asked_at, self._used_seconds = now, used_seconds
        return max(0.0, -self._left_seconds / SHARE)
