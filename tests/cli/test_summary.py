"""`summary`, and `explain` on a record."""

import json
import random
import shutil
import tempfile
import time
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from exporter.cli.summary import read, summary_of
from tests.support.records import BEGAN, DIVERGENCE, PEAK, RankFile, failed_at_once, job_with_a_slowdown


def causes(job):
    return [(finding["cause"], finding["ranks"], finding["location"]) for finding in job["findings"]]


def test_the_figures_are_the_whole_jobs_over_ranks_and_restarts(command, tmp_path):
    for rank in range(2):
        RankFile(tmp_path, rank, 2, warm_up=20).train(10)
    for rank in range(4):
        RankFile(tmp_path, rank, 4, BEGAN + 400).train(10, data=0.25).write("end")
    job = command.json("summary", tmp_path)
    assert (job["steps"], job["ranks"], job["restarts"], job["state"]) == (161, 4, 1, "finished")
    assert (job["tokens"], job["model_flops"]) == (482_000, pytest.approx(482 * 0.4 * PEAK))
    assert [job[f"{name}_seconds"] for name in ("training", "restart", "wall")] == pytest.approx([200, 300, 500])
    assert job["mfu"] == pytest.approx(482 * 0.4 / 600)
    assert job["gpu_hours"] == pytest.approx(600 / 3600)
    assert job["steady_mfu"] == pytest.approx(480 * 0.4 / 560)
    assert job["mfu_with_restarts"] == pytest.approx(job["mfu"] * 0.4)
    parts = {"useful": 482 * 0.4, "data": 80, "optimizer": 96, "warm_up": 2 * 19.6, "rest": 480 * 0.4}
    assert {part: 600 * share for part, share in job["breakdown"].items() if share} == pytest.approx(parts)
    assert [cause for cause, _, _ in causes(job)] == ["restarts", "starved_loader", "startup"]
    rows = {row["part"]: row["seconds"] for row in job["ledger"]}
    assert rows == pytest.approx({"compute": 128, "optimizer": 32, "data": 20, "startup": 20})
    assert not job["notes"]
    shown = " ".join(command("summary", tmp_path).out.split())
    assert "MFU 32.1%, 34.3% after warm-up, 12.9% counting restarts" in shown
    assert "5 min lost to 1 restart" in shown


LAUNCH = st.tuples(st.integers(1, 4), st.integers(1, 40), st.floats(3, 500), st.integers(0, 2**32))


@settings(max_examples=40)
@given(st.lists(LAUNCH, min_size=1, max_size=5))
def test_totals_are_exact_however_the_launches_were_cut_off(launches):
    """Ranks start a little apart, and a kill leaves some with no file and some with half a line."""
    steps = tokens = 0
    with tempfile.TemporaryDirectory() as name:
        folder, now = Path(name), BEGAN
        for world_size, rows, gap, seed in launches:
            chance = random.Random(seed)
            ranks = [rank for rank in range(world_size) if not rank or chance.random() > 0.2]
            files = [RankFile(folder, rank, world_size, now + chance.random()).train(rows) for rank in ranks]
            for file in files:
                with file.path.open("a") as text:
                    text.write('{"kind":"interval","timestamp":1e10,"steps":99999'[: chance.randrange(50)])
            steps, tokens, now = steps + 8 * rows, tokens + 8000 * rows * len(files), now + 1 + 8 * rows + gap
        job = summary_of(read(folder))
    assert (job["steps"], job["tokens"], job["restarts"]) == (steps, tokens, len(launches) - 1)
    assert job["mfu"] == pytest.approx(0.4)
    assert all(each["mfu"] == pytest.approx(0.4) for each in job["history"])
    assert sum(job["breakdown"].values()) == pytest.approx(1) == sum(job["time_shares"].values())
    assert not job["drops"]
    assert all("totals lack" in note for note in job["notes"])


def test_a_long_file_is_sampled_and_its_totals_are_not(command, tmp_path):
    RankFile(tmp_path).train(1500).train(101, checkpoint=3.0).train(1500).wait(8).wait(8)
    job = command.json("summary", tmp_path)
    (drop,) = job["drops"]
    assert job["steps"] == 8 * 3101
    assert len(job["history"]) <= 241
    assert (drop["part"], drop["cause"], drop["lost_seconds"]) == ("checkpoint", None, pytest.approx(2424, rel=0.02))


