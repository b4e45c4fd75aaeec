"""SIGKILL takes rank 1 of mp.spawn in the middle of training. The parent has no agent."""

import torch
from common import batches, cue, prepare_spawned, update


def train(index):
    model, optimizer = prepare_spawned(index, 2)
    for step, batch in batches(2000):
        if (index, step) == (1, 30):
            cue()
        update(optimizer, model(batch)["loss"])


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
