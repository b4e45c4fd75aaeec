"""`mfu-exporter perplexity`'s scoring against a plain in-order padded loop, on distilgpt2 and mixed lengths.

    python -m benchmarks.perplexity

Each runs in its own process, with batches of 4, and scores every token, so that both do the same work.
"""

import json
import math
import random
import resource
import sys
import time

import torch

from exporter.tools.perplexity import scoring
from exporter.tools.perplexity.encoding import Encoded
from tests.support.processes import run

BATCH_SIZE, SAMPLES = 4, 48


def plain(model, rows):
    values = []
    with torch.no_grad():
        for first in range(0, len(rows), BATCH_SIZE):
            ids = torch.nn.utils.rnn.pad_sequence(
                [torch.tensor(row) for row in rows[first : first + BATCH_SIZE]], True, -100
            )
            logits = model(input_ids=ids.clamp(min=0), attention_mask=ids >= 0).logits[:, :-1]
            losses = torch.nn.functional.cross_entropy(logits.flatten(0, 1), ids[:, 1:].flatten(), reduction="none")
            values += (losses.view(len(ids), -1).sum(1) / (ids[:, 1:] >= 0).sum(1)).exp().tolist()
    return values


def ours(model, rows):
    samples = [Encoded("", row, [False] + [True] * (len(row) - 1)) for row in rows]
    scores = scoring.score(model, samples, BATCH_SIZE, lambda done: None)
    return [math.exp(loss / count) for loss, count in zip(scores.losses, scores.counts, strict=True)]


def measure(way):
    chooser, (_, model) = random.Random(0), scoring.load("distilbert/distilgpt2", False)
    lengths = [min(512, 8 + int(chooser.lognormvariate(4.3, 0.9))) for _ in range(SAMPLES)]
    rows = [[chooser.randrange(5000) for _ in range(length)] for length in lengths]
    way(model, rows[:1])
    began = time.perf_counter()
    values = way(model, rows)
    return {
        "seconds": time.perf_counter() - began,
        "mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1000,
        "values": values,
    }


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(measure({"plain": plain, "ours": ours}[sys.argv[1]])))
    else:
        old, new = (
            json.loads(run(sys.executable, "-m", "benchmarks.perplexity", way).stdout) for way in ("plain", "ours")
        )
        assert all(math.isclose(*pair, rel_tol=1e-3) for pair in zip(old["values"], new["values"], strict=True))
        print(f"plain loop   {old['seconds']:.1f} s, peak {old['mb']:.0f} MB")
        print(f"mfu-exporter {new['seconds']:.1f} s, peak {new['mb']:.0f} MB")
        print(f"{old['seconds'] / new['seconds']:.2f} times as fast")
        sys.exit(int(old["seconds"] < 1.3 * new["seconds"] or old["mb"] <= new["mb"]))
