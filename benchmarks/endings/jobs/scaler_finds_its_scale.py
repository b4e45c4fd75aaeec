"""The scaler skips the first dozen updates, and one more whenever it tries a larger scale."""

import torch
from common import batches, prepare

model, optimizer = prepare()
scaler, skipped = torch.amp.GradScaler("cpu", init_scale=2.0**32, growth_interval=5), 0
for _, batch in batches(70):
    with torch.autocast("cpu", torch.float16):
        loss = model(batch)["loss"]
    scale = scaler.get_scale()
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    skipped += scaler.get_scale() < scale
print(f"skipped {skipped}, loss {loss.item()}")
