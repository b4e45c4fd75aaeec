"""A running sum of a metric keeps each step's graph, and so the device fills step by step."""

import time

import torch
from common import limit_device, prepare, update
from torch import nn

limit_device(600)
model, optimizer = prepare(nn.Linear(64, 64, device="cuda"))
probes, total = torch.randn(64, 100_000, device="cuda"), 0
for step in range(200):
    time.sleep(0.03)
    output = model(torch.randn(32, 64, device="cuda"))
    total += (output @ probes).logsumexp(1).mean()  # HERE
    update(optimizer, output.square().mean())
    print("step", step)
