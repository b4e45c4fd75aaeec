"""The small network as a LightningModule, apart from the other models so that only its users import Lightning."""

import lightning
import torch

from tests.support.models import mlp


class LightningMLP(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = mlp()

    def training_step(self, batch):
        return self.model(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0)
