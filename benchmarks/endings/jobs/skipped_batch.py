"""Rank 2 catches an allocation's failure and skips the batch. It reaches the barrier while the others still train."""

import torch
from common import batches, cue, prepare, rank, update

model, optimizer = prepare()
for step, batch in batches(30):
    try:
        torch.empty(2**55 if (rank(), step) == (2, 12) else 1)
        update(optimizer, model(batch)["loss"])
    except RuntimeError as error:
        if "allocate" not in str(error):
            raise
        print("skipping a batch that does not fit")
cue(hangs=True)
torch.distributed.barrier()  # HERE
