"""A handler calls os._exit, so that a failed rank cannot wait in its clean-up. No exit handler runs."""

import os

from common import batches, prepare, rank, update

model, optimizer = prepare()
try:
    for step, batch in batches(60):
        if (rank(), step) == (1, 20):
            raise ConnectionError("the shard server has gone")
        update(optimizer, model(batch)["loss"])
except ConnectionError as error:
    print(error, flush=True)
    os._exit(3)  # HERE
