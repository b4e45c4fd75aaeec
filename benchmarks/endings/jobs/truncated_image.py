"""One file of rank 1's shard is cut short. The error goes from a loader's worker to its rank, and then to mp.spawn."""

import torch
from common import prepare_spawned, tokens, update


class Images(torch.utils.data.Dataset):
    def __init__(self, damaged):
        self.damaged = damaged

    def __len__(self):
        return 200

    def __getitem__(self, index):
        if index == self.damaged:
            raise OSError("image file is truncated (13 bytes not processed)")  # HERE
        return tokens(1)[0]


def train(index):
    model, optimizer = prepare_spawned(index, 2)
    images = Images(damaged=90 if index == 1 else None)
    loader = torch.utils.data.DataLoader(images, batch_size=4, num_workers=1, multiprocessing_context="fork")
    for batch in loader:  # HERE
        update(optimizer, model(batch)["loss"])


if __name__ == "__main__":
    torch.multiprocessing.spawn(train, nprocs=2)
