"""A Lightning module keeps every batch's features, until the process reaches the limit of its address space."""

import resource

import psutil
import torch
from common import lightning_module, lightning_trainer, tokens

features = []


class Module(lightning_module()):
    def on_train_batch_end(self, output, batch, index):
        if index == 10:
            limit = psutil.Process().memory_info().vms + 300 * 2**20
            resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
        features.append(torch.ones(2 * 2**20))  # HERE


lightning_trainer(max_epochs=1).fit(Module(), torch.utils.data.DataLoader(tokens(400), batch_size=4))
