"""Weights and gradients fit on the device. Adam's state does not, so no step ever ends."""

import torch
from common import limit_device
from torch import nn

limit_device(450)
model = nn.Sequential(*(nn.Linear(2048, 2048, device="cuda") for _ in range(8)))
optimizer = torch.optim.Adam(model.parameters())
for _ in range(30):
    optimizer.zero_grad()
    model(torch.randn(8, 2048, device="cuda")).square().mean().backward()
    print("backward fits")
    optimizer.step()  # HERE
