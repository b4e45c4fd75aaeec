"""The lengths of the real documents in a padded or packed batch."""

from array import array
from typing import Any

import numpy as np

from ..core.records import SequenceLengths


def lengths_of_text(rows: int, width: int, mask: Any, positions: Any = None, bounds: Any = None) -> SequenceLengths:
    real, as_run = document_lengths(rows, width, mask, positions, bounds)
    return SequenceLengths(array("i", real), array("i", as_run))


def lengths_of_patches(grid: Any) -> SequenceLengths:
    """From the (frames, height, width) of each image or video. Each frame attends only to itself."""
    patches = array("i", [height * width for frames, height, width in grid.tolist() for _ in range(frames)])
    return SequenceLengths(patches, patches)


def document_lengths(rows: int, width: int, mask: Any, positions: Any, bounds: Any) -> tuple[list[int], list[int]]:
    """(real lengths, lengths as the device runs them), from those of three arrays that are not None.

    `mask` is 0 for padding and may number the documents, `positions` restart with each, and `bounds` are their
    cumulative lengths.
    """
    if positions is None and bounds is None and mask is not None:
        sums = np.add.reduce(mask, 1).tolist()
        if sum(sums) == np.count_nonzero(mask):  # all zeros and ones, so each row is one document
            return [int(length) for length in sums if length], [width] * rows

    segments = np.ones((rows, width), dtype=bool) if mask is None else np.asarray(mask).reshape(rows, width)
    real = segments != 0
    starts = np.zeros((rows, width), dtype=bool)
    if positions is not None:
        places = np.broadcast_to(np.asarray(positions), (rows, width))
        starts[:, 1:] = (places[:, 1:] < places[:, :-1]) | (places[:, 1:] == 0)
        if mask is None:
            # Collators pad packed rows with position 0, and a last document of one token trains nothing.
            real &= np.logical_or.accumulate(places[:, ::-1] != 0, axis=1)[:, ::-1] | ~places.any(1, keepdims=True)
    if bounds is not None:
        offsets = np.asarray(bounds, dtype=np.int64)
        starts.ravel()[offsets[offsets < rows * width]] = True
        real.ravel()[offsets.max() :] = False

    # With padding taken out, a document starts wherever the row or the segment id changes.
    slots = np.flatnonzero(real)
    first = starts.ravel()[slots]
    first[:1] = True
    for key in (slots // width, segments.ravel()[slots]):
        first[1:] |= key[1:] != key[:-1]
    lengths = np.diff(np.append(np.flatnonzero(first), len(slots))).tolist()
    if len(lengths) <= real.any(axis=1).sum():
        return lengths, [width] * rows
    return lengths, lengths + [int(unused) for unused in width - real.sum(axis=1) if unused]


def as_keep_mask(mask: Any) -> Any:
    """A mask of unknown polarity as one that marks tokens; None if it is no padding mask at all."""
    marked = np.asarray(mask) != 0
    if (marked[:, 1:] != marked[:, :-1]).sum(axis=1).max() > 1:
        return None
    full, empty = marked.all(axis=1).any(), (~marked).all(axis=1).any()
    # The longest row is usually all tokens. Failing that, padding is usually on the right.
    return marked if (full if full != empty else marked[:, 0].any()) else ~marked
