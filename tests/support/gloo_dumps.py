"""Real ranks on gloo that go wrong in several ways, and dump their flight recorders: `python gloo_dumps.py FOLDER`."""

import os
import sys
import threading
import time
from contextlib import suppress
from datetime import timedelta
from pathlib import Path

import torch
import torch._inductor.codecache  # which the first dump with frames imports, in each rank
import torch.distributed as dist
from torch._C import _distributed_c10d as c10d

RANKS = 3


def step(group):
    dist.all_reduce(torch.ones(4), group=group)


def save(group):
    dist.all_gather([torch.ones(8) for _ in range(RANKS)], torch.ones(8), group=group)


def finish_epoch(group):
    dist.barrier(group=group)


# What each rank calls after two good steps.
FAULTS = {
    "healthy": (step, step, step),
    "stops": (step, None, step),
    "timed_out": (step, None, step),
    "uneven": (step, finish_epoch, step),
    "one_rank_only": (save, None, None),
}


def settle():
    """Gloo marks a call as finished a moment after it has returned."""
    while b'"retired":false' in c10d._dump_fr_trace_json():
        time.sleep(0.02)


def run(folder, fault, rank):
    folder.mkdir(exist_ok=True)
    store = dist.FileStore(f"{folder}.store", RANKS)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=RANKS)
    group = dist.new_group()
    step(group)
    step(group)
    settle()
    if fault == "timed_out":
        dist.distributed_c10d._set_pg_timeout(timedelta(seconds=1), group)
    if (call := FAULTS[fault][rank]) is not None:

        def attempt():
            with suppress(RuntimeError):
                call(group)

        caller = threading.Thread(target=attempt, daemon=True)
        caller.start()
        while c10d._dump_fr_trace_json().count(b"collective_seq_id") < 3:
            time.sleep(0.02)
        if fault in ("healthy", "timed_out"):
            caller.join()
    if fault == "healthy":
        settle()
    (folder / f"trace_{rank}").write_bytes(c10d._dump_fr_trace())
    Path(f"{folder}_json").mkdir(exist_ok=True)
    Path(f"{folder}_json/trace_{rank}.json").write_bytes(c10d._dump_fr_trace_json())
    store.set(f"dumped {rank}", "")
    store.wait([f"dumped {each}" for each in range(RANKS)])


if __name__ == "__main__":
    os.environ.update(TORCH_FR_BUFFER_SIZE="100", GLOO_SOCKET_IFNAME="lo")
    for fault in FAULTS:
        for rank in range(RANKS):
            if os.fork() == 0:
                run(Path(sys.argv[1], fault), fault, rank)
                os._exit(0)
        assert [os.wait()[1] for _ in range(RANKS)] == [0] * RANKS
