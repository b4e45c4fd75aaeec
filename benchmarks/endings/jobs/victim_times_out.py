"""Rank 1 waits for a server that never answers. Rank 0, on another node, dies of the group's timeout."""

import socket
from datetime import timedelta

from common import batches, cue, prepare, rank, update

client, server = socket.socketpair()


def report(step):
    client.sendall(b"%d" % step)
    return client.recv(2)  # HERE


model, optimizer = prepare(timeout=timedelta(seconds=62))
for step, batch in batches(60):
    update(optimizer, model(batch)["loss"])
    if (rank(), step) == (1, 20):
        cue(hangs=True)
    else:
        server.sendall(b"ok")
    report(step)
