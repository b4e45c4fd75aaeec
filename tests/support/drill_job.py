"""A job for the fault drill: python drill_job.py FOLDER ddp|fsdp2|single. The file FOLDER/fault says what goes wrong.

Most of a step is sleep, standing for a GPU's work, so that a busy test machine does not look like a fault.
"""

import atexit
import itertools
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import exporter
from exporter.devices import sensors, speeds
from tests.support.models import llama, mask_of, tokens
from tests.support.nvml import pretend_gpu

FOLDER, LAYOUT, RANK = Path(sys.argv[1]), sys.argv[2], int(os.environ.get("RANK", 0))
STEP_SECONDS = 0.25


def fault():
    return (FOLDER / "fault").read_text()


def batch_of(_):
    time.sleep(2 * STEP_SECONDS * (fault() == "slow loader"))
    ids = tokens(2, 16)
    return {
        "input_ids": ids,
        "labels": ids,
        "attention_mask": mask_of([16, 16] if fault() != "padding" else [4, 4], 16),
    }


def compute(*_):
    time.sleep(STEP_SECONDS * (3 if RANK == 1 and fault() in ("slow rank", "hot") else 1))
    if RANK == 1 and fault() == "raise":
        raise torch.OutOfMemoryError
    while RANK == 1 and fault() == "hang":
        time.sleep(0.1)


sensors.POLL_SECONDS = 0.3
if RANK == 1:
    os.environ["FAKE_NVML_STATE"] = str(FOLDER / "fault")
pretend_gpu()
# The GPU that stands in is as slow as the peak below, so that the job has an attainable MFU.
speeds.KERNELS["H200-SXM"] = replace(speeds.KERNELS["H200-SXM"], least_seconds=0.003)
(FOLDER / f"{RANK}.pid").write_text(str(os.getpid()))
# The drill scrapes twice a second. A quicker exit would let it see a sibling fail within the rules' second of doubt.
atexit.register(time.sleep, 2)
exporter.start(peak_flops=1e9)

model = llama(num_hidden_layers=1)
model.model.layers[0].mlp.register_forward_hook(compute)
trained = model
if LAYOUT != "single":
    dist.init_process_group("gloo")
    trained = torch.nn.parallel.DistributedDataParallel(model) if LAYOUT == "ddp" else fully_shard(model)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

for step, batch in enumerate(torch.utils.data.DataLoader(range(10**6), collate_fn=batch_of)):
    trained(**batch).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if fault() == "pauses" and step % 12 == 11:
        with torch.no_grad():
            for held_out in itertools.repeat(batch, 4):
                model.eval()(**held_out)
        model.train()
        with exporter.phase("checkpoint"):
            torch.save(batch, FOLDER / f"{RANK}.checkpoint")
            time.sleep(1.5)
    finished = torch.tensor(int(fault() == "finish"))
    if LAYOUT != "single":
        dist.all_reduce(finished)
    if finished:
        break
if LAYOUT != "single":
    dist.destroy_process_group()
