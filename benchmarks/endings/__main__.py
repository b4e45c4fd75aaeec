"""Ends 30 jobs badly and 10 well, and grades the verdicts in their logs.

Exits 1 if more than 2 of the bad or any of the good are misjudged, an innocent rank is named, or an exit has changed.
"""

import argparse
import signal
import sys
import tempfile
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path

from .exits import changes, untruths
from .grader import Grade, grade, verdicts_in
from .running import Broken, run
from .truths import BAD, GOOD, Job

ALLOWED_MISSES = 2  # of all the bad jobs; a smaller choice is allowed its share
MOST_WAITING = 4  # hung jobs beside those that work, since each rank holds some hundred MB
ROW = "{:24} {:9} {:6} {:8} {:24} {:9} {}"


@dataclass
class Result:
    job: Job
    grade: Grade | None = None
    changes: list | None = None
    problems: list = field(default_factory=list)  # of the job itself
    said: list = field(default_factory=list)

    def is_right(self):
        return self.grade is not None and not self.grade.faults

    def text(self):
        job, innocent = self.job, sorted(self.grade.innocent) if self.grade else []
        verdict = "-" if self.grade is None else " ".join(self.grade.faults).upper() or "right"
        exit = "BROKEN" if self.problems else "-" if self.changes is None else "CHANGED" if self.changes else "same"
        ranks = f"{listed(job.culprits)} of {job.ranks}"
        lines = [ROW.format(job.name, job.kind, job.agent, ranks, verdict, listed(innocent), exit)]
        if self.grade and (self.grade.faults or innocent):
            lines += [f"wanted: {job.kind} {job.what} {' or '.join(job.lines)}", *self.said]
        return "\n    ".join([*lines, *self.problems, *(self.changes or ())])


def listed(ranks):
    return ",".join(map(str, ranks)) or "-"


def attempt(job, folder, turns, only):
    result = Result(job)
    try:
        if only != "bare":
            watched = run(job, job.agent, folder / "agent", turns)
            result.grade = grade(job, watched.log, watched.in_time)
            result.said = [f"said: {each.first_line}" for each in verdicts_in(watched.log)]
        if only != "agent":
            bare = run(job, "off", folder / "bare", turns)
            result.problems = untruths(job, bare)
        if only is None and job.kind != "hangs":
            result.changes = changes(job, bare, watched)
    except Broken as error:
        result.problems = [str(error)]
    print(result.text() + "\n", end="", flush=True)
    return result


def passes(results, only):
    """Prints the totals."""
    broken = sum(bool(each.problems) for each in results)
    if only != "agent" or broken:
        print(f"{len(results) - broken} of {len(results)} jobs ran as their truths say")
    if only == "bare":
        return not broken
    bad, good = ([each.is_right() for each in results if each.job in group] for group in (BAD, GOOD))
    innocent = sum(bool(each.grade and each.grade.innocent) for each in results)
    changed = [bool(each.changes) for each in results if each.changes is not None]
    print(f"{sum(bad)} of {len(bad)} bad endings right")
    print(f"{sum(good)} of {len(good)} good endings right")
    print(f"{innocent} jobs with an innocent rank named")
    print(f"{sum(changed)} of {len(changed)} exits changed")
    has_few_misses = bad.count(False) <= ALLOWED_MISSES * len(bad) // len(BAD)
    return has_few_misses and all(good) and not (innocent or broken or any(changed))


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.endings", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the jobs of these names or kinds")
    parser.add_argument("--parallel", type=int, default=2, help="jobs that work at a time; hung ones do not count")
    parser.add_argument("--logs", type=Path, help="keep each job's logs and files in this new or empty folder")
    parser.add_argument("--only", choices=("agent", "bare"), help="skip the runs without the agent, or those with it")
    options = parser.parse_args()
    jobs = [job for job in BAD + GOOD if not options.names or {job.name, job.kind} & set(options.names)]
    if set(options.names) - {word for job in jobs for word in (job.name, job.kind)}:
        parser.error(f"the jobs are {', '.join(job.name for job in BAD + GOOD)}")
    if options.logs and any(options.logs.glob("*")):
        parser.error(f"{options.logs} is not empty")
    # The jobs would inherit what a shell's `&` or nohup ignores.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    signal.signal(signal.SIGHUP, signal.SIG_DFL)
    turns = threading.Semaphore(options.parallel)
    print(ROW.format("job", "truth", "agent", "ranks", "verdict's faults", "innocent", "exit"), flush=True)
    with tempfile.TemporaryDirectory() as scratch, ThreadPoolExecutor(options.parallel + MOST_WAITING) as pool:
        folder = (options.logs or Path(scratch)).resolve()
        results = list(pool.map(lambda job: attempt(job, folder / job.name, turns, options.only), jobs))
    sys.exit(not passes(results, options.only))


if __name__ == "__main__":
    main()