def test_a_slowdown_is_dated_by_the_numbers_and_named_by_the_ranks(command, tmp_path):
    job = command.json("summary", job_with_a_slowdown(tmp_path))
    (drop,) = job["drops"]
    assert (drop["began"] - BEGAN, drop["ended"] - BEGAN, drop["lost_seconds"]) == pytest.approx((320, 640, 160))
    assert causes(job) == [("slowdown", [1], "train.py:88 upload")] == causes(command.json("explain", tmp_path))
    assert job["findings"][0]["lost_ratio"] == pytest.approx(160 / 960)
    assert drop["location"] == "train.py:88 upload"


def test_the_ledger_runs_from_the_start_of_the_process_to_its_end(command, tmp_path):
    sightings = [["startup", "loading", "train.py:3 tokenize", 45], ["startup", "before_agent", None, 5]]
    sightings += [["other", "running", "train.py:9 log", 30], ["other", "collecting", None, 10]]
    file = RankFile(tmp_path, process_started=BEGAN - 50).train(10, other=0.5)
    file.write("samples", sightings=sightings).wait(4).write("end")
    job = command.json("summary", tmp_path)
    rows = {(row["part"], row["location"]): row["seconds"] for row in job["ledger"]}
    assert rows == pytest.approx(
        {("compute", None): 64, ("optimizer", None): 16, ("other", "train.py:9 log"): 30, ("gc", None): 10}
        | {("startup", "train.py:3 tokenize"): 45, ("startup", None): 5, ("ending", None): 4}
    )
    found = [(each["cause"], each["location"], each["lost_ratio"], each["lost_seconds"]) for each in job["findings"]]
    assert found == [
        ("startup", "train.py:3 tokenize", pytest.approx(50 / 170), pytest.approx(50)),
        ("host_work", "train.py:9 log", pytest.approx(0.25), pytest.approx(30)),
        ("garbage_collection", None, pytest.approx(1 / 12), pytest.approx(10)),
    ]
    assert command.json("explain", tmp_path)["ledger"] == job["ledger"]


@pytest.mark.parametrize("second", [{"rank": 1}, {"began": BEGAN + 161}])
def test_a_row_that_another_rank_or_launch_has_at_another_line_is_still_one(command, tmp_path, second):
    for line, place in enumerate(({}, second)):
        sightings = [["other", "running", f"a.py:{line} log", 40], ["data", "running", f"a.py:{line} load", 40]]
        file = RankFile(tmp_path, world_size=1 + ("rank" in second), **place).train(10, other=0.5, data=0.5)
        file.write("samples", sightings=sightings)
    job = command.json("summary", tmp_path)
    assert [each["lost_ratio"] for each in job["findings"]] == pytest.approx([0.25, 0.25])
    assert len(job["ledger"]) == 4


def test_a_run_that_idles_while_another_trains_has_no_long_ending(command, tmp_path):
    file = RankFile(tmp_path).train(10)
    file.now += 3600
    job = command.json("summary", file.write("alive", state="idle").write("end").path)
    assert (job["findings"], job["ledger"][-1]["part"], job["ledger"][-1]["seconds"]) == ([], "between", 3600)


def test_a_rank_that_is_always_slow_and_a_gpu_that_was_hot(command, tmp_path):
    for rank in range(3):
        file = RankFile(tmp_path, rank, 3)
        for half in range(2):
            file.train(50, **{"other": 0.5, "waited": 0.0} if rank == 2 else {"communication": 0.5, "waited": 0.5})
            file.write("findings", shares={"throttling": 0.2} if half and not rank else {})
    job = command.json("summary", tmp_path)
    assert causes(job) == [("slow_rank", [2], None), ("throttling", [0], None)]
    assert [each["lost_ratio"] for each in job["findings"]] == pytest.approx([1 / 3, 0.1])


