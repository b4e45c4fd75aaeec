"""Starts a job's commands, gives them their signal, and ends whatever is left of them."""

import subprocess
import sys
import time
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from benchmarks.outside.__main__ import PORTS, VARIABLES
from tests.support.cuda_sim import build
from tests.support.processes import environment, free_port

from .truths import HANG_SECONDS

FRAMEWORKS = Path(sys.prefix).parent / ".frameworks/bin/python"
LIMIT_SECONDS = 600
BARE_HANG_SECONDS = 10  # in which it shows its stack
SIGNAL_DELAY_SECONDS = 0.5  # so that the job has left the call that gave the cue


class Broken(Exception):
    """The job did not run, so it says nothing of the verdicts."""


@dataclass(frozen=True)
class Outcome:
    codes: tuple  # of each command, or None for one that was still running
    output: str
    log: str  # standard error
    in_time: str | None  # the log at a hang's deadline


def commands_of(job, agent, folder):
    """Each with its own variables."""
    if job.needs == "frameworks" and not FRAMEWORKS.exists():
        raise Broken("it needs `make frameworks`")
    python = FRAMEWORKS if job.needs == "frameworks" else sys.executable
    nodes = job.ranks if job.launcher == "nodes" else 1
    with PORTS:
        master, *ports = (free_port() for _ in range(1 + nodes))
    command = [python, job.script]
    if job.launcher == "torchrun":
        address = ["--master-addr", "127.0.0.1", "--master-port", master]
        command[1:1] = ["-m", "torch.distributed.run", "--nproc-per-node", job.ranks, *address]
    if agent == "run":
        command[:0] = [python, "-m", "exporter", "run", "--"]
    shared = VARIABLES | (build.variables() if job.needs == "simulator" else {})
    shared |= {"ENDINGS_AGENT": agent, "MFU_EXPORTER_RUN": f"job-{master}", "MFU_EXPORTER_CACHE_DIR": folder / "cache"}
    if job.ranks > 1:
        shared |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": master}
    for node, port in enumerate(ports):
        place = {"RANK": node, "GROUP_RANK": node, "WORLD_SIZE": nodes, "LOCAL_RANK": 0, "LOCAL_WORLD_SIZE": 1}
        yield list(map(str, command)), shared | {"MFU_EXPORTER_PORT": port} | (place if nodes > 1 else {})


class Family:
    """The commands, and the descendants that they have been seen to have, since those can outlive them."""

    def __init__(self):
        self.commands, self.members = [], set()

    def start(self, command, **options):
        self.commands.append(subprocess.Popen(command, stdin=subprocess.DEVNULL, **options))
        self.members.add(psutil.Process(self.commands[-1].pid))

    def codes(self):
        return tuple(each.poll() for each in self.commands)

    def look(self):
        for each in self.commands:
            if each.poll() is None:
                with suppress(psutil.NoSuchProcess):
                    self.members.update(psutil.Process(each.pid).children(recursive=True))

    def wait(self, seconds, until=lambda: False):
        """Whether they ended, or `until` came true, in that time."""
        deadline = time.monotonic() + seconds
        while None in self.codes() and not until():
            if time.monotonic() > deadline:
                return False
            self.look()
            time.sleep(0.5)
        return True

    def send(self, signal, pid):
        self.look()
        for member in self.members:
            if member.pid == pid:
                with suppress(psutil.NoSuchProcess):
                    member.send_signal(signal)

    def end(self):
        self.look()
        for member in self.members:
            with suppress(psutil.NoSuchProcess):
                member.kill()
        for each in self.commands:
            each.wait()


def run(job, agent, folder, turns):
    """It holds one of the `turns` while it works, and gives that back once it only hangs."""
    folder.mkdir(parents=True)
    family, cue, in_time = Family(), folder / "cue", None

    def read(kind):
        return "".join(path.read_text(errors="replace") for path in sorted(folder.glob(f"node*.{kind}")))

    with ExitStack() as stack:
        stack.callback(family.end)
        with turns:
            for node, (command, variables) in enumerate(commands_of(job, agent, folder)):
                out, log = (stack.enter_context((folder / f"node{node}.{kind}").open("a")) for kind in ("out", "log"))
                family.start(command, cwd=folder, env=environment(**variables), stdout=out, stderr=log)
            is_on_time = family.wait(LIMIT_SECONDS, cue.exists)
            if job.signal and cue.exists():
                time.sleep(SIGNAL_DELAY_SECONDS)
                family.send(job.signal, family.commands[0].pid if job.signals_launcher else int(cue.read_text()))
            if not is_on_time or not (job.watched_seconds or family.wait(LIMIT_SECONDS)):
                raise Broken(f"it was still running after {LIMIT_SECONDS} s\n{read('log')[-2000:]}")
        if job.watched_seconds and cue.exists():
            began = cue.stat().st_mtime
            is_brief = agent == "off" and job.watched_seconds == HANG_SECONDS
            family.wait(began + (BARE_HANG_SECONDS if is_brief else HANG_SECONDS) - time.time())
            in_time = read("log")
            if not is_brief:
                family.wait(began + job.watched_seconds - time.time(), lambda: any(family.codes()))
        return Outcome(family.codes(), read("out"), read("log"), in_time)
