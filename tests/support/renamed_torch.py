"""Trains under an agent that expects one of torch's names to be another, as it would after torch had renamed it.

Each line of the input is a place and a name of the table of features. For each, a fork of this process, which has not
imported the agent yet, prints what happened as a line of JSON.
"""

import importlib.machinery
import io
import json
import logging
import os
import pkgutil
import re
import sys
import traceback
import urllib.request

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

ROWS, WIDTH, STEPS = 4, 16, 6
LAYER_FLOPS = 2 * ROWS * WIDTH * WIDTH  # of one forward
KNOWS_TORCH = re.compile(r"exporter/(torch_compat/|adapters/(pytorch|fsdp)\.py|diagnosis/stacks\.py)")


class Stack(nn.Module):
    def __init__(self, recomputes):
        super().__init__()
        self.first, self.again = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.depth, self.recomputes = 1, recomputes

    def block(self, hidden):
        return self.again(hidden).tanh()

    def forward(self, inputs):
        hidden = self.first(inputs)
        for _ in range(self.depth):
            hidden = checkpoint(self.block, hidden, use_reentrant=False) if self.recomputes else self.block(hidden)
        return hidden


def train(way, exporter=None):
    """The weights, and what the agent showed of the last step."""
    torch.manual_seed(0)
    torch._dynamo.reset()
    model = Stack(recomputes=way == "recomputes")
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    call = torch.compile(model, backend="aot_eager") if way == "compiled" else model
    agent, snapshots = exporter and exporter.start(call, port=0, peak_flops=1e12, summary=False), []
    for step, batch in enumerate(torch.utils.data.DataLoader(torch.rand(ROWS * STEPS, WIDTH), ROWS)):
        if way == "deepens" and step == 3:
            model.depth = 4
        call(batch).square().mean().backward()
        optimizer.step()
        optimizer.zero_grad()
        torch.save(batch, io.BytesIO())
        snapshots.append(agent and agent.snapshot())
    shown = {"weights": [each.tolist() for each in model.parameters()]}
    if agent is not None:
        before, last = snapshots[-2:]
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        shown["page"] = opener.open(f"http://127.0.0.1:{agent.port}/metrics").read().decode()
        shown |= {"unavailable": last.unavailable, "source": last.info.get("flops_source"), "errors": last.errors}
        for name in ("model_flops", "recomputed_flops") if last.mfu is not None else ():
            shown[name] = (getattr(last, name) - (getattr(before, name) or 0)) / LAYER_FLOPS
        exporter.stop()
    return shown


def rename(place, names):
    if place.endswith("ProfilerEvent"):  # whose methods have names that the agent uses for its own things too
        delattr(pkgutil.resolve_name(place), names)
        return
    words = re.compile(rf"\b({'|'.join(name.rpartition('.')[2] for name in names.split('|'))})\b")
    get_code = importlib.machinery.SourceFileLoader.get_code

    def renamed_code(loader, module):
        if KNOWS_TORCH.search(loader.path) and words.search(source := loader.get_source(module)):
            return compile(words.sub(r"\1_renamed", source), loader.path, "exec")
        return get_code(loader, module)

    importlib.machinery.SourceFileLoader.get_code = renamed_code


def outcome(plain):
    warnings = []
    logging.getLogger("exporter").addFilter(lambda record: warnings.append(record.getMessage()))
    import exporter
    from exporter.torch_compat import capabilities

    ways = {way: train(way, exporter) for way in plain}
    for way, shown in ways.items():
        shown["same_bits"] = shown.pop("weights") == plain[way]["weights"]
    return {"ways": ways, "off": list(capabilities.turned_off()), "warnings": warnings}


if __name__ == "__main__":
    import msgspec, numpy, prometheus_client, psutil, wrapt  # noqa: E401, F401, I001

    plain = {way: train(way) for way in ("recomputes", "deepens", "compiled")}
    for line in sys.stdin:
        if not (child := os.fork()):
            try:
                if line.split():
                    rename(*line.split())
                print(json.dumps(outcome(plain)), flush=True)
            except BaseException:
                print(json.dumps({"raised": traceback.format_exc()}), flush=True)
            os._exit(0)
        if status := os.waitpid(child, 0)[1]:
            print(json.dumps({"raised": f"the process ended with status {status}"}), flush=True)
