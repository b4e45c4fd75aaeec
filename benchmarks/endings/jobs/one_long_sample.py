"""Rank 1 draws a sequence whose table of pairs no host could hold."""

import torch
from common import prepare, rank, update
from torch import nn


class Pairs(nn.Module):
    def __init__(self):
        super().__init__()
        self.score = nn.Linear(1, 1)

    def forward(self, sequence):
        scores = self.score(sequence)
        pairs = scores * scores.transpose(1, 2)  # HERE
        return pairs.square().mean()


model, optimizer = prepare(Pairs())
for step in range(60):
    length = 10_000_000 if (rank(), step) == (1, 25) else 100 + step
    update(optimizer, model(torch.rand(1, length, 1)))
