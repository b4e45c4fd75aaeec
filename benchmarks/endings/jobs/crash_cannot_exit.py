"""Rank 1 fails, but its prefetching thread is no daemon. It never exits, and rank 0 waits for it."""

import queue
import threading

from common import cue, prepare, rank, tokens, update


def prefetch():
    for step in range(1000):
        ready.put({"text" if (rank(), step) == (1, 20) else "input_ids": tokens()})


model, optimizer = prepare()
ready = queue.Queue(2)
threading.Thread(target=prefetch).start()
for step in range(1000):
    if (rank(), step) == (1, 20):
        cue()
    batch = ready.get()["input_ids"]  # HERE
    update(optimizer, model(batch)["loss"])
