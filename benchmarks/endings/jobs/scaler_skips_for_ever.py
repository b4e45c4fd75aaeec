"""Activations outgrow fp16. From then on the loss is NaN, the scaler skips every update, and the job goes on."""

import torch
from common import batches, prepare

model, optimizer = prepare()
scaler = torch.amp.GradScaler("cpu", init_scale=256)
for step, batch in batches(120):
    if step == 25:
        model.words.weight.data *= 1e6
    with torch.autocast("cpu", torch.float16):
        loss = model(batch)["loss"]
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    print(step, loss.item())
