"""Rank 1 fails, leaves the group and cleans up slowly. So the first traceback is rank 0's, on another node."""

import time

from common import batches, prepare, rank, update
from torch import distributed

NAMES = ["cat", "dog"]


def train():
    model, optimizer = prepare()
    for step, batch in batches(60):
        label = 2 if (rank(), step) == (1, 20) else 0
        batch[0, 0] = len(NAMES[label])  # HERE
        update(optimizer, model(batch)["loss"])


try:
    train()
finally:
    has_uploads = rank() == 1
    distributed.destroy_process_group()
    if has_uploads:
        time.sleep(3)
