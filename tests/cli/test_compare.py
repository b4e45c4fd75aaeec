import json
import random
import time

import pytest

from tests.support.records import BEGAN, DIVERGENCE, PEAK, RankFile, failed_at_once


def noisy(folder, seed, rows=60, **parts):
    chance, file = random.Random(seed), RankFile(folder)
    for _ in range(rows):
        file.train(1, compute=chance.gauss(0.8, 0.03), **parts)
    return folder


@pytest.mark.parametrize(
    ("change", "part"),
    [
        ({"data": 0.25}, "data"),
        ({"optimizer": 0.45}, "optimizer"),
        ({"compute": 1.05}, "compute"),
        ({"compute": 1.05, "padding_flops": 0.125 * PEAK}, "padding"),
    ],
)
def test_the_part_that_changed_accounts_for_the_whole_difference(command, tmp_path, change, part):
    RankFile(tmp_path / "a").train(10)
    RankFile(tmp_path / "b").train(20, **change)
    worse, better = command.json("compare", "a", "b"), command.json("compare", "b", "a")
    assert (worse["ratio"], worse["largest_part"], worse["exceeds_noise"]) == (pytest.approx(0.8), part, True)
    assert {name: gain for name, gain in worse["parts"].items() if abs(gain) > 1e-9} == {part: pytest.approx(-0.08)}
    assert (better["largest_part"], better["parts"][part], better["warnings"]) == (part, pytest.approx(0.08), [])


def test_runs_that_differ_by_chance_alone_are_seldom_told_apart(command, tmp_path):
    same = [noisy(tmp_path / str(seed), seed) for seed in range(40)]
    told_apart = [command.json("compare", *same[n : n + 2])["exceeds_noise"] for n in range(0, 40, 2)]
    assert told_apart.count(False) >= 19
    assert "more than the runs' own noise" in command("compare", same[0], noisy(tmp_path / "slow", 0, data=0.05)).out
    assert command.json("compare", same[0], noisy(tmp_path / "short", 0, rows=2))["exceeds_noise"] is None


def test_the_gate(command, tmp_path):
    RankFile(tmp_path / "a").train(5).write("end")
    RankFile(tmp_path / "b").train(5, data=0.25).write("end")
    RankFile(tmp_path / "unknown", peak=None, unavailable="unknown_device").train(5)
    failed = command("compare", "a", "b", "--fail-below", 0.95, "--json")
    assert failed.code == 1
    assert '"passed": false' in failed.out
    assert "0.8000 is under 0.95" in failed.err
    passing = (("a", "b"), ("a", "b", "--fail-below", 0.79), ("b", "a", "--fail-below", 1))
    assert [command("compare", *each).code for each in passing] == [0, 0, 0]
    assert "no MFU to compare (unknown_device)" in command.error("compare", "a", "unknown", "--fail-below", 0.95)
    assert all("such as 0.95" in command.error("compare", "a", "b", "--fail-below", bad) for bad in (95, "nan", 0))


def gate(command, least=0.95):
    return command("compare", "a", "b", "--fail-below", least)


@pytest.mark.parametrize(
    ("began", "rows", "reason"),
    [
        (BEGAN, {"end": {"failure": "OutOfMemoryError"}}, "failed with OutOfMemoryError on rank 1"),
        (BEGAN, {}, "was killed on rank 1"),
        (None, {}, "has not ended"),
        (
            BEGAN,
            {"findings": {"divergence": DIVERGENCE}, "end": {}},
            "diverged on rank 1 (node node0), at step 41",
        ),
    ],
)
def test_the_gate_fails_a_run_that_went_wrong_however_fast_it_was(command, tmp_path, began, rows, reason):
    RankFile(tmp_path / "a").train(5, data=1.0).write("end")
    files = [RankFile(tmp_path / "b", rank, 2, began or time.time() - 40).train(5) for rank in range(2)]
    files[0].write("end")
    for kind, fields in rows.items():
        files[1].write(kind, **fields)
    done, ungated = gate(command), command("compare", "a", "b")
    assert (done.code, ungated.code) == (1, 0)
    assert done.err.startswith(f"failed: the second run {reason}")
    assert reason in " ".join(ungated.out.split())
    assert command("compare", "b", "a", "--fail-below", 0.4).code == 0  # the fix of a crash must be able to pass


