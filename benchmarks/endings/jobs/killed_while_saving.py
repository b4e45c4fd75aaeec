"""SIGKILL takes rank 0 as it gathers a checkpoint, as the kernel's would. That rank serves the node's port."""

import time

from common import batches, cue, prepare, rank, update
from torch import distributed

model, optimizer = prepare()
for step, batch in batches(60):
    update(optimizer, model(batch)["loss"])
    if step == 30:
        if rank() == 0:
            cue()
            time.sleep(60)
        distributed.barrier()
