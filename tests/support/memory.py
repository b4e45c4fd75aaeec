"""What the tests of memory share. As a program, it runs jobs of two simulated ranks out of memory."""

import gc
import json
import sys

import pytest
import torch
from torch import nn

import exporter
from exporter.diagnosis.memory import MemoryWatch
from exporter.recording import active
from exporter.runtime.errors import ErrorReporter

WIDTH = 1024
TABLE, ADAPTER = 4 * 16384 * WIDTH, 4 * 2 * 8 * WIDTH  # in bytes


class Tied(nn.Module):
    """Its head is its table. Each token keeps `kept` bytes until the forward returns."""

    def __init__(self, device, kept=0, is_adapted=False):
        super().__init__()
        self.table = nn.Embedding(16384, WIDTH, device=device).requires_grad_(not is_adapted)
        self.head = nn.Linear(WIDTH, 16384, bias=False, device="meta")
        self.head.weight = self.table.weight
        shapes = ((WIDTH, 8), (8, WIDTH)) if is_adapted else ()
        self.adapter = nn.Sequential(*(nn.Linear(*shape, bias=False, device=device) for shape in shapes))
        self.kept = kept

    def forward(self, input_ids):
        kept = [torch.empty(self.kept, dtype=torch.uint8, device=input_ids.device) for _ in range(input_ids.numel())]
        return self.head(self.adapter(self.table(input_ids))).mean() * len(kept)


class Strict(ErrorReporter):
    def report(self, component, error):
        raise error


def watch(*model):
    exporter.start(*model, peak_flops=1e12)
    return MemoryWatch(active.recorder, Strict(), lambda: 3)


def failure_of(memory, work):
    """The report, and the exception's message."""
    with pytest.raises((RuntimeError, MemoryError)) as caught:
        work()
    return memory.out_of_memory(caught.value), str(caught.value)


def _on_two_ranks(wrap):
    gc.collect()
    memory, model = watch(), wrap(Tied("cuda", kept=2**30))
    optimizer = torch.optim.AdamW(model.parameters())

    def train():
        for tokens in (2, 2, 2, 100):
            model(torch.ones(1, tokens, dtype=torch.long, device="cuda")).backward()
            optimizer.step()

    report, _ = failure_of(memory, train)
    exporter.stop()
    return report


if __name__ == "__main__":
    from torch.distributed.fsdp import fully_shard

    from tests.support.cuda_sim import controls

    controls.join_job(2)
    sys.stdout.write(json.dumps([_on_two_ranks(wrap) for wrap in (nn.parallel.DistributedDataParallel, fully_shard)]))
