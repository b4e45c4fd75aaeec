"""The course of a job: its MFU and loss over time, how much the MFU varies, and where it drops."""

import math
from dataclasses import dataclass
from itertools import groupby, pairwise
from operator import attrgetter
from statistics import quantiles, stdev

import numpy as np
from numpy.typing import NDArray

from ..core.run_record import COUNTERS
from .launches import Launch
from .rank_history import Tally, added
from .shares import mfu_of, time_shares

MAX_STRETCHES = 240
DROP_RATIO = 0.8  # of the usual pace
LEAST_DROP_SECONDS, LEAST_DROP_SHARE = 2.0, 0.002  # that are lost
LEAST_BATCHES, MOST_BATCHES = 3, 10


@dataclass(frozen=True)
class Stretch:
    """Some seconds of one launch, summed over its ranks."""

    launch: int
    began: float
    ended: float
    seconds: float  # of training
    tally: Tally
    is_warm_up: bool
    training: int  # its number in the process
    loss: float | None  # the mean of the ranks' rows, so NaN if any was not finite


@dataclass(frozen=True)
class Drop:
    """A time in which training was much slower than usual."""

    began: float
    ended: float
    lost_seconds: float
    part: str  # whose time grew most


def _losses(launch: Launch, ends: NDArray[np.float64]) -> list[float | None]:
    """For the stretches that end at those counts of steps."""
    steps, losses = np.concatenate([rank.losses for rank in launch.ranks.values()]).T
    places = np.searchsorted(ends[:-1], steps)
    sums, counts = np.bincount(places, losses, len(ends)).tolist(), np.bincount(places, None, len(ends)).tolist()
    return [total / count if count else None for total, count in zip(sums, counts, strict=True)]


def _stretches(launch: Launch, number: int, most: int) -> list[Stretch]:
    """They end where the first rank has a row. The other ranks' totals are interpolated to those times."""
    first = launch.first
    own = first.points()
    steady_from = len(own) - 1 if first.warm_up is None else int(first.warm_up.steps > 0)
    picked = np.linspace(steady_from, len(own) - 1, min(most + 1, len(own) - steady_from)).round().astype(int)
    own = own[np.unique([0, *picked])]
    times, sums = own[:, 0], own[:, 1:].copy()
    rated = [rank for rank in launch.ranks.values() if rank.is_rated] or [first]
    sums *= first in rated
    trainings = own[:, 1 + COUNTERS.index("new_trainings")].astype(int).tolist()
    for points in (rank.points() for rank in rated if rank is not first):
        sums[1:] += np.column_stack([np.interp(times[1:], points[:, 0], column) for column in points[:, 1:].T])
    grown, seconds = np.diff(sums, axis=0).clip(0), np.diff(own[:, 1 + COUNTERS.index("seconds")]).tolist()
    stretches, losses = [], _losses(launch, own[1:, 1 + COUNTERS.index("steps")])
    for index, (began, ended) in enumerate(pairwise(times.tolist())):
        tally = dict(zip(COUNTERS, grown[index].tolist(), strict=True))
        is_warm_up = (not index and steady_from > 0) or trainings[index] != trainings[index + 1]
        if seconds[index] > 0 and tally["seconds"] > 0:
            training, loss = trainings[index + 1], losses[index]
            stretches.append(Stretch(number, began, ended, seconds[index], tally, is_warm_up, training, loss))
    return stretches


def stretches_of(launches: list[Launch]) -> list[Stretch]:
    whole = sum(launch.seconds for launch in launches) or 1
    most = [max(1, round(MAX_STRETCHES * launch.seconds / whole)) for launch in launches]
    return [each for number, launch in enumerate(launches) for each in _stretches(launch, number, most[number])]


def steps_per_second(tally: Tally) -> float:
    return tally["steps"] / tally["seconds"]


def _paces(tallies: list[Tally]) -> list[float]:
    """MFU, or where that is not always known, steps a second."""
    rates = [rate for tally in tallies if (rate := mfu_of(tally)) is not None]
    return rates if len(rates) == len(tallies) else list(map(steps_per_second, tallies))


def relative_error(stretches: list[Stretch]) -> float | None:
    """The standard error of the steady pace, over that pace. Neighbours are alike, so they are taken in batches."""
    steady = [each.tally for each in stretches if not each.is_warm_up]
    if (count := min(MOST_BATCHES, len(steady))) < LEAST_BATCHES:
        return None
    batches = [added(*steady[len(steady) * n // count : len(steady) * (n + 1) // count]) for n in range(count)]
    paces = _paces(batches)
    return stdev(paces) / math.sqrt(count) / (sum(paces) / count) if any(paces) else None


def drops_of(stretches: list[Stretch]) -> list[Drop]:
    """Each training of a process has a usual pace of its own."""
    steady = sorted((each for each in stretches if not each.is_warm_up), key=attrgetter("training"))
    return [drop for _, own in groupby(steady, attrgetter("training")) for drop in _drops(list(own))]


def _drops(steady: list[Stretch]) -> list[Drop]:
    """The usual pace is that of the best quarter, so that a drop may last for most of the run."""
    if len(steady) < LEAST_BATCHES:
        return []
    paces = _paces([each.tally for each in steady])
    usual, whole = quantiles(paces, n=4, method="inclusive")[-1], sum(each.seconds for each in steady)
    healthy = added(*(each.tally for each, pace in zip(steady, paces, strict=True) if pace >= DROP_RATIO * usual))
    usual_shares, drops = time_shares(healthy, healthy), []
    runs = groupby(zip(steady, paces, strict=True), lambda each: (each[0].launch, each[1] < DROP_RATIO * usual))
    for slow in (list(run) for (_, is_slow), run in runs if is_slow):
        lost = sum(each.seconds * (1 - pace / usual) for each, pace in slow)
        if lost >= max(LEAST_DROP_SECONDS, LEAST_DROP_SHARE * whole):
            tally, kept = added(*(each.tally for each, _ in slow)), 1 - lost / sum(each.seconds for each, _ in slow)
            gains = {
                part: share - kept * usual_shares.get(part, 0) for part, share in time_shares(tally, tally).items()
            }
            drops.append(Drop(slow[0][0].began, slow[-1][0].ended, lost, max(gains, key=gains.__getitem__)))
    return drops


def slow_until(stretches: list[Stretch], began: float, ended: float, lost_ratio: float) -> float:
    """A rank notices a recovery some time after it. This is when the pace came halfway back."""
    during = [each for each in stretches if each.began < ended and began < each.ended and not each.is_warm_up]
    if len(during) < LEAST_BATCHES:
        return ended
    paces = _paces([each.tally for each in during])
    slow = quantiles(paces, n=4, method="inclusive")[0]
    halfway = slow * (1 + 1 / max(0.01, 1 - lost_ratio)) / 2
    return min(ended, max(each.ended for each, pace in zip(during, paces, strict=True) if pace <= max(slow, halfway)))
