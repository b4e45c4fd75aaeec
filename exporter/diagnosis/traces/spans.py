"""Stretches of time as sorted, disjoint (start, end) pairs."""

from bisect import bisect_right
from collections.abc import Iterable
from operator import itemgetter

Span = tuple[float, float]
MICROSECOND = 1e-6  # the unit of a trace's times


def union(spans: Iterable[Span]) -> list[Span]:
    merged: list[Span] = []
    for start, end in sorted(spans):
        if not merged or start > merged[-1][1]:
            merged.append((start, end))
        elif end > merged[-1][1]:
            merged[-1] = merged[-1][0], end
    return merged


def length(spans: Iterable[Span]) -> float:
    return sum(end - start for start, end in spans)


def without(spans: Iterable[Span], removed: list[Span]) -> list[Span]:
    """`removed` is a union."""
    left: list[Span] = []
    for start, end in spans:
        index = bisect_right(removed, start, key=itemgetter(1))
        while index < len(removed) and removed[index][0] < end:
            if removed[index][0] > start:
                left.append((start, removed[index][0]))
            start, index = removed[index][1], index + 1
        if start < end:
            left.append((start, end))
    return left
