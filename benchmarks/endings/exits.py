"""How a job ended, apart from any verdict: its exit codes, its exceptions and its own frames."""

import re
from pathlib import Path

from .truths import SCRIPTS

FRAME = re.compile(r'File "(.+?)", line (\d+),? in (\S+)')
PREFIX = re.compile(r"(?:.*\[rank(\d+)\]: ?)?(.*)")
RANK_CODE = re.compile(r"rank +: (\d+) \(local_rank.*\n +exitcode +: (-?\d+)")


def own_frames(text):
    frames = ((Path(path), line, function) for path, line, function in FRAME.findall(text))
    return [f"{path.name}:{line} {function}" for path, line, function in frames if path.parent == SCRIPTS]


def tracebacks(job, log):
    """The own frames and the exception of each. Those of victims are left out, since they race with their launcher."""
    found, unfinished = set(), {}
    for line in log.splitlines():
        rank, text = PREFIX.fullmatch(line).groups()
        if rank is not None and job.culprits and int(rank) not in job.culprits:
            continue
        if text.endswith("Traceback (most recent call last):"):
            unfinished[rank] = []
        elif rank in unfinished and text.startswith(" "):
            unfinished[rank] += own_frames(text)
        elif rank in unfinished and re.match(r"[\w.]+(: |:?$)", text):
            found.add((*unfinished.pop(rank), re.sub(r"\d+(\.\d+)?( [KMG]iB)?", "N", text)))  # pids and sizes vary
    return sorted(found)


def exit_of(job, outcome):
    codes = {int(rank): int(code) for rank, code in RANK_CODE.findall(outcome.log)}
    of_culprits = [codes.get(rank) for rank in job.culprits if len(job.culprits) < job.ranks]
    return {"exit codes": outcome.codes, "culprits' codes": of_culprits, "tracebacks": tracebacks(job, outcome.log)}


def changes(job, bare, watched):
    before, after = exit_of(job, bare), exit_of(job, watched)
    return [f"{name}: {before[name]} became {after[name]}" for name in before if before[name] != after[name]]


def untruths(job, bare):
    """Where the run without the agent is not as the job's truth says."""
    problems = []
    if bare.codes != job.codes:
        problems.append(f"the exit codes are {bare.codes}, not {job.codes}")
    if not re.search(job.shows, bare.output + bare.log):
        problems.append(f"the output lacks {job.shows}")
    if job.kind == "hangs":  # whose culprit has shown its threads' stacks
        stacks = [own_frames(stack)[:1] for stack in bare.log.split("(most recent call first)")[1:]]
    elif job.kind == "memory" or (job.kind == "failed" and not job.what.startswith("exit code")):
        stacks = [each[-2:-1] for each in tracebacks(job, bare.log) if job.what in each[-1]]
    else:
        return problems
    if not any(frame.split()[0] in job.lines for stack in stacks for frame in stack):
        problems.append(f"it is at {stacks}, not at {job.lines}")
    return problems
