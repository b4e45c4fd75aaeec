"""Runs each case of a job on forked ranks, and writes what the agent showed beside what the case says is true.

    python -m tests.frameworks.jobs.NAME FOLDER [CASE ...]

On a CPU the ranks are real, on gloo. On the simulator or a real GPU there is only rank 0, on NCCL.
"""

import json
import multiprocessing
import os
import signal
import sys
import time
import traceback
from pathlib import Path

import torch

import exporter
import exporter.agent.live
from exporter import api
from tests.support.cuda_sim import controls
from tests.support.processes import free_port

SIMULATED = "CUDA_SIM" in os.environ
PLACE = "simulator" if SIMULATED else os.environ.get("JOB_PLACE", "cpu")  # or "gpu"
ON_CPU = PLACE == "cpu"
DEVICE = "cpu" if ON_CPU else "cuda"
CASE_SECONDS = 400
LATE_SECONDS = 0.4  # by which a slow rank holds up each micro-batch
CASES = {}


def case(name, function, ranks=1, agent="bare", place="cpu", **options):
    """`function` is given the options, and returns the true figures of one step of the whole job.

    The `agent` is started with a "bare" start(), by `mfu-exporter "run"`, which every job runs under, or is "off".
    """
    if place == PLACE:
        CASES[name] = function, ranks, agent, options


def rank():
    return int(os.environ["RANK"])


def world():
    return int(os.environ["WORLD_SIZE"])


def join():
    torch.distributed.init_process_group("gloo") if ON_CPU else controls.join_job(world())


def simulated_figures(step):
    """Runs a step with quick collectives, and one with slow ones. What that one takes longer, it has waited."""

    def now():
        torch.cuda.synchronize()
        return time.perf_counter(), controls.count("product flops"), api.running().snapshot().sync_wait_seconds

    def growth(collective_seconds):
        controls.set_collective_seconds(collective_seconds)
        before = now()
        step()
        return [after - earlier for after, earlier in zip(now(), before, strict=True)]

    quick, slow = growth(0), growth(0.15)
    return {"product_flops": slow[1], "true_wait": slow[0] - quick[0], "shown_wait": slow[2]}


def _train(function, agent, options):
    signal.alarm(CASE_SECONDS)
    torch.manual_seed(0)
    os.environ["MFU_EXPORTER_DISABLED"] = str(int(agent == "off"))
    if agent == "bare":
        exporter.start()
        api.expect = lambda optimizer: None  # which `mfu-exporter run` alone calls
    truth = function(**options)
    if not ON_CPU:
        torch.cuda.synchronize()
    running = api.running()
    exporter.stop()
    return {"truth": truth, "agent": agent, "shown": running and vars(running.snapshot())}


def _be_rank(name, index, port):
    function, ranks, agent, options = CASES[name]
    os.environ.update(dict.fromkeys(("WORLD_SIZE", "LOCAL_WORLD_SIZE"), str(ranks)), MASTER_PORT=str(port))
    os.environ.update(dict.fromkeys(("RANK", "LOCAL_RANK"), str(index)), MASTER_ADDR="127.0.0.1")
    try:
        result = _train(function, agent, options)
    except BaseException:
        result = {"error": traceback.format_exc()}
    Path(f"{name}.{index}.json").write_text(json.dumps(result))
    for helper in multiprocessing.active_children():  # Megatron's saving leaves one, which holds the output open
        helper.kill()
    os._exit(0)


def main():
    folder, *chosen = sys.argv[1:]
    os.chdir(folder)
    for name in chosen or CASES:
        port, children = free_port(), []
        for index in range(CASES[name][1]):
            if not ON_CPU or not (child := os.fork()):  # CUDA does not survive a fork, so it runs one case
                _be_rank(name, index, port)
            children.append(child)
        for child in children:
            os.waitpid(child, 0)
