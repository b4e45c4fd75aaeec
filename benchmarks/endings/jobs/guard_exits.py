"""The program's own guard sees an infinite loss on rank 1, and exits before backward."""

import math
import sys

from common import batches, prepare, rank, update


def train_one_epoch(model, optimizer):
    for step, batch in batches(60):
        boxes = 0 if (rank(), step) == (1, 20) else 4
        loss = model(batch)["loss"] / boxes
        if not math.isfinite(loss.item()):
            print(f"Loss is {loss.item()}, stopping training")
            sys.exit(1)  # HERE
        update(optimizer, loss)


train_one_epoch(*prepare())
