"""Whom the dumps of modelled jobs blame, when the fault is known."""

import random

import pytest

from exporter.cli.trace_sources import hang_in, traces_and_dumps
from tests.support.dumped_jobs import Model, Op, programs, write

LAYOUTS = [(2, 1, 1), (3, 1, 1), (8, 1, 1), (2, 2, 1), (4, 2, 1), (3, 4, 1), (1, 1, 4), (2, 1, 3), (3, 2, 2)]
WORLD = (0, 1, 2, 3)


@pytest.fixture
def judged(tmp_path_factory):
    return lambda dumps, **how: hang_in(traces_and_dumps([write(tmp_path_factory.mktemp("d"), dumps, **how)])[1])


def planted(fault, seed):
    """The dumps of a random job, and the rank that has the fault."""
    chance = random.Random(seed)
    calls = programs(*chance.choice(LAYOUTS))
    model = Model(
        calls,
        lead=chance.choice((1, 1, 3, 12)),
        buffer=chance.choice((2000, 2000, 8)),
        only_active=chance.random() < 0.3,
        is_timed=fault == "stuck device" or chance.random() < 0.3,
        is_batched=chance.random() < 0.3,
    )
    rank = chance.choice(list(calls))
    own = calls[rank]
    step = len(own) // 5
    index = chance.randrange(2 * step, 4 * step)
    if fault in ("stops", "no dump"):
        del own[index:]
    elif fault == "fewer batches":
        del own[:step]
    elif fault == "more batches":
        own[:0] = own[:step]
    elif fault == "extra call":
        own.insert(index, Op(chance.choice([op.group for op in own]), "all_gather", 77))
    elif fault == "skipped call":
        del own[index]
    elif fault == "mismatch":
        index = next(at for at in range(index, len(own)) if own[at].peer is None)
        own[index] = own[index]._replace(**chance.choice(({"name": "broadcast"}, {"size": 7}, {"dtype": "Half"})))
    elif fault == "stuck device":
        model.stuck_devices[rank] = index
    elif fault == "dead device":
        model.dead_devices[rank] = index
        del own[index + step :]
    dumps = model.dumps()
    if fault == "no dump":
        del dumps[rank]
    return dumps, rank


# With the least share of jobs in which the rank must be named. The rest are ties, or their dumps have lost too much.
FAULTS = {
    "stops": 0.95,
    "no dump": 0.95,
    "dead device": 0.7,
    "stuck device": 0.3,
    "fewer batches": 0.3,
    "more batches": 0.2,
    "extra call": 0.3,
    "skipped call": 0.1,
    "mismatch": 0.3,
}


@pytest.mark.parametrize(("fault", "least"), FAULTS.items())
def test_a_fault_is_a_hang_that_blames_no_innocent_rank(judged, fault, least):
    named = 0
    for seed in range(40):
        dumps, rank = planted(fault, seed)
        hang, _ = judged(dumps, as_json=seed % 2, protocol=2 + seed % 3)
        assert hang.ranks in ([rank], None), (seed, hang.evidence)
        assert hang.ranks or "single out nobody" in hang.evidence
        named += bool(hang.ranks)
    assert named >= 40 * least


@pytest.mark.parametrize("seed", range(20))
def test_two_faults_blame_no_third_rank(judged, seed):
    chance = random.Random(seed)
    calls = programs(*chance.choice(LAYOUTS[2:]))
    ranks = chance.sample(list(calls), 2)
    for rank in ranks:
        del calls[rank][chance.randrange(3, len(calls[rank])) :]
    hang, _ = judged(Model(calls, lead=chance.choice((1, 12))).dumps())
    assert hang.ranks
    assert set(hang.ranks) <= set(ranks)


def test_several_ranks_in_a_barrier_may_only_be_early_and_are_not_blamed(judged):
    calls = programs(data=4, tensor=2)
    for rank in (2, 3):
        del calls[rank][:4]
    hang, _ = judged(Model(calls).dumps())
    assert hang.ranks is None


