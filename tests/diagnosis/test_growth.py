"""Which courses of memory are steady growth."""

import math
import random

import pytest

from exporter.diagnosis.growth import Point, Series

MIB, GIB = 2**20, 2**30


def rises(course, steps=3000, batch=lambda step: 0):
    """What is found at every seventh step."""
    series = Series()
    for step in range(1, steps + 1):
        series.add(Point(int(10 * GIB + course(step)), step, step / 10, batch(step)))
        if step % 7 == 0:
            yield step, series.rise()


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("noise", [0, 20 * MIB, GIB])
def test_a_leak_has_its_rate_among_batches_of_any_size(seed, noise):
    draw = random.Random(seed)
    rate = draw.uniform(1, 50) * MIB
    late = [rise for step, rise in rises(lambda step: rate * step + noise * draw.random()) if step > 2000]
    assert [rise.bytes_per_step for rise in late] == pytest.approx([rate] * len(late), rel=0.1)


@pytest.mark.parametrize(
    "course",
    [lambda step: step // 100 * 100 * MIB, lambda step: step * MIB + 20 * GIB * (step > 2500)],
    ids=["once an epoch", "beside a jump"],
)
def test_an_uneven_leak_has_its_mean_rate(course):
    *_, (_, rise) = rises(course)
    assert rise.bytes_per_step == pytest.approx(MIB, rel=0.15)


@pytest.mark.parametrize("seed", range(5))
def test_noise_and_jumps_are_never_growth(seed):
    draw = random.Random(seed)
    jumps = draw.sample(range(3000), 3)
    assert not any(rise for _, rise in rises(lambda step: GIB * (draw.random() + sum(step > at for at in jumps))))


@pytest.mark.parametrize(
    ("course", "ended"),
    [
        (lambda step: min(step, 500) * 4 * MIB, 700),
        (lambda step: step % 200 * 4 * MIB, 300),
        (lambda step: GIB * (1 - math.exp(-step / 20)), 60),
    ],
    ids=["a cache", "workers that restart", "a warm-up"],
)
def test_growth_that_has_ended_or_only_repeats_is_none(course, ended):
    assert not any(rise for step, rise in rises(course) if step > ended)


def test_batches_that_are_sorted_by_length_are_no_leak():
    assert not any(rise for _, rise in rises(lambda step: step * MIB, batch=lambda step: step))