def test_the_gate_passes_a_run_that_recovered_or_is_only_shorter(command, tmp_path):
    RankFile(tmp_path / "a", warm_up=20).train(100).write("end")
    RankFile(tmp_path / "b").train(1).write("end", failure="OSError")
    file = RankFile(tmp_path / "b", began=BEGAN + 60, warm_up=20).train(1).write("findings", divergence=DIVERGENCE)
    file.train(1).write("findings").write("end")
    result = command.json("compare", "a", "b", "--fail-below", 0.95)
    assert (result["ratio"] < 0.6, result["passed"], result["reasons"]) == (True, True, [])


def test_noise_excuses_a_loss_and_proves_no_gain(command, tmp_path):
    for name, first in (("a", 0.8), ("b", 1.0)):
        file = RankFile(tmp_path / name)
        for compute in (first, 0.5, 1.4, 0.6, 1.2):
            file.train(1, compute=compute)
        file.write("end")
    done = gate(command, 0.99)
    assert (done.code, gate(command, 1.05).code) == (0, 1)
    assert "under 0.99, but within the noise" in done.err


def test_an_earlier_run_in_the_folder_does_not_hide_a_change(command, tmp_path):
    RankFile(tmp_path / "a").train(5).write("end")
    RankFile(tmp_path / "b").train(100).write("end")
    RankFile(tmp_path / "b", began=BEGAN + 9000).train(5, data=0.25).write("end")
    done = gate(command)
    assert "0.8000 is under 0.95" in done.err
    assert "the latest of 2 runs" in done.err


@pytest.mark.parametrize("order", ["ab", "ba", "bb"])
def test_a_run_that_failed_before_its_first_step_is_compared_and_fails(command, tmp_path, order):
    RankFile(tmp_path / "a").train(5).write("end")
    failed_at_once(tmp_path / "b")
    done = command("compare", *order, "--html", "page.html")
    said = "run failed with OutOfMemoryError"
    assert done.code == 1
    assert all(said in text for text in (done.err, done.out, (tmp_path / "page.html").read_text()))
    result = json.loads(command("compare", *order, "--fail-below", 0.95, "--json").out)
    assert (result["ratio"], result["passed"], result["warnings"]) == (None, False, [])


@pytest.mark.parametrize(
    ("setup", "warning"),
    [
        ({"info": {"convention": "full"}}, "conventions differ (masked and full)"),
        ({"info": {"device": "NVIDIA B200"}, "peak": 2 * PEAK}, "devices differ"),
        ({"peak": 2 * PEAK}, "peaks differ by a factor of 2.000"),
    ],
)
def test_it_warns_when_the_two_are_not_alike(command, tmp_path, setup, warning):
    RankFile(tmp_path / "a", versions={"torch": "2.11"}).train(5)
    RankFile(tmp_path / "b", versions={"torch": "2.13"}, **setup).train(5)
    done = command("compare", "a", "b")
    assert done.code == 0
    assert done.err.count("warning: ") == 1
    assert warning in done.err
    assert ["torch", "2.11", "2.13"] in [line.split() for line in done.out.splitlines()]


def test_a_line_that_has_moved_is_one_row_and_the_line_that_grew_is_named(command, tmp_path):
    for name, line, upload in (("a", 5, 0), ("b", 7, 20)):
        sightings = [["other", "running", f"t.py:{line} log", 20], ["other", "running", "t.py:9 upload", upload]]
        RankFile(tmp_path / name).train(10, other=(20 + upload) / 80).write("samples", sightings=sightings)
    result = command.json("compare", "a", "b")
    gained = {row["location"].split()[1]: row["mfu_gained"] for row in result["ledger"] if row["location"]}
    assert gained == pytest.approx({"log": 0, "upload": 0.4 / 1.5 - 0.4 / 1.25})
    assert "The largest part of that is t.py:9 upload." in " ".join(command("compare", "a", "b").out.split())


def test_a_new_line_of_the_loop_is_told_from_an_old_one(command, tmp_path):
    for name, added in (("a", 0), ("b", 20)):
        sightings = [["other", "running", "t.py:20 <module>", 40], ["other", "running", "t.py:25 <module>", added]]
        RankFile(tmp_path / name).train(10, other=(40 + added) / 80).write("samples", sightings=sightings)
    assert "that is t.py:25 <module>." in " ".join(command("compare", "a", "b").out.split())
