"""Who is blamed for a bad end, given what each rank knows."""

from dataclasses import replace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed import DistBackendError

from exporter.core.stall import AWAITING_DEVICE, AWAITING_RANKS, RUNNING
from exporter.diagnosis.failures import ending_of, message_of
from exporter.diagnosis.other_ranks import KnownRanks
from exporter.diagnosis.rank_evidence import RankEvidence
from exporter.diagnosis.verdict import verdict_of
from exporter.runtime.exit import exit_by

TRAINS = {}
SILENT = {"is_heard": False}
FINISHED = {"state": "finished", "ending": {"exit_code": 0}}


def failed(failure, at=100.0, **ending):
    return {"state": "failed", "failure": failure, "heard_at": at, "ending": ending}


def lost(how, at=99.0, **ending):
    return failed("RuntimeError", at, lost_peer=how, **ending)


def stuck(location, activity=AWAITING_RANKS, count=7, **more):
    stall = {"seconds": 40, "location": location, "activity": activity, "collectives": {"0/0/gloo": count}, **more}
    return {"stall": stall, "heard_at": 100.0}


def diverged(step):
    return {"divergence": {"step": step, "value": "nan", "last_good_loss": 2.0, "bad_steps": 9}}


def judged(ranks):
    return verdict_of([RankEvidence(number, len(ranks), **fields) for number, fields in enumerate(ranks)])


IN_BACKWARD = stuck("backward", is_routine=True)
CASES = {
    "all finish": ([FINISHED, FINISHED], "finished", None),
    "one exit code is unknown": ([FINISHED, {"state": "finished"}], "ended", None),
    "a victim is quicker than the culprit": ([lost("gone"), failed("ValueError")], "failed", [1]),
    "the store's order beats the clocks": ([failed("A", 10, order=2), failed("B", 60, order=1)], "failed", [1]),
    "a launcher kills the rest": ([failed("killed", 92), failed("ValueError"), failed("SIGTERM")], "failed", [1]),
    "a rank that is handling an error loses another": (
        [lost("gone", handling="StopIteration"), failed("killed")],
        "killed",
        [1],
    ),
    "a handler calls a collective": ([lost("late"), lost("gone", 100, handling="KeyError")], "failed", [1]),
    "a kill": ([lost("gone"), failed("killed"), TRAINS], "killed", [1]),
    "several kills": ([failed("killed"), failed("killed")], "killed", None),
    "a node goes": ([lost("gone"), SILENT], "killed", [1]),
    "two may have gone": ([lost("gone"), SILENT, SILENT], "failed", None),
    "one leaves early": ([lost("gone"), FINISHED, lost("gone")], "failed", [1]),
    "a short timeout": ([lost("late"), lost("gone", 100), TRAINS], "hang", [2]),
    "a timeout after a hang": ([IN_BACKWARD | lost("late"), stuck("lock", RUNNING, 6)], "hang", [1]),
    "victims are aborted": ([IN_BACKWARD | failed("killed"), stuck("lock", RUNNING, 6)], "hang", [1]),
    "a hang is cancelled": ([IN_BACKWARD | failed("SIGTERM"), stuck("lock", RUNNING) | failed("SIGTERM")], "hang", [1]),
    "a long save is cancelled": ([failed("SIGTERM"), IN_BACKWARD | failed("SIGTERM")], "stopped", None),
    "the rarest line": ([IN_BACKWARD, stuck("barrier"), IN_BACKWARD], "hang", [1]),
    "one batch too many": (
        [stuck("barrier"), stuck("backward", count=9, is_routine=True), stuck("barrier")],
        "hang",
        [1],
    ),
    "a wrong match lets one go on": (
        [stuck("sync", is_routine=True), *[stuck("barrier")] * 2, *[IN_BACKWARD] * 3],
        "hang",
        [1, 2],
    ),
    "most are behind": ([stuck("a", count=7), stuck("b", count=7), stuck("c", count=8)], "hang", None),
    "one reads its loss": ([stuck("item", AWAITING_DEVICE), IN_BACKWARD, IN_BACKWARD], "hang", None),
    "two ranks at two lines": ([IN_BACKWARD, stuck("barrier")], "hang", [1]),
    "two lines that tell nothing": ([stuck("gather"), stuck("barrier")], "hang", None),
    "one more collective on NCCL": ([stuck("item", AWAITING_DEVICE, n) for n in (8, 7, 7)], "hang", [0]),
    "hosts that ran ahead": ([stuck(line, AWAITING_DEVICE) for line in "aab"], "hang", None),
    "a NaN spreads": ([FINISHED | diverged(11), FINISHED | diverged(10)], "diverged", [1]),
    "a NaN everywhere": ([diverged(10), diverged(10)], "diverged", None),
    "a preemption": ([{"state": "finished", "ending": {"exit_code": 0, "signal": "SIGTERM"}}] * 2, "stopped", None),
    "one rank is told to stop": ([lost("gone"), failed("SIGTERM")], "stopped", [1]),
}


