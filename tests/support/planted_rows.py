"""A job whose time goes to rows of random sizes, each of which it times by itself."""

import gc
import json
import random
import sys
import time
from collections import Counter
from contextlib import contextmanager

from tests.support.processes import cli, run

QUICK_SECONDS = 10
spent = Counter()


@contextmanager
def timing(row):
    began = time.perf_counter()
    yield
    spent[row] += time.perf_counter() - began


def read_corpus(seconds):
    time.sleep(seconds)


def upload(seconds):
    time.sleep(seconds)


def prepare(seconds):
    time.sleep(seconds)


def publish(seconds):
    time.sleep(seconds)


def train(seed, device, seconds):
    import torch

    import exporter
    from exporter.diagnosis import watcher
    from tests.support.gpu import occupy

    class Slow(torch.nn.Linear):
        def forward(self, rows):
            (occupy if device == "cuda" else time.sleep)(0.06)
            return super().forward(rows)

    class Rows(torch.utils.data.IterableDataset):
        def __iter__(self):
            while True:
                with timing("data"):
                    time.sleep(fetch_seconds)
                yield torch.ones(8)

    if seconds <= QUICK_SECONDS:
        watcher.SAMPLE_SECONDS = 0.005  # so that seconds give as many samples as minutes would
    gc.disable()  # a collection that Python makes unasked is in the ledger, and in none of the job's timers
    chance, model = random.Random(seed), Slow(8, 8).to(device)
    fetch_seconds, upload_seconds, save_seconds = (chance.uniform(0.02, 0.06) for _ in range(3))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    exporter.start(model, port=0, peak_flops=1e12, summary=False)
    with timing("startup read_corpus"):
        read_corpus(chance.uniform(1, 2))
    for step, rows in enumerate(torch.utils.data.DataLoader(Rows())):
        loss = model(rows.to(device)).sum()
        loss.backward()
        if device == "cuda":
            prepare(0.03)  # which the device hides
        optimizer.step()
        if not step:
            until = time.monotonic() + seconds
            del spent["data"]
        if time.monotonic() > until:
            break
        loss.item()
        with timing("other upload"):
            upload(upload_seconds)
        if step % 10 == 5:
            with timing("checkpoint"), exporter.phase("checkpoint"):
                time.sleep(10 * save_seconds)
        if step % 20 == 7:
            with timing("gc"):
                gc.collect()
    with timing("ending publish"):
        publish(chance.uniform(1, 2))
    exporter.stop()
    print(json.dumps({"spent": spent, "ended": time.time()}))


def compared(folder, seed, device, seconds=QUICK_SECONDS, **variables):
    """For each planted row, and for the whole, the ledger's seconds and the job's own."""
    began = time.time()
    told = json.loads(
        run(
            sys.executable,
            "-m",
            __name__,
            seed,
            device,
            seconds,
            MFU_EXPORTER_RECORD=folder,
            **{"OMP_NUM_THREADS": 1} | variables,
        ).stdout
    )
    rows = Counter()
    for row in json.loads(cli("summary", folder, "--json").stdout)["ledger"]:
        function = row["location"] and row["part"] in ("startup", "other", "ending") and row["location"].split()[-1]
        rows[f"{row['part']} {function}" if function else row["part"]] += row["seconds"]
    pairs = {row: (rows[row], seconds) for row, seconds in told["spent"].items()}
    return pairs | {"other prepare": (rows["other prepare"], 0), "whole": (rows.total(), told["ended"] - began)}


def disagreements(folder, seed, device):
    pairs = compared(folder, seed, device)
    _, whole = pairs["whole"]
    # A busy machine can take a few tenths of a second from any row.
    allowed = {row: max(0.025 * whole, 0.1 * own) for row, (_, own) in pairs.items()} | {"whole": 0.01 * whole}
    return {row: (ours, own) for row, (ours, own) in pairs.items() if abs(ours - own) > allowed[row]}


if __name__ == "__main__":
    train(int(sys.argv[1]), sys.argv[2], float(sys.argv[3]))
