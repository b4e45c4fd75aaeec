from itertools import accumulate

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from exporter.introspection.sequence_lengths import document_lengths

WIDTH = 40
packed_rows = st.lists(st.lists(st.integers(2, 10), min_size=1, max_size=4), min_size=1, max_size=4)


def padded(row, left=False):
    return [0] * (WIDTH - len(row)) + row if left else row + [0] * (WIDTH - len(row))


@given(st.lists(st.integers(0, WIDTH), min_size=1, max_size=5), st.booleans(), st.sampled_from([list, np.array]))
def test_padding_on_either_side(lengths, left, form):
    mask = form([padded([1] * length, left) for length in lengths])
    real = [length for length in lengths if length]
    assert document_lengths(len(lengths), WIDTH, mask, None, None) == (real, [WIDTH] * len(lengths))


@given(packed_rows, st.booleans())
def test_segment_ids_and_positions_agree(rows, left):
    segments = [padded([n + 1 for n, length in enumerate(row) for _ in range(length)], left) for row in rows]
    positions = [padded([place for length in row for place in range(length)], left) for row in rows]
    ones = [[min(value, 1) for value in row] for row in segments]
    for mask, places in [(segments, None), (ones, positions), *([] if left else [(None, positions)])]:
        real, as_run = document_lengths(len(rows), WIDTH, mask, places, None)
        assert real == [length for row in rows for length in row]
        assert sum(as_run) == len(rows) * WIDTH


@given(packed_rows, st.integers(0, 5))
def test_cumulative_lengths_padded_with_repeats(rows, repeats):
    bounds = [0, *accumulate(rows[0])]
    assert document_lengths(1, WIDTH, None, None, bounds + bounds[-1:] * repeats)[0] == rows[0]


def test_a_hole_in_a_mask_does_not_split_the_document():
    assert document_lengths(1, 5, np.array([[0, 1, 1, 0, 1]]), [[1, 0, 1, 1, 2]], None)[0] == [3]