@pytest.mark.parametrize("ending", ["killed", "finished"])
def test_a_final_hang_comes_first_unless_the_script_had_only_stopped_training(command, tmp_path, ending):
    for rank, (activity, entered) in enumerate((("awaiting_ranks", 11), ("running", 10))):
        stall = {"seconds": 30, "location": "train.py:9 read", "activity": activity, "collectives": {"0": entered}}
        file = RankFile(tmp_path, rank, 2).train(10, data=1.0).wait(30).write("findings", stall=stall).wait(570)
        if ending == "finished":
            file.write("end")
    job = command.json("summary", tmp_path)
    hang = [("hang", [1], "train.py:9 read")] * (ending == "killed")
    assert job["state"] == ending
    assert causes(job) == [*(hang or [("ending", None, None)]), ("starved_loader", [0, 1], None)]
    assert not hang or "600 s" in job["findings"][0]["evidence"]


def test_a_job_is_running_while_it_writes_and_names_the_rank_that_failed_first(command, tmp_path):
    files = [RankFile(tmp_path, rank, 2, time.time() - 17).train(2) for rank in range(2)]
    assert command.json("summary", tmp_path)["state"] == "running"
    files[1].write("end", failure="OutOfMemoryError")
    files[0].wait(1).write("end", failure="DistBackendError")
    assert "failed with OutOfMemoryError on rank 1" in command("summary", tmp_path).out


def test_an_unknown_peak_leaves_mfu_absent_with_its_reason(command, tmp_path):
    RankFile(tmp_path, 0, 2, peak=None, unavailable="unknown_device").train(5)
    job, shown = command.json("summary", tmp_path), command("summary", tmp_path, "--html", "page.html").out
    assert (job["mfu"], job["unavailable"], job["breakdown"], job["tokens"]) == (None, "unknown_device", {}, 40_000)
    assert "MFU is absent (unknown_device)" in shown
    assert "where the time went" in shown
    RankFile(tmp_path, 1, 2).train(5)
    job = command.json("summary", tmp_path)
    assert job["mfu"] == pytest.approx(0.4)
    assert "rank 0, where it was absent (unknown_device)" in job["notes"][0]


@pytest.mark.parametrize(
    ("second", "note"),
    [
        ({"began": BEGAN + 100, "world_size": 3}, "lack ranks 1-2"),
        ({"began": BEGAN + 10}, "ran at the same time"),
        ({"began": BEGAN + 100, "info": {"convention": "full"}}, "more than one convention: full, masked"),
    ],
)
def test_what_would_mislead_is_noted(command, tmp_path, second, note):
    RankFile(tmp_path).train(5)
    RankFile(tmp_path, **second).train(5)
    (said,) = command.json("summary", tmp_path)["notes"]
    assert note in said


def test_a_file_that_was_saved_again_copied_or_damaged_gives_the_same_totals(command, tmp_path):
    path = RankFile(tmp_path).train(5).write("end").path
    clean, rows = command.json("summary", tmp_path), [json.loads(line) for line in path.read_text().splitlines()]
    path.write_text("\ufeff" + "\r\n\r\n".join(json.dumps(row, sort_keys=True) for row in rows))
    shutil.copy(path, path.with_stem(f"{path.stem} (1)"))
    (tmp_path / "trainer_log.jsonl").write_text('{"loss": 1}\n')
    assert command.json("summary", tmp_path) == clean == command.json("summary", path)
    path.write_text(
        "".join(json.dumps(row) + "\n" for row in [*rows[:3], {"kind": "interval", "steps": -1}, *rows[3:]])
    )
    job = command.json("summary", path)
    assert job["tokens"] == clean["tokens"]
    assert "damaged lines" in job["notes"][0]


def test_what_is_no_record_is_refused_with_the_cause(command, tmp_path):
    assert "does not exist" in command.error("summary", "missing")
    assert "holds no record" in command.error("summary", tmp_path)
    assert "neither a record's folder" in command.error("summary", "/dev/zero")
    file = RankFile(tmp_path)
    assert "no steps" in command.error("summary", tmp_path)
    assert "cannot write" in command.error("summary", file.train(1).path, "--html", "missing/page.html")
    file.path.write_text(file.path.read_text().replace('"version":1', '"version":2'))
    assert "version 2 of the format" in command.error("summary", tmp_path)
    file.path.write_bytes(b"[" * 3_000_000)
    assert "does not begin with a line of UTF-8 JSON" in command.error("summary", tmp_path)


