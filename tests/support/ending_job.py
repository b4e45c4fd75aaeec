"""Ranks on gloo that end in the way that the first argument names. A comment marks each line that is to be blamed."""

import atexit
import os
import signal
import sys
import threading
import time
from datetime import timedelta

import torch
from torch import distributed

import exporter
from exporter.diagnosis import stalls, verdict_log, watcher

WAY, RANK, SECRET = sys.argv[1], int(os.environ.get("RANK", 0)), "pass" + "word=hunter2"
stalls.GRACE_SECONDS, watcher.REVIEW_SECONDS, watcher.SAMPLE_SECONDS, verdict_log.SILENT_SECONDS = 2.0, 0.2, 0.03, 4.0
is_told_to_stop = []


class Samples(torch.utils.data.Dataset):
    def __len__(self):
        if WAY == "nan":
            return 10_000
        return 11 if (WAY, RANK) == ("uneven", 1) else 12

    def __getitem__(self, index):
        if (WAY, index) == ("worker", 5):
            raise KeyError(SECRET)  # worker
        return torch.ones(4)


def go_wrong():
    if WAY in ("crash", "stuck crash"):
        raise ValueError(SECRET)  # crash
    if WAY == "memory":
        torch.empty(1 << 55)  # memory
    if WAY in ("kill", "freeze", "preemption"):
        os.kill(os.getpid(), {"kill": signal.SIGKILL, "freeze": signal.SIGSTOP}.get(WAY, signal.SIGTERM))
    while WAY == "work" and time.process_time() < began + 10:
        pass


def train():
    global began
    model = torch.nn.Linear(4, 4)
    if distributed.is_initialized() and WAY != "crash":  # DDP would keep the connections of a destroyed group open
        model = torch.nn.parallel.DistributedDataParallel(model)
    exporter.start(peak_flops=1e9)
    optimizer = torch.optim.SGD(model.parameters(), lr=0)
    for step, batch in enumerate(torch.utils.data.DataLoader(Samples(), num_workers=int(WAY == "worker")), 1):
        time.sleep(0.05)
        if step == 8 and int(os.environ.get("CULPRIT", 0)) == RANK:
            batch *= float("nan") if WAY == "nan" else 1
            began = time.process_time()
            go_wrong()
        model(batch).sum().backward()
        if WAY == "crash":
            distributed.all_reduce(model.weight.grad)
        optimizer.step()
        if is_told_to_stop:
            return
    if distributed.is_initialized():
        distributed.barrier()  # uneven


if __name__ == "__main__":
    if WAY == "preemption":
        signal.signal(signal.SIGTERM, lambda *_: is_told_to_stop.append(True))
    if WAY == "stuck crash":
        atexit.register(threading.Event().wait)
        threading.Thread(target=threading.Event().wait).start()
    if "RANK" in os.environ:
        distributed.init_process_group("gloo")
        distributed.distributed_c10d._set_pg_timeout(timedelta(seconds=float(os.environ.get("TIMEOUT", 600))))
    try:
        train()
    finally:
        if WAY == "uneven":
            time.sleep(0.7)  # a new line, which is a sign of life
        if WAY == "crash" and distributed.is_initialized():
            distributed.destroy_process_group()
            time.sleep(4 * (int(os.environ["CULPRIT"]) == RANK))  # longer than a victim waits to hear of it
