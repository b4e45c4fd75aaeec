"""Rank 2 divides by a count of 0. Its gradients reach every rank, so all have a NaN loss from the next step on."""

from common import batches, leave, prepare, rank, update

model, optimizer = prepare()
for step, batch in batches(70):
    observations = 0 if (rank(), step) == (2, 20) else 4
    loss = model(batch)["loss"] * observations / observations
    update(optimizer, loss)
    print(f"rank {rank()} step {step} loss {loss.item()}\n", end="")
leave()
