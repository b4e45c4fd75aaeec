"""Reads the verdicts in a job's log, and holds them against its truth."""

import re
from dataclasses import dataclass

PHRASES = {
    "finished": "finished",
    "ended": "ended",
    "failed with": "failed",
    "ran out of memory": "memory",
    "was stopped by": "stopped",
    "was killed": "killed",
    "hangs": "hangs",
    "hung": "hangs",
    "diverged": "diverged",
}
# A progress bar may have left its own line unfinished.
VERDICT = re.compile(rf"mfu-exporter: run \S+ (?:\(.*?\) )?(({'|'.join(PHRASES)})\b.*)((?:\n[ \t].*)*)")
RANKS = re.compile(r"\bon (?:rank (\d+)|ranks (\d+(?:-\d+)?(?:, \d+(?:-\d+)?)*))")


@dataclass(frozen=True)
class Verdict:
    kind: str
    first_line: str  # from the phrase on
    text: str
    ranks: frozenset


@dataclass(frozen=True)
class Grade:
    faults: tuple  # of "kind", "ranks", "line" and "contradicted"
    innocent: frozenset


def ranks_in(line):
    spans = (span.split("-") for one, many in RANKS.findall(line) for span in (one or many).split(", "))
    return frozenset(rank for span in spans for rank in range(int(span[0]), int(span[-1]) + 1))


def verdicts_in(log):
    return [Verdict(PHRASES[phrase], line, line + more, ranks_in(line)) for line, phrase, more in VERDICT.findall(log)]


def _has(text, words):
    return re.search(rf"\b{re.escape(words)}\b", text) is not None


def _are_the_culprits(job, ranks):
    """Where all are culprits, nobody need be singled out. Of ranks that all fail alike, the first is enough."""
    if len(job.culprits) == job.ranks and (not ranks or job.kind == "failed"):
        return ranks <= set(job.culprits)
    return ranks == set(job.culprits)


def grade(job, log, in_time=None):
    """`in_time` is the log as it was at the deadline, if there is one. What came later can only count against it."""

    def agrees(verdict):
        if job.kind == "finished":
            return verdict.kind in ("finished", "ended")
        return verdict.kind == job.kind and (not job.what or _has(verdict.first_line, job.what))

    verdicts = verdicts_in(log)
    of_kind = [each for each in verdicts_in(log if in_time is None else in_time) if agrees(each)]
    of_ranks = [each for each in of_kind if job.kind == "finished" or _are_the_culprits(job, each.ranks)]
    checks = {
        "kind": of_kind,
        "ranks": of_ranks,
        "line": not job.lines or any(_has(each.text, line) for each in of_ranks or of_kind for line in job.lines),
        "contradicted": all(agrees(each) or each.kind in ("ended", *job.tolerated) for each in verdicts),
    }
    blamed = frozenset().union(*(each.ranks for each in verdicts if each.kind not in ("finished", "ended")))
    return Grade(tuple(name for name, holds in checks.items() if not holds), blamed - set(job.culprits))
