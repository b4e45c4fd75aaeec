"""What is made of a series of losses, and how it is said."""

import math

import pytest
from hypothesis import given
from hypothesis import strategies as st

from exporter.accounting.accountant import Accountant
from exporter.accounting.loss_judge import LossJudge
from exporter.core.divergence import divergence_advice, divergence_sentence, first_to_diverge
from exporter.flops.conventions import CONVENTIONS
from exporter.runtime.errors import ErrorReporter

NAN, INF = math.nan, math.inf


def judged(losses, dtype="bf16"):
    """The divergence after steps with these losses. None is one that was not read."""
    errors = ErrorReporter()
    judge = LossJudge(Accountant(CONVENTIONS["masked"], errors).totals, errors, lambda: [1])
    for step, loss in enumerate(losses, 1):
        if loss is not None and math.isfinite(loss):
            judge.add_good(step, loss, True, 0)
        elif loss is not None:
            judge.add_bad(step, loss, True, dtype)
    return judge.totals.numbers()["divergence"]


@given(st.lists(st.tuples(st.sampled_from([1.0, NAN, INF, -INF]), st.booleans()), max_size=30))
def test_whatever_was_left_unread_the_claim_is_true(steps):
    steps = [(loss, is_read or math.isfinite(loss)) for loss, is_read in steps]
    found = judged([loss if is_read else None for loss, is_read in steps])
    began = 1 + max((step for step, (loss, _) in enumerate(steps, 1) if math.isfinite(loss)), default=0)
    if found is not None:
        assert found["earliest_step"] <= began <= found["step"] < len(steps)
        assert found["value"] == str(steps[found["step"] - 1][0])


@given(st.lists(st.sampled_from([1.0, NAN, None]), max_size=30))
def test_a_loss_that_stays_bad_is_always_found_and_one_that_comes_back_never(before):
    assert judged([*before, *[NAN] * 32]) is not None
    assert judged([*before, 1.0]) is None
    assert judged([*before, 1.0, NAN]) is None


def test_two_bad_samples_far_apart_are_not_yet_a_divergence():
    assert judged([1.0, NAN, None, None, NAN]) is None


def test_a_loss_that_keeps_coming_back_is_said_a_few_times(said):
    assert judged([1.0, NAN, NAN] * 100) is None
    assert len(said()) == 3


@pytest.mark.parametrize(
    ("losses", "sentence"),
    [
        ([5.0, 4.612, NAN, NAN], "NaN on rank 1 since step 3; the last good value was 4.61, at step 2"),
        ([-INF, -INF], "-inf on rank 1 since step 1"),
        ([2.0, INF, NAN], "not finite (inf, then NaN) on rank 1 since step 2; the last good value was 2, at step 1"),
        (
            [2.0, None, None, NAN, NAN],
            "NaN on rank 1 since somewhere between step 2 and 4; the last good value that was read was 2, at step 1",
        ),
    ],
)
def test_the_sentence(losses, sentence):
    assert divergence_sentence(judged(losses), [1]) == f"the loss is {sentence}"


@pytest.mark.parametrize(
    ("before", "dtype", "advice"),
    [
        ([], "bf16", "learning rate is not the cause"),
        ([3.0, 2.0, 2.5, 2.2], "fp16", "try bf16"),
        ([3.0, 2.0, 2.5, 2.2], "bf16", "check that step's batch"),
        ([2.0, 2.0, 9.0, 80.0], "bf16", "risen from about 2:"),
        ([-3.0, -2.0, -2.5, -1.0], "bf16", "check that step's batch"),
    ],
)
def test_the_advice_fits_the_facts(before, dtype, advice):
    assert advice in divergence_advice(judged([*before, NAN, NAN], dtype))


def test_the_first_rank_is_named_only_where_the_others_are_ruled_out():
    early, late, vague = judged([1.0, NAN, NAN]), judged([1.0, 1.0, NAN, NAN]), judged([1.0, None, NAN, NAN])
    assert first_to_diverge({0: late, 1: early}) == [1]
    assert first_to_diverge({0: late, 1: early, 2: vague}) == [1, 2]
    assert first_to_diverge({}) == []
