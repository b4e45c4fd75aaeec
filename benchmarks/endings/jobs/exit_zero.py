"""Rank 1 calls sys.exit(0) after training, some seconds before rank 0 has saved and does the same."""

import sys
import time

import torch
from common import batches, leave, prepare, rank, update

model, optimizer = prepare()
for _, batch in batches(30):
    update(optimizer, model(batch)["loss"])
is_first = rank() == 0
leave()
if is_first:
    time.sleep(3)
    torch.save(model.state_dict(), "model.pt")
sys.exit(0)
