"""Telling a record's launches apart, in files that were joined and by clocks that differ."""

import random
import time

import pytest

from exporter.cli.summary import read, summary_of
from exporter.history.launches import launches_of
from tests.support.records import BEGAN, RankFile, failed_at_once
from tests.support.shared import ROOT


def joined(paths, into, chance=None):
    """As `cat` does. With `chance`, some last lines lack their end, and some are followed by half a line."""
    texts = [path.read_text() for path in paths]
    if chance:
        texts = [chance.choice((text, text[:-1], text + '{"kind":"interval","timestamp":1e10,"st')) for text in texts]
    into.write_text("".join(texts))
    return into


@pytest.mark.parametrize("seed", range(60))
def test_no_launch_is_lost_or_invented(tmp_path, seed):
    """Launches are often shorter than the clocks differ, and alike, as in a loop of crashes. Every pid is 1."""
    chance, now, planted, paths = random.Random(seed), BEGAN, [], []
    leads = [chance.choice((0, 50, -50, 75, -600, 3600, 86400)) for _ in range(4)]
    per_host, moves, usual_rows = chance.choice((1, 2)), chance.random() < 0.3, chance.randint(2, 6)
    for number in range(chance.randint(1, 6)):
        world_size = chance.choice((4, 4, 4, 2))
        rows = 2 + 3 * number if moves else chance.choice((usual_rows, usual_rows, chance.randint(2, 40)))
        hosts, is_killed = chance.sample(range(4), 4) if moves else range(4), chance.random() < 0.5
        for rank in range(world_size):
            host = hosts[rank // per_host]
            began = now + leads[host] + chance.random()
            file = RankFile(
                tmp_path / "apart", rank, world_size, began, host=f"n{host}", versions={"launch": str(number)}
            )
            file.train(1)
            if chance.random() < 0.3:  # the set-up changes
                file.write("setup", **file.setup | {"options": {"a": "b"}})
            file.train(rows - 1 - (is_killed and rank > 0 and chance.random() < 0.5))
            paths.append((file if is_killed else file.write("end", failure="OSError")).path)
        planted.append([(rank, str(number)) for rank in range(world_size)])
        now += 8 * rows + chance.choice((10, 10, 18, 500))
    chance.shuffle(paths)
    whole = joined(paths + paths[: chance.randrange(2)], tmp_path / "all.jsonl", chance)
    for record in map(read, (tmp_path / "apart", whole)):
        launches = launches_of(record.histories)
        found = [[(n, rank.setup.versions["launch"]) for n, rank in sorted(each.ranks.items())] for each in launches]
        assert (sorted(found, key=lambda ranks: ranks[0][1]) if moves else found) == planted
        assert not record.notes
    assert summary_of(read(whole))["tokens"] == summary_of(read(tmp_path / "apart"))["tokens"]


@pytest.mark.parametrize("lead", [50, -50, 7200])
def test_a_clock_that_differs_changes_no_figure_and_not_who_failed_first(tmp_path, lead):
    jobs = []
    for own in (0, lead):
        for began in (BEGAN, BEGAN + 60):
            RankFile(tmp_path / str(own), 0, 2, began).train(5).wait(2).write("end", failure="DistBackendError")
            RankFile(tmp_path / str(own), 1, 2, began + own, host="b").train(5).write("end", failure="ValueError")
        jobs.append(summary_of(read(tmp_path / str(own))))
    assert jobs[1] | {"notes": []} == jobs[0]
    assert (jobs[1]["restart_seconds"], jobs[1]["launches"][-1]["failed_rank"]) == (20, 1)
    assert "the clock of rank 1, on b, is" in jobs[1]["notes"][0]


def test_each_launch_names_the_rank_of_its_verdict_and_not_a_victim_that_failed_sooner(tmp_path):
    for began in (BEGAN, BEGAN + 60):
        RankFile(tmp_path, 0, 2, began).train(5).write("end", failure="RuntimeError", ending={"lost_peer": "gone"})
        RankFile(tmp_path, 1, 2, began).train(5).wait(2).write("end", failure="ValueError")
    launches = summary_of(read(tmp_path))["launches"]
    assert [(each["failed_rank"], each["failure"]) for each in launches] == [(1, "ValueError")] * 2
    assert launches[0]["verdict"].startswith("failed with ValueError on rank 1")


def test_a_job_is_running_if_either_hosts_clock_says_so(tmp_path):
    for rank, lead in enumerate((-300, 0)):
        RankFile(tmp_path, rank, 2, time.time() - 16 + lead, host=f"n{rank}").train(2)
    assert summary_of(read(tmp_path))["state"] == "running"


def test_ranks_that_failed_at_once_are_matched_by_their_processes(tmp_path):
    failed_at_once(tmp_path / "apart", 0, 2)
    failed_at_once(tmp_path / "apart", 1, 2, BEGAN + 20)  # on the same host, and started after that had ended
    failed_at_once(tmp_path / "skewed", 0, 2)
    failed_at_once(tmp_path / "skewed", 1, 2, BEGAN + 90, host="b")
    failed_at_once(tmp_path / "mixed", 0, 2, BEGAN + 1)
    RankFile(tmp_path / "mixed", 1, 2).train(1)
    jobs = [summary_of(read(tmp_path / name)) for name in ("apart", "skewed", "mixed")]
    assert [[each["ranks"] for each in job["launches"]] for job in jobs] == [[1, 1], [2], [2]]
    assert jobs[2]["history"]


def test_a_released_record_reads_the_same_once_it_is_joined(tmp_path):
    folder = ROOT / "tests/released/record-1"
    assert summary_of(read(joined(sorted(folder.iterdir()), tmp_path / "all.jsonl"))) == summary_of(read(folder))
