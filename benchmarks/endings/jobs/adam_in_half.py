"""Adam's epsilon is 0 in fp16, so the first update spoils the weights. The job runs to its end."""

import torch
from common import Network, batches, start, update

model = Network().half()
optimizer = torch.optim.Adam(model.parameters())
start()
for step, batch in batches(60):
    loss = model(batch)["loss"]
    update(optimizer, loss)
    print(step, loss.item())
