"""Rank 1 has one batch with no label, whose loss is NaN. Its gradients are 0, and training goes on."""

import torch
from common import batches, leave, prepare, rank, update

model, optimizer = prepare()
for step, batch in batches(40):
    loss = model(batch, torch.full_like(batch, -100) if (rank(), step) == (1, 20) else batch)["loss"]
    update(optimizer, loss)
    print(f"rank {rank()} step {step} loss {loss.item()}\n", end="")
leave()
