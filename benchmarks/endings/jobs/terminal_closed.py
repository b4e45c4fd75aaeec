"""The terminal closes, and torchrun passes SIGHUP on to its ranks."""

from common import batches, cue, prepare, rank, update

model, optimizer = prepare()
for step, batch in batches(2000):
    if (rank(), step) == (0, 20):
        cue()
    update(optimizer, model(batch)["loss"])
