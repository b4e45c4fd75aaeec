"""The epoch's last batch has one row, which BatchNorm refuses."""

import torch
from common import prepare, update
from torch import nn


class Tabular(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Linear(16, 1)

    def forward(self, rows):
        hidden = self.first(rows)
        hidden = self.norm(hidden)  # HERE
        return self.last(hidden.relu())


model, optimizer = prepare(Tabular())
for rows in torch.utils.data.DataLoader(torch.randn(161, 8), batch_size=4):
    update(optimizer, model(rows).square().mean())
