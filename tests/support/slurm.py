"""A real Slurm of one node, on loopback. It needs root."""

import os
import secrets
import tempfile
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

from tests.support.processes import background, eventually, free_port, program, run


class Slurm:
    def __init__(self, folder):
        self.folder = folder

    def __call__(self, command, *arguments, **variables):
        done = run(program(command), *arguments, SLURM_CONF=self.folder / "slurm.conf", cwd=self.folder, **variables)
        return done.stdout.strip()

    def submit(self, script, *flags, **variables):
        """Returns the job's id."""
        return self("sbatch", "--parsable", *flags, stdin=f"#!/bin/sh\n{script}\n", **variables)

    def is_empty(self):
        return not self("squeue", "--noheader")


@contextmanager
def slurm(*plugins):
    """Each plugin is a C file, and then its arguments."""
    if os.geteuid():
        pytest.skip("Slurm needs root")
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:  # short, since it holds sockets
        folder = Path(name)
        (folder / "key").write_bytes(secrets.token_bytes(64))
        settings = {
            "ClusterName": "lab",
            "SlurmctldHost": "localhost(127.0.0.1)",
            "SlurmctldPort": free_port(),
            "SlurmdPort": free_port(),
            "CommunicationParameters": "NoInAddrAny,NoCtldInAddrAny",
            "SlurmUser": "root",
            "AuthInfo": f"socket={folder}/munge",
            **{f"{what}PidFile": folder / f"{what}.pid" for what in ("Slurmctld", "Slurmd")},
            "StateSaveLocation": folder,
            "SlurmdSpoolDir": folder / "spool",
            "ProctrackType": "proctrack/linuxproc",
            "MailProg": "/bin/true",
            "SelectType": "select/cons_tres",
            "SelectTypeParameters": "CR_CPU",
            "SchedulerParameters": "batch_sched_delay=0,sched_interval=1",
            "SlurmdParameters": "config_overrides",
            "NodeName": "localhost NodeAddr=127.0.0.1 CPUs=8",
            "PartitionName": "all Nodes=localhost Default=YES State=UP",
        }
        (folder / "slurm.conf").write_text("".join(f"{key}={value}\n" for key, value in settings.items()))
        with open(folder / "plugstack.conf", "w") as plugstack:
            for source, *arguments in plugins:
                library = folder / f"{source.stem}.so"
                run(program("cc"), "-Wall", "-Werror", "-shared", "-fPIC", "-o", library, source)
                print("optional", library, *arguments, file=plugstack)
        (folder / "spool").mkdir()
        files = (f"--{kind}-file={folder}/{kind}" for kind in ("key", "pid", "seed"))
        munge = (program("munged"), "--foreground", "--force", f"--socket={folder}/munge", *files)
        stack.enter_context(background(*munge, log=folder / "munge.log"))
        eventually((folder / "munge").exists)
        for daemon, *flags in (("slurmctld",), ("slurmd", "-N", "localhost")):
            command = (program(daemon), "-D", *flags)
            stack.enter_context(background(*command, log=folder / f"{daemon}.log", SLURM_CONF=folder / "slurm.conf"))
        made = Slurm(folder)
        eventually(lambda: made("sinfo", "--noheader", "--format=%t", check=False) == "idle")
        try:
            yield made
        finally:
            made("scancel", "--partition=all")
            eventually(made.is_empty)
