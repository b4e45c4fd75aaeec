"""Ctrl-C during a slow evaluation. The program saves, and raises it again."""

import time

import torch
from common import batches, cue, prepare, update


def evaluate():
    cue()
    time.sleep(60)


model, optimizer = prepare()
try:
    for _, batch in batches(30):
        update(optimizer, model(batch)["loss"])
    evaluate()
except KeyboardInterrupt:
    torch.save(model.state_dict(), "interrupted.pt")
    raise
