"""The batch is halved until it fits on the device."""

import time

import torch
from common import limit_device, prepare, update

limit_device(300)
model, optimizer = prepare(torch.nn.Linear(64, 4096, device="cuda"))
rows, steps = 32_768, 0
while steps < 30:
    time.sleep(0.03)
    try:
        update(optimizer, model(torch.randn(rows, 64, device="cuda")).square().mean())
        steps += 1
    except torch.OutOfMemoryError:
        rows //= 2
        print("trying", rows)
