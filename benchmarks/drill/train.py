"""A job of the drill: python train.py FAULT STEPS TIMEOUT_SECONDS. FAULT begins after STEPS steps, on the last rank.

A step is mostly sleep, which stands for a GPU's work. The job uses nothing that the released agents lack.
"""

import os
import socket
import sys
import threading
import time
from datetime import timedelta
from pathlib import Path

import torch
from torch import distributed, nn

import exporter
from tests.support.nvml import pretend_gpu

FAULT, HEALTHY_STEPS, TIMEOUT_SECONDS = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
RANK, RANKS = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
STEP_SECONDS = 2
fault = None  # of this rank, once it has begun


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(64, 64)

    def forward(self, rows):
        time.sleep(STEP_SECONDS * (2 if fault in ("slow", "hot") else 1))
        return self.layer(rows).square().mean()


def read_shard():
    time.sleep({"hang": 10**6, "slow loader": STEP_SECONDS}.get(fault, 0))


def decode(record):
    return record["text" if fault == "crash" else "rows"]


def cache(rows):
    return torch.empty(2**58 if fault == "out of memory" else 1), rows


def collate(_):
    read_shard()
    return decode({"rows": torch.randn(256, 64)}) * (torch.nan if fault == "nan" else 1)


def evaluate(network):
    """Rank 0 evaluates alone, and the others wait."""
    network.eval()
    with torch.no_grad():
        while RANK == 0:
            network(torch.randn(256, 64))
    distributed.barrier()


def upload():
    def receive(server):
        with server.accept()[0] as connection:
            while connection.recv(2**20):
                pass

    with socket.create_server(("127.0.0.1", 0)) as server:
        threading.Thread(target=receive, args=(server,), daemon=True).start()
        with socket.create_connection(server.getsockname()) as connection:
            while True:
                connection.sendall(bytes(2**18))
                time.sleep(0.5)


def begin_fault():
    global fault
    if RANK == RANKS - 1:
        fault = FAULT
        Path(__file__).with_name("began").touch()
        Path(os.environ["FAKE_NVML_STATE"]).write_text(FAULT)


pretend_gpu("unlisted" if FAULT == "unknown device" else "aaaa")
exporter.start()
model = network = Network()
if RANKS > 1:
    distributed.init_process_group("gloo", timeout=timedelta(seconds=TIMEOUT_SECONDS))
    model = nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=1e-3)

for step, batch in enumerate(torch.utils.data.DataLoader(range(10**6), collate_fn=collate), 1):
    cache(batch)
    model(batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == HEALTHY_STEPS:
        begin_fault()
        if FAULT in ("finish", "upload"):
            break
        if FAULT == "evaluate":
            evaluate(network)
if FAULT == "upload":
    upload()
if RANKS > 1:
    distributed.destroy_process_group()