def test_an_all_to_all_may_have_uneven_sizes(judged):
    calls = {rank: [Op(WORLD, "alltoall_base")] * (3 - (rank == 1)) for rank in WORLD}
    dumps = Model(calls).dumps()
    dumps[2]["entries"][-1]["input_sizes"] = [[3]]
    assert judged(dumps)[0].ranks == [1]


def test_a_difference_that_every_rank_got_past_is_not_the_cause(judged):
    calls = programs()
    del calls[3][5:]
    dumps = Model(calls).dumps()
    dumps[0]["entries"][0]["input_dtypes"] = ["Int"]
    assert judged(dumps)[0].ranks == [3]


def test_a_healthy_job_has_no_hang(judged):
    assert [seed for seed in range(40) if judged(planted(None, seed)[0])[0]] == []


def test_dumps_of_different_moments_blame_nobody(judged):
    dumps = Model(programs(steps=9), stuck_devices=dict.fromkeys(WORLD, 14)).dumps()
    dumps[2] = Model({rank: calls[:6] for rank, calls in programs().items()}).dumps()[2]
    hang, notes = judged(dumps)
    assert hang is None
    assert "not of one moment" in notes[0]


def test_ranks_that_are_stuck_alike_have_no_culprit_but_a_line(judged):
    hang, _ = judged(Model(programs(), lead=3, stuck_devices=dict.fromkeys(WORLD, 5)).dumps())
    assert (hang.ranks, hang.location) == (None, "train.py:41 step")


def test_with_equal_counts_the_rarest_line_is_blamed(judged):
    calls = programs()
    calls[1][4] = calls[1][4]._replace(line=77)
    hang, _ = judged(Model(calls, stuck_devices=dict.fromkeys(WORLD, 4)).dumps())
    assert (hang.ranks, hang.location) == ([1], "train.py:77 step")


def test_a_rank_that_stopped_is_shown_at_its_last_call(judged):
    calls = programs()
    del calls[3][5:]
    hang, _ = judged(Model(calls).dumps())
    assert (hang.ranks, hang.location) == ([3], "train.py:40 step")
    assert "train.py:41 step" in hang.evidence


@pytest.mark.parametrize(("last", "ranks"), [(Op(WORLD, "all_gather", 77), [0]), (Op(WORLD, line=40), None)])
def test_a_lone_caller_is_blamed_only_for_a_call_that_the_others_never_make(judged, last, ranks):
    calls = programs()
    calls[0].append(last)
    hang, _ = judged(Model(calls).dumps())
    assert (hang.ranks, hang.location) == (ranks, f"train.py:{last.line} step")


def test_two_ranks_that_disagree_are_both_shown_and_neither_blamed(judged):
    calls = programs(2)
    calls[1][4] = calls[1][4]._replace(dtype="Half")
    hang, _ = judged(Model(calls).dumps())
    assert hang.ranks is None
    assert "1,024 Half" in hang.evidence
    assert "1,024 Float" in hang.evidence


def test_a_missing_dump_is_not_blamed_beside_a_culprit_or_another_missing_one(judged):
    calls = programs(8)
    del calls[3][5:]
    dumps = Model(calls).dumps()
    del dumps[7]
    hang, notes = judged(dumps)
    assert (hang.ranks, notes) == ([3], ["There is no dump of rank 7."])
    del dumps[3]
    assert judged(dumps)[0].ranks is None


def test_a_kernel_that_an_abort_ended_has_not_finished(judged):
    calls = programs()
    del calls[3][5:]
    dumps = Model(calls).dumps()
    for rank in range(3):
        times = {"time_created_ns": 10**9, "time_discovered_completed_ns": 602 * 10**9, "timeout_ms": 600_000}
        dumps[rank]["entries"][-1].update(state="completed", retired=True, **times)
    assert judged(dumps)[0].ranks == [3]


def test_dumps_with_counters_alone_are_not_called_healthy(judged):
    dumps = Model(programs(), stuck_devices={0: 4}).dumps()
    hang, _ = judged({rank: dump | {"entries": None} for rank, dump in dumps.items()})
    assert hang.ranks is None