def test_users_text_cannot_drive_the_terminal(command, tmp_path):
    job_with_a_slowdown(tmp_path, location="\x1b[2J.py:1 [red]f", run="\x1b]0;x\x07", info={"model": "\x1b[31m"})
    shown = command("summary", tmp_path).out
    assert "\x1b" not in shown
    assert "[red]f" in shown


def test_another_model_in_the_same_process_is_no_drop(command, tmp_path):
    file = RankFile(tmp_path).train(20)
    file.totals["new_trainings"] = 1
    file.train(10, compute=2.0)
    job = command.json("summary", tmp_path)
    assert not job["drops"]
    assert "trained 2 times" in job["notes"][0]


@pytest.mark.parametrize(
    ("end", "name", "restarts"),
    [
        ({}, "sft", 0),
        ({}, "dpo", 0),
        ({"failure": "OSError"}, "dpo", 0),
        ({"failure": "OSError"}, "sft", 1),
        ({"ending": {"signal": "SIGTERM", "exit_code": 0}}, "sft", 1),
    ],
)
def test_a_launch_is_a_restart_only_of_a_run_that_had_work_left(command, tmp_path, end, name, restarts):
    RankFile(tmp_path).train(5).write("end", **end)
    RankFile(tmp_path, began=BEGAN + 100, run=name).train(5).write("end")
    job = command.json("summary", tmp_path)
    assert (job["steps"], job["restarts"], job["restart_seconds"]) == (80, restarts, 60 * restarts)
    assert causes(job) == [("restarts", None, None)] * restarts
    assert ["holds 2 runs" in note for note in job["notes"]] == [True] * (1 - restarts)


def test_a_run_that_failed_before_its_first_step_has_a_summary_and_no_advice_on_speed(command, tmp_path):
    for began in (BEGAN, BEGAN + 60):
        failed_at_once(tmp_path, 1, 2, began)
        failed_at_once(tmp_path, 0, 2, began + 8, "DistBackendError")
    job = command.json("summary", tmp_path)
    assert (job["state"], job["steps"], job["unavailable"], job["training_seconds"]) == ("failed", 0, "no_steps", 0)
    assert (job["restarts"], causes(job), job["notes"]) == (1, [("crash", [1], None)], [])
    assert "failed with OutOfMemoryError on rank 1" in command("summary", tmp_path, "--html", "page.html").out
    assert command("explain", tmp_path).code == 0
    for rank in range(2):
        RankFile(tmp_path, rank, 2, BEGAN + 120).train(5).write("end")
    job = command.json("summary", tmp_path)
    assert (job["state"], job["restarts"], job["mfu"], job["notes"]) == ("finished", 2, pytest.approx(0.4), [])


@pytest.mark.parametrize("counts", [{}, {"model_flops": 5, "promised_flops": 10, "tokens": 3}])
@pytest.mark.parametrize("launches", [1, 2])
def test_a_run_of_no_time_has_a_summary(command, tmp_path, counts, launches):
    for number in range(launches):
        file = RankFile(tmp_path, began=BEGAN + 60 * number, process_started=BEGAN - 60)
        file.write("interval", steps=2, seconds=0, loss=1.0, **counts).write("end")
    assert command.json("summary", tmp_path)["steps"] == 2 * launches
    assert command("summary", tmp_path, "--html", "page.html").code == command("explain", tmp_path).code == 0
    if counts:
        assert command("compare", tmp_path, tmp_path, "--fail-below", 0.95, "--html", "page.html").code == 0


def test_the_history_has_the_mean_loss_of_the_ranks_and_says_where_it_was_not_finite(command, tmp_path):
    RankFile(tmp_path, 0, 2).train(1).train(3, loss=2.0)
    file = RankFile(tmp_path, 1, 2).train(1).train(1, loss=4.0).train(1, loss="nan").train(1, loss="-inf")
    file.write("findings", divergence=DIVERGENCE)
    job = command.json("summary", tmp_path)
    losses = [(point["loss"], point["loss_is_finite"]) for point in job["history"]]
    assert losses == [(None, None), (3.0, True), (None, False), (None, False)]
    assert job["launches"][0]["divergence"] == DIVERGENCE | {"rank": 1, "noticed": BEGAN + 32}
