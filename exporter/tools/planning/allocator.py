"""Whether torch's caching allocator finds room for some tensors, with its default settings.

It asks the driver for segments, and cuts them into blocks. A segment goes back only if all of it is free, so the gaps
between tensors that live long can make a job fail well before its tensors fill the device.
"""

import math
from bisect import bisect_left, insort
from dataclasses import dataclass

MIB = 2**20
LEAST_BLOCK, LARGEST_SMALL_BLOCK = 512, MIB  # small blocks have segments of their own
SMALL_SEGMENT, MEDIUM_SEGMENT, LEAST_LARGE_BLOCK, SEGMENT_ROUNDING = 2 * MIB, 20 * MIB, 10 * MIB, 2 * MIB


class OutOfRoomError(Exception):
    """A tensor does not fit."""


@dataclass(slots=True, eq=False)
class Block:
    """A stretch of a segment."""

    address: int
    size: int
    is_small: bool
    is_free: bool = False
    before: "Block | None" = None
    after: "Block | None" = None


def _rounded_up(size: float, unit: int) -> int:
    return max(1, math.ceil(size / unit)) * unit


def _segment_for(size: int) -> int:
    if size <= LARGEST_SMALL_BLOCK:
        return SMALL_SEGMENT
    return MEDIUM_SEGMENT if size < LEAST_LARGE_BLOCK else _rounded_up(size, SEGMENT_ROUNDING)


class Allocator:
    """Of one stream."""

    def __init__(self, room_bytes: int) -> None:
        self.reserved_bytes = 0
        self._room_bytes = room_bytes
        self._next_address = 0
        self._free: dict[bool, list[tuple[int, int, Block]]] = {True: [], False: []}  # by whether they are small

    def take(self, size_bytes: float) -> Block:
        """The smallest free block that is large enough, or else a new segment. Raises OutOfRoomError."""
        size = _rounded_up(size_bytes, LEAST_BLOCK)
        is_small = size <= LARGEST_SMALL_BLOCK
        pool = self._free[is_small]
        place = bisect_left(pool, (size, -1))
        block = pool.pop(place)[2] if place < len(pool) else self._new_segment(_segment_for(size), is_small)
        block.is_free = False
        if block.size - size >= (LEAST_BLOCK if is_small else LARGEST_SMALL_BLOCK + 1):
            rest = Block(block.address + size, block.size - size, is_small, before=block, after=block.after)
            if block.after is not None:
                block.after.before = rest
            block.size, block.after = size, rest
            self._list(rest)
        return block

    def free(self, block: Block) -> None:
        if (after := block.after) is not None and after.is_free:
            self._unlist(after)
            _join(block, after)
        if (before := block.before) is not None and before.is_free:
            self._unlist(before)
            _join(before, block)
            block = before
        self._list(block)

    def _list(self, block: Block) -> None:
        block.is_free = True
        insort(self._free[block.is_small], (block.size, block.address, block))

    def _unlist(self, block: Block) -> None:
        pool = self._free[block.is_small]
        del pool[bisect_left(pool, (block.size, block.address))]

    def _new_segment(self, size: int, is_small: bool) -> Block:
        if self.reserved_bytes + size > self._room_bytes:
            for _, _, block in [*self._free[True], *self._free[False]]:
                if block.before is None and block.after is None:
                    self._unlist(block)
                    self.reserved_bytes -= block.size
        if self.reserved_bytes + size > self._room_bytes:
            raise OutOfRoomError
        self.reserved_bytes += size
        self._next_address += size
        return Block(self._next_address - size, size, is_small)


def _join(first: Block, second: Block) -> None:
    first.size += second.size
    first.after = second.after
    if second.after is not None:
        second.after.before = first
