"""The benchmark of endings must not pass a wrong verdict, nor miss a changed exit."""

from types import SimpleNamespace

import pytest

from benchmarks.endings.exits import changes
from benchmarks.endings.grader import grade, ranks_in
from benchmarks.endings.truths import BAD, GOOD, SCRIPTS

JOBS = {job.name: job for job in BAD + GOOD}


def log_of(job, *verdicts):
    line = (job.lines or [""])[0]
    return "".join(f"50%|## |mfu-exporter: run a (Net (2)) {each.replace('LINE', line)}\nother\n" for each in verdicts)


@pytest.mark.parametrize(
    ("name", "verdicts", "faults", "innocent"),
    [
        ("victim_exits_first", ["failed with IndexError on rank 1, at LINE train"], "", ()),
        ("victim_exits_first", ["failed with IndexError on rank 1\n  at LINE train"], "", ()),
        ("victim_exits_first", ["failed with IndexError on rank 1\nat LINE train"], "line", ()),
        ("victim_exits_first", ["failed with IndexError on rank 1 at LINE0 train"], "line", ()),
        ("victim_exits_first", ["failed with IndexError at LINE train"], "ranks", ()),
        ("victim_exits_first", ["failed with IndexError on ranks 0-1 at LINE train"], "ranks", (0,)),
        (
            "victim_exits_first",
            ["failed with RuntimeError on rank 0", "failed with IndexError on rank 1 at LINE train"],
            "contradicted",
            (0,),
        ),
        ("victim_exits_first", [], "kind ranks line", ()),
        ("skipped_batch", ["hung on rank 2 at LINE <module>\n  It waits on ranks 0, 1"], "", ()),
        ("code_from_main", ["failed with exit code 2"], "", ()),
        ("code_from_main", ["ended"], "kind ranks", ()),
        ("control_c", ["was stopped by SIGTERM"], "kind ranks contradicted", ()),
        ("terminal_closed", ["was stopped by SIGHUP"], "", ()),
        ("terminal_closed", ["was stopped by SIGHUP on rank 0"], "ranks", ()),
        ("adam_in_half", ["diverged at step 2", "finished"], "contradicted", ()),
        ("exit_zero", ["ended", "finished on ranks 0-1"], "", ()),
        ("exit_zero", ["was killed on rank 1", "finished"], "contradicted", (1,)),
        ("exit_zero", [], "kind ranks", ()),
    ],
)
def test_a_log_is_held_against_the_truth(name, verdicts, faults, innocent):
    found = grade(JOBS[name], log_of(JOBS[name], *verdicts))
    assert (found.faults, found.innocent) == (tuple(faults.split()), set(innocent))


def test_a_late_verdict_on_a_hang_does_not_count():
    job = JOBS["skipped_batch"]
    assert "kind" in grade(job, log_of(job, "hangs on rank 2 at LINE <module>"), in_time="").faults


@pytest.mark.parametrize(
    ("line", "ranks"),
    [
        ("hangs on ranks 0-2, 7, at a.py:3 f", {0, 1, 2, 7}),
        ("hangs on ranks 1, 3 since step 9", {1, 3}),
        ("hangs on rank 1, 40 s after step 3", {1}),
    ],
)
def test_lists_of_ranks_are_read(line, ranks):
    assert ranks_in(line) == ranks


def test_only_the_programs_own_part_of_an_exit_must_stay():
    job = JOBS["victim_exits_first"]

    def outcome(codes=(1, 1), rank=1, path=job.script, error="IndexError: 2"):
        frames = (f'  File "{job.script}", line 20, in <module>', f'  File "{path}", line 9, in train')
        lines = ("Traceback (most recent call last):", *frames, error)
        return SimpleNamespace(codes=codes, log="".join(f"[rank{rank}]: {line}\n" for line in lines))

    assert not changes(job, outcome(path="/torch/a.py"), outcome(path="/exporter/b.py"))
    assert not changes(job, outcome(rank=0), outcome(rank=0, error="RuntimeError: reset"))
    for other in (outcome(codes=(1, 0)), outcome(path="/exporter/b.py"), outcome(error="KeyError: 2")):
        assert changes(job, outcome(), other)


def test_the_jobs_are_those_that_are_asked_for():
    assert (len(BAD), len(GOOD)) == (30, 10)
    assert sum(bool(job.report) for job in BAD) >= 15
    assert set(JOBS) == {path.stem for path in SCRIPTS.glob("*.py")} - {"common"}
    assert all(job.lines for job in BAD if job.kind in ("hangs", "memory"))
