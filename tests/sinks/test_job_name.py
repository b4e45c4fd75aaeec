"""Jobs that nobody named. Each process here says its name without torch, and stays until it is told to go."""

import re
import subprocess
import sys
from contextlib import ExitStack

import pytest

import exporter
from tests.support.processes import Scrape, environment

SCRIPT = """
import os, socket, sys
from exporter.runtime.identity import identify
from exporter.sinks.job_name import job_name

socket.gethostname = lambda: os.environ.get("HOST", "gpu7.example.org")
print(job_name(identify(None), None).name, flush=True)
sys.stdin.read()
"""


class Jobs:
    def __init__(self, script, stack):
        self._script, self._stack, self.folder = script, stack, script.parent

    def launch(self, *arguments, **variables):
        command, pipes = [sys.executable, self._script, *arguments], {"stdin": -1, "stdout": -1, "text": True}
        variables = environment(**{"PWD": self.folder, **variables})
        return self._stack.enter_context(subprocess.Popen(command, env=variables, **pipes))

    def ranks(self, *arguments, hosts=("gpu7", "gpu7"), **variables):
        sizes = {"WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2 // len(set(hosts))}
        return [
            self.launch(f"--local-rank={rank}", *arguments, RANK=rank, HOST=host, **sizes, **variables)
            for rank, host in enumerate(hosts)
        ]


def name_of(*processes):
    (name,) = {process.stdout.readline().strip() for process in processes}
    return name


def end(*processes):
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def jobs(tmp_path):
    (tmp_path / "train.py").write_text(SCRIPT)
    with ExitStack() as stack:
        yield Jobs(tmp_path / "train.py", stack)


def test_a_process_keeps_its_name_over_a_restart_and_shares_it_with_no_other(jobs):
    first = name_of(jobs.launch("--lr=1"))
    assert re.fullmatch("train-gpu7-[0-9a-f]{8}", first)
    twin = name_of(process := jobs.launch("--lr=1"))
    end(process)
    assert name_of(jobs.launch("--lr=1")) == twin == f"{first}-2"
    others = jobs.launch("--lr=2"), jobs.launch("--lr=1", HOST="gpu8"), jobs.launch("--lr=1", CUDA_VISIBLE_DEVICES=1)
    assert len({first[-8:], *(name_of(each)[-8:] for each in others)}) == 4


def test_two_launches_of_one_command_that_start_together_stay_apart_and_whole(jobs):
    def standalone(number):
        return jobs.ranks(MASTER_ADDR="gpu7", MASTER_PORT=40000 + number, TORCHELASTIC_RUN_ID=f"random{number}")

    first, second = standalone(1), standalone(2)
    names = name_of(*first), name_of(*second)
    end(*second)
    assert names[0] != names[1] == name_of(*standalone(3))


@pytest.mark.parametrize(
    ("first", "restart", "other"),
    [
        ({"MASTER_PORT": 29500}, {}, {"MASTER_PORT": 29501}),
        ({"MASTER_PORT": 29500, "TORCHELASTIC_RUN_ID": "none"}, {}, {"MASTER_ADDR": "gpu9"}),
        ({"MASTER_PORT": 40001, "TORCHELASTIC_RUN_ID": "none"}, {}, {"MASTER_PORT": 40002}),
        ({"MASTER_PORT": 41234, "TORCHELASTIC_RUN_ID": "a"}, {"MASTER_PORT": 35001}, {"TORCHELASTIC_RUN_ID": "b"}),
    ],
)
def test_ranks_on_two_hosts_agree(jobs, first, restart, other):
    first = {"MASTER_ADDR": "gpu7.example.org", **first}
    launches = [jobs.ranks(hosts=("gpu7", "gpu8"), **first | change) for change in ({}, restart, other)]
    names = [name_of(*ranks) for ranks in launches]
    assert names[0] == names[1] != names[2]


def labels_served(**options):
    (state,) = Scrape(exporter.start(address="127.0.0.1", linger_seconds=0, **options).port).all("training_state")
    assert exporter.start().snapshot().run == "default"
    exporter.stop()
    return state.labels["run"], state.labels.get("spans")


def test_only_the_metrics_have_that_name_and_a_pod_is_left_to_prometheus(monkeypatch, tmp_path):
    monkeypatch.setenv("PWD", str(tmp_path))  # or pytest's other worker is this one's twin, and may hold the name
    name, spans = labels_served()
    assert (name != "default", spans) == (True, None)
    assert labels_served() == (name, None)
    assert labels_served(run="default") == ("default", None)
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "x")
    assert labels_served() == ("default", "pod")
    for variable, value in {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "head.sft.svc", "MASTER_PORT": "1"}.items():
        monkeypatch.setenv(variable, value)
    run, spans = labels_served()
    assert (run, spans.split("-")[-2]) == ("default", "head")
