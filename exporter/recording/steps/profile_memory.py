"""Keeping a profile within its memory. Torch does not say how much it has recorded, so growth stands for that."""

from ...runtime import memory
from ...runtime.identity import ranks_on_this_host

MAX_PEAK_BYTES = 2**29  # by which a profile may grow the process, which it does most as it stops
LEAST_PEAK_BYTES = 2**25  # that is worth taking one for
FREE_SHARE = 0.5  # of the free memory, that the profiles of a host's ranks may take together
PEAK_FACTOR = 10  # the peak over what was recorded, with a margin; benchmarks/profile_peak.py measures it
ACTIVATION_MARGIN = 1.25  # for what a forward frees again before it returns


def _own_part_of_free_bytes() -> float:
    return FREE_SHARE * memory.free_bytes() / (ranks_on_this_host() or 1)


def has_room() -> bool:
    return _own_part_of_free_bytes() >= LEAST_PEAK_BYTES


class ProfileMemory:
    """What a recording that begins now may add to the process."""

    def __init__(self, bytes_after_forward: int) -> None:
        """`bytes_after_forward` is the process's size with a forward's activations, where it holds those."""
        memory.trim_heap()
        resident = memory.resident_bytes()
        free = _own_part_of_free_bytes()
        activations = ACTIVATION_MARGIN * max(0, bytes_after_forward - resident)
        self._most_bytes = resident + min(MAX_PEAK_BYTES, free) / PEAK_FACTOR
        self._most_bytes_in_step = min(self._most_bytes + activations, resident + free / PEAK_FACTOR)

    def is_spent(self, in_step: bool) -> bool:
        most_bytes = self._most_bytes_in_step if in_step else self._most_bytes
        if memory.resident_bytes() <= most_bytes:
            return False
        memory.trim_heap()
        return memory.resident_bytes() > most_bytes
