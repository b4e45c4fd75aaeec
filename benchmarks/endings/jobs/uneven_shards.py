"""Under Lightning's own launcher, rank 1 has fewer batches, and reaches the end of the epoch alone."""

import torch
from common import cue, lightning_module, lightning_trainer, tokens


class Module(lightning_module()):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(tokens(80 if self.global_rank == 1 else 120), batch_size=4)

    def on_train_epoch_end(self):
        cue(hangs=True)
        self.trainer.strategy.barrier()  # HERE


lightning_trainer(max_epochs=2, devices=3, strategy="ddp", use_distributed_sampler=False).fit(Module())
