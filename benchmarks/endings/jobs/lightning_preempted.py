"""Lightning takes SIGTERM with its own handler, ends the batch, and exits with 0."""

import torch
from common import cue, lightning_module, lightning_trainer, tokens


class Module(lightning_module()):
    def on_train_batch_start(self, batch, index):
        if index == 20:
            cue()


lightning_trainer(max_epochs=1).fit(Module(), torch.utils.data.DataLoader(tokens(8000), batch_size=4))
