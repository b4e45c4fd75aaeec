import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.recording.timing.sampling import ALWAYS_TIMED_STEPS, FULL_COST_FACTOR, Sampler

STEPS = 3**7
shares = st.floats(1e-5, 0.5)


def timed_steps(*costs):
    """For each detail, the steps in which it is on, where it costs this share of a step."""
    sampler, steps = Sampler(), [set(), set(), set()]
    for step in range(1, ALWAYS_TIMED_STEPS + STEPS):
        for detail, cost in zip((sampler.compute, sampler.waits, sampler.loss), costs, strict=True):
            if detail.on:
                detail.charge(cost / FULL_COST_FACTOR)
        sampler.plan(step, 1.0)
        for detail, own in zip((sampler.compute, sampler.waits, sampler.loss), steps, strict=True):
            if detail.on and step >= ALWAYS_TIMED_STEPS:
                own.add(step)
    return steps


@given(shares, shares, shares)
def test_details_stay_within_a_hundredth_of_the_time_and_none_is_starved(compute, waits, loss):
    steps = timed_steps(compute, waits, loss)
    spent = sum(len(own) * cost for own, cost in zip(steps, (compute, waits, loss), strict=True))
    assert spent <= 0.01 * STEPS * (1 + 1e-9)
    assert all(steps)


@pytest.mark.parametrize("costs", [(0.009, 0.0, 0.0005), (0.003, 0.003, 0.003)])
def test_what_fits_the_budget_is_in_every_step(costs):
    assert [len(own) for own in timed_steps(*costs)] == [STEPS] * 3


def test_costly_waits_leave_cheap_phases_in_every_step():
    compute, waits, _ = timed_steps(0.002, 0.14, 0.0001)
    assert (len(compute), len(waits)) == (STEPS, STEPS // 81)


@given(shares, shares)
def test_a_rank_that_samples_less_often_picks_from_the_same_steps(one, other):
    assert timed_steps(0, max(one, other), 0)[1] <= timed_steps(0, min(one, other), 0)[1]