@pytest.mark.parametrize("case", CASES)
def test_the_kind_and_the_culprits(case):
    ranks, kind, culprits = CASES[case]
    verdict = judged(ranks)
    assert (verdict.kind, verdict.ranks) == (kind, culprits)


@given(st.sampled_from(list(CASES)), st.data())
def test_the_numbering_of_the_ranks_changes_nothing(case, data):
    ranks, kind, culprits = CASES[case]
    order = data.draw(st.permutations(range(len(ranks))))
    verdict = judged([ranks[number] for number in order])
    assert (verdict.kind, verdict.ranks) == (kind, culprits and sorted(map(order.index, culprits)))


@given(st.lists(st.tuples(st.sampled_from(["gone", "late"]), st.floats(0, 200)), min_size=1, max_size=8))
def test_no_victim_takes_the_blame_from_a_crash_whatever_its_clock(victims):
    assert judged([failed("ValueError"), *(lost(*each) for each in victims)]).ranks == [0]


def test_the_words_give_the_rank_the_node_the_step_and_the_line():
    crash = failed("KeyError", step=31, phase="forward", location="train.py:12 loss") | {"host": "b", "message": "'x'"}
    verdict = judged([lost("gone"), crash])
    assert verdict.headline == "failed with KeyError on rank 1 (node b), at step 31, in forward, at train.py:12 loss"
    assert verdict.evidence == "KeyError: 'x'. The errors of rank 0 only follow from it."
    assert "rank" not in replace(verdict, world_size=1).headline


@pytest.mark.parametrize(
    ("error", "lost_peer"),
    [
        (DistBackendError("NCCL error: unhandled cuda error. Cuda failure 2 'out of memory'"), None),
        (DistBackendError("NCCL error: remote process exited or there was a network error"), "gone"),
        (
            DistBackendError(
                "WorkNCCL(SeqNum=9, OpType=ALLREDUCE) ran for 600010 milliseconds before timing out. Timeout(ms)=600000"
            ),
            "late",
        ),
        (RuntimeError("the request timed out"), None),
    ],
)
def test_only_an_error_that_speaks_of_another_rank_makes_a_victim(error, lost_peer):
    assert ending_of(exit_by(error), names_lines=True).get("lost_peer") == lost_peer


@pytest.mark.parametrize(("activity", "culprits"), [(RUNNING, [0]), (AWAITING_RANKS, [1])])
def test_a_rank_that_may_have_no_agent_is_blamed_only_by_one_that_waits(activity, culprits):
    known = KnownRanks({0: RankEvidence(0, 2, **stuck("line", activity))}, 2, has_store=True)
    assert verdict_of(known.ranks(with_silent=True)).ranks == culprits


def test_a_message_is_cut_to_one_short_line():
    assert message_of(exit_by(ValueError("first\nsecond"))) == "first"
    assert message_of(exit_by(ValueError("x" * 10**6))) == "x" * 300 + "..."


@pytest.mark.parametrize(("used", "is_a_finding"), [(99, True), (10, False)])
def test_the_kill_of_a_whole_job_is_a_finding_only_near_the_limit_of_memory(used, is_a_finding):
    verdict = judged([failed("killed") | {"host_memory": {"used_bytes": used << 30, "limit_bytes": 100 << 30}}])
    assert f"({used}%)" in verdict.evidence
    assert (verdict.finding is not None) == is_a_finding
