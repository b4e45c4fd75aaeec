"""Rank 1 fails, leaves the group and cleans up slowly. So the first traceback is rank 0's, on another node."""

import time

from common import Network, batches, rank, start
from torch import distributed, optim

NAMES = ["cat", "dog"]


def train(model, optimizer):
    for step, batch in batches(60):
        label = 2 if (rank(), step) == (1, 20) else 0
        batch[0, 0] = len(NAMES[label])  # HERE
        model(batch)["loss"].backward()
        for parameter in model.parameters():  # DDP would keep the group's connections open
            distributed.all_reduce(parameter.grad)
        optimizer.step()
        optimizer.zero_grad()


start()
network = Network()
sgd = optim.SGD(network.parameters(), lr=0.01)
distributed.init_process_group("gloo")
has_uploads = rank() == 1
try:
    train(network, sgd)
finally:
    distributed.destroy_process_group()
    if has_uploads:
        time.sleep(4)
