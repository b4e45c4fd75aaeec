"""The program stops the agent itself, and has more to do afterwards."""

import torch
from common import AGENT, batches, prepare, update

model, optimizer = prepare()
try:
    for _, batch in batches(30):
        update(optimizer, model(batch)["loss"])
finally:
    if AGENT == "start":
        import exporter

        exporter.stop()
torch.save(model.state_dict(), "model.pt")
