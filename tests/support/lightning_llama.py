"""T as a LightningModule. It is apart from the other models so that only its users import Lightning."""

import lightning
import torch

from tests.support.models import llama


class LightningLlama(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = llama()

    def training_step(self, batch, index):
        return self.model(**batch, labels=batch["input_ids"]).loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)
