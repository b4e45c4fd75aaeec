"""Counting a tiny model whose FLOPs are known, as the agent would count it in a job."""

from dataclasses import dataclass

import torch
from torch import nn

from ..runtime.errors import ErrorReporter
from ..runtime.exit import Exit
from ..settings import Settings
from ..torch_compat import capabilities

ROWS, LENGTH, WIDTH, WORDS, STEPS = 2, 8, 16, 32, 4
# Six FLOPs for each weight and token: one product in the forward, and two in the backward.
STEP_FLOPS = 6 * ROWS * LENGTH * (WIDTH * WIDTH + WIDTH * WORDS)


@dataclass(frozen=True)
class Count:
    """What the agent made of one step. Without `flops`, `how` is the reason."""

    flops: float | None
    how: str


def count_tiny_model(is_compiled: bool, errors: ErrorReporter) -> Count:
    """On the CPU, with no port. It is compiled by dynamo and AOTAutograd, which need no C++ compiler."""
    if not capabilities.has("steps"):
        return Count(None, "unsupported_torch")
    from ..agent.live import LiveAgent

    model = nn.Sequential(nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WIDTH), nn.ReLU(), nn.Linear(WIDTH, WORDS))
    optimizer = torch.optim.SGD(model.parameters())
    call = torch.compile(model, backend="aot_eager") if is_compiled else model
    ids = torch.arange(ROWS * LENGTH).view(ROWS, LENGTH)
    agent = LiveAgent(Settings(peak_flops=1e12, summary=False), errors)
    try:
        agent.begin_measuring([call])
        for _ in range(STEPS):
            before = agent.snapshot()
            call(ids).sum().backward()
            optimizer.step()
        last = agent.snapshot()
    finally:
        agent.end(Exit())
    if last.mfu is None or last.model_flops is None:
        return Count(None, last.unavailable or "")
    return Count(last.model_flops - (before.model_flops or 0), last.info["flops_source"])
