"""The payload, a Python that has only torch and numpy, and training scripts that never mention the product."""

import importlib.metadata
import socket
import sys
import sysconfig
import venv
from contextlib import contextmanager
from pathlib import Path

from packaging.requirements import Requirement

from tests.support.processes import background, eventually, free_port, run
from tests.support.shared import ROOT

TRAINS = """
import torch
model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
for _ in range(3):
    model(torch.ones(2, 4)).sum().backward()
    optimizer.step()
"""
SCRIPT = """
import os, pathlib, sys, time
import torch

if int(os.environ.get("SLURM_STEP_NUM_TASKS", 1)) > 1:
    rank = int(os.environ["SLURM_PROCID"])
    torch.distributed.init_process_group("gloo", f"file://{sys.argv[0]}.meeting", rank=rank, world_size=2)
model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
while not pathlib.Path(sys.argv[0] + ".stop").exists():
    model(torch.ones(4, 8)).sum().backward()
    optimizer.step()
    time.sleep(0.1)
"""


def build(folder):
    run(sys.executable, ROOT / "contrib/payload/build.py", folder)
    return folder


def needed(name):
    yield (found := importlib.metadata.distribution(name))
    for each in map(Requirement, found.requires or ()):
        if each.marker is None or each.marker.evaluate({"extra": ""}):
            yield from needed(each.name)


def bare_python(folder):
    """Its packages are links to those of the tests."""
    venv.create(folder, symlinks=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": folder}))
    for each in (*needed("torch"), *needed("numpy")):
        for top in {file.parts[0] for file in each.files} - {"..", "__pycache__"}:
            if not (packages / top).exists():
                (packages / top).symlink_to(each.locate_file(top))
    return folder / "bin/python"


def prolog_gives(payload, *prefix, **variables):
    """The variables that it sets."""
    variables = {"SLURM_JOB_USER": "ada", "SLURM_JOB_ACCOUNT": "nlp"} | variables
    lines = run(*prefix, "sh", payload / "task-prolog", check=False, **variables).stdout.splitlines()
    return dict(line.removeprefix("export ").split("=", 1) for line in lines if line.startswith("export "))


@contextmanager
def collector(log):
    """An OTLP collector that writes what it gets to the log. Yields its endpoint for each protocol."""
    ports = {"grpc": free_port(), "http": free_port()}
    flags = [f"--otlp-{name}-endpoint=127.0.0.1:{port}" for name, port in ports.items()]
    flags += ["--exporter=blackhole", "--debug-log=metrics", "--debug-log-verbosity=detailed"]
    binary = importlib.metadata.distribution("rotel").locate_file("rotel/rotel-agent")
    with background(binary, "start", *flags, log=log, NO_COLOR=1):
        for port in ports.values():
            eventually(lambda port=port: socket.create_connection(("127.0.0.1", port)).close() or True)
        yield {name: f"http://127.0.0.1:{port}" for name, port in ports.items()}
