"""The ranks of mp.spawn have different numbers of batches, which DDP's join allows."""

import torch
from common import batches, leave, prepare_spawned, update


def train(index):
    model, optimizer = prepare_spawned(index, 2)
    with model.join():
        for _, batch in batches(20 + 20 * index):
            update(optimizer, model(batch)["loss"])
    leave()


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
