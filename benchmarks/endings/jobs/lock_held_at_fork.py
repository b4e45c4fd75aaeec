"""The second epoch's worker is forked while a thread holds the decoder's lock, so it waits for ever."""

import threading

import torch
from common import cue, prepare, tokens, update

decoder = threading.Lock()


class Images(torch.utils.data.Dataset):
    def __len__(self):
        return 80

    def __getitem__(self, index):
        with decoder:  # HERE
            return tokens(1)[0]


model, optimizer = prepare()
loader = torch.utils.data.DataLoader(Images(), batch_size=4, num_workers=1, multiprocessing_context="fork")
for _ in range(2):
    for batch in loader:  # HERE
        update(optimizer, model(batch)["loss"])
    decoder.acquire()
    threading.Timer(3, decoder.release).start()
    cue(hangs=True)
