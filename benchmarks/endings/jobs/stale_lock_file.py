"""Under Trainer, rank 1's collator polls for a cache's lock that a dead process left behind."""

import time
from pathlib import Path

from common import Network, cue, hf_trainer, rank
from transformers import default_data_collator

collated = []


def collate(rows):
    collated.append(len(rows))
    lock = Path(f"shard-{rank()}.lock")
    if (rank(), len(collated)) == (1, 20):
        lock.touch()
        cue(hangs=True)
    while lock.exists():  # HERE
        time.sleep(0.05)  # HERE
    return default_data_collator(rows)


hf_trainer(Network(), data_collator=collate).train()
