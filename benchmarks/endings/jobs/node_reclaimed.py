"""Rank 1's node gets SIGTERM. It saves after the step and exits with 0, and rank 0 loses its connection."""

import signal
import sys
import threading

import torch
from common import batches, cue, prepare, rank, update

model, optimizer = prepare()
reclaimed = threading.Event()
signal.signal(signal.SIGTERM, lambda *_: reclaimed.set())
for step, batch in batches(2000):
    if (rank(), step) == (1, 20):
        cue()
    update(optimizer, model(batch)["loss"])
    if reclaimed.is_set():
        torch.save(model.state_dict(), "last.pt")
        print("saved for the next launch")
        sys.exit(0)
