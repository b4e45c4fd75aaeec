"""The rows of a ledger sum to the whole, and agree with a timer of the job's own."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporter.accounting.phase_times import times_of
from exporter.core.ledger import COLLECTING, HIDDEN, Row, Sighting, folded, ledger_of, with_wasted_flops
from exporter.core.phases import PHASES
from exporter.core.records import Waits
from exporter.core.stall import AWAITING_DEVICE, AWAITING_RANKS, COMPILING, RUNNING
from exporter.diagnosis.ledger_findings import outside_finding
from exporter.diagnosis.rank_evidence import RankEvidence
from exporter.diagnosis.sampler import MAX_LOOKS, Look, thinned
from tests.support.planted_rows import disagreements

SECONDS = st.floats(0, 100).map(lambda seconds: round(seconds, 3))
ACTIVITIES = st.sampled_from([RUNNING, COMPILING, AWAITING_RANKS, AWAITING_DEVICE, COLLECTING, HIDDEN])
LINES = st.sampled_from([None, "a.py:1 f", "a.py:2 f", "a.py:3 <module>", "b.py:1 g"])
SIGHTINGS = st.dictionaries(st.builds(Sighting, st.sampled_from(PHASES), ACTIVITIES, LINES), SECONDS)
WAITS = st.none() | st.builds(Waits, *[SECONDS] * 6)


@settings(max_examples=150)
@given(st.fixed_dictionaries(dict.fromkeys(PHASES, SECONDS)), WAITS, SIGHTINGS, st.floats(0, 0.5), st.booleans())
def test_the_rows_sum_to_the_phases_whatever_the_samples_saw(phases, waits, sightings, padding, hides_waits):
    ledger = with_wasted_flops(folded(ledger_of(times_of(phases, waits), sightings), hides_waits), padding, 0.2)
    assert sum(ledger.values()) == pytest.approx(sum(phases.values()), abs=1e-6)
    assert all(seconds > 0 for seconds in ledger.values())


def other_work(seconds, seen, **more):
    sightings = {Sighting("other", RUNNING, line): each for line, each in seen.items()}
    sightings |= {Sighting("backward", activity, "a.py:9 train"): each for activity, each in more.items()}
    ledger = folded(ledger_of({"seconds": 100, "compute": 100 - seconds, "forward": 1}, sightings))
    return {row.location: each for row, each in ledger.items() if row.part == "other"}


def test_the_lines_of_a_function_are_one_row_unless_it_is_the_loop_or_two_are_large():
    assert other_work(10, {"a.py:1 f": 3, "a.py:2 f": 4, "a.py:3 f": 3}) == {"a.py:2 f": 10}
    assert other_work(20, {"a.py:1 f": 8, "a.py:2 f": 12}) == {"a.py:1 f": 8, "a.py:2 f": 12}
    assert other_work(10, {"a.py:1 train": 2, "a.py:2 train": 8}, running=80) == {"a.py:1 train": 2, "a.py:2 train": 8}


def test_a_line_is_not_given_the_work_that_the_device_did_beside_it():
    assert other_work(30, {"a.py:1 f": 20}) == {"a.py:1 f": 30}
    assert other_work(30, {"a.py:1 f": 20}, hidden=50) == {"a.py:1 f": 20, None: 10}


def test_hours_without_a_step_are_shared_out_as_they_were_spent():
    looks = []
    for second in range(20_000):
        looks.append(
            Look(
                0, second, 1.0, "other", "starting", "import" if second < 100 else "read" if second < 15_000 else "sort"
            )
        )
        looks = thinned(looks) if len(looks) > MAX_LOOKS else looks
    spent = {work: sum(look.seconds for look in looks if look.stack == work) for work in ("import", "read", "sort")}
    assert spent == pytest.approx({"import": 100, "read": 14_900, "sort": 5000}, abs=200)


def test_waits_that_cannot_be_seen_are_not_called_compute():
    ledger = ledger_of({"seconds": 10, "compute": 10, "forward": 4}, {})
    assert folded(ledger, hides_waits=True) == {Row("model_and_waits"): 10}


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(2))
def test_a_timer_of_the_jobs_own_agrees_with_each_planted_row(tmp_path, seed):
    assert disagreements(tmp_path, seed, "cpu") == {}


@pytest.mark.parametrize("is_compiled", [False, True])
def test_the_advice_on_start_up_fits_a_compiled_job(is_compiled):
    ranks = [RankEvidence(0, settings={"is_compiled": is_compiled})]
    (finding,) = outside_finding("startup", {Row("startup"): 600.0}, 100.0, ranks)
    assert ("compiler's cache" in finding.own_advice) == is_compiled
