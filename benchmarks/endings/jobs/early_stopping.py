"""Lightning stops long before the epochs that it planned."""

import torch
from common import lightning_module, lightning_trainer, tokens
from lightning.pytorch.callbacks import EarlyStopping


class Module(lightning_module()):
    def validation_step(self, batch, index):
        self.log("val_loss", self.network(batch)["loss"])


trainer = lightning_trainer(max_epochs=100, callbacks=[EarlyStopping("val_loss", min_delta=1, patience=2)])
trainer.fit(Module(), *(torch.utils.data.DataLoader(tokens(rows), batch_size=4) for rows in (40, 8)))
print("epochs:", trainer.current_epoch)
