"""What the tests in tests/gpu share, on a real GPU and on the simulator."""

import os
import time
from functools import cache

import pytest
import torch

import exporter
from tests.support.cuda_sim import controls

SIMULATED = "CUDA_SIM" in os.environ
needs_cuda = [pytest.mark.gpu, pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")]
needs_real_gpu = pytest.mark.skipif(SIMULATED, reason="needs kernels that compute")
needs_simulator = pytest.mark.skipif(not SIMULATED, reason="needs the simulator's controls")


def timed(work):
    torch.cuda.synchronize()
    began = time.perf_counter()
    work()
    torch.cuda.synchronize()
    return time.perf_counter() - began


@cache
def _cycles_per_second():
    return max(1e8 / timed(lambda: torch.cuda._sleep(10**8)) for _ in range(5))


def occupy(seconds):
    """Launches a kernel that takes this long. On a real GPU, the first call waits for the device."""
    if SIMULATED:
        controls.occupy(seconds)
    else:
        torch.cuda._sleep(int(seconds * _cycles_per_second()))


def settled(agent):
    """The agent's last snapshot, once the device has finished."""
    torch.cuda.synchronize()
    exporter.stop()
    assert not agent.snapshot().errors
    return agent.snapshot()


class _Occupy(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden, seconds):
        context.seconds = seconds
        occupy(seconds)
        return hidden.view_as(hidden)

    @staticmethod
    def backward(context, gradient):
        occupy(2 * context.seconds)
        return gradient, None


class Layer(torch.nn.Linear):
    def __init__(self, seconds):
        super().__init__(64, 64, bias=False)
        self.seconds = seconds

    def forward(self, hidden):
        return _Occupy.apply(super().forward(hidden), self.seconds) if self.seconds else super().forward(hidden)


class Timed(torch.nn.Module):
    """A language model whose forward keeps the device busy for `seconds`, and its backward for twice that.

    Unlike transformers' models, it never looks at its mask on the host, so the host can run ahead.
    """

    def __init__(self, seconds=0.0, layers=1):
        super().__init__()
        self.words = torch.nn.Embedding(100, 64)
        self.layers = torch.nn.ModuleList(Layer(seconds / layers) for _ in range(layers))
        self.lm_head = torch.nn.Linear(64, 100, bias=False)

    def forward(self, input_ids, attention_mask=None, position_ids=None):
        hidden = self.words(input_ids)
        for layer in self.layers:
            hidden = layer(hidden)
        return self.lm_head(hidden).mean()


TIMED_TOKEN = 6 * 64 * (64 + 100)


class Job:
    """A `Timed` model on the device, with a batch of 11 tokens in 16 slots."""

    def __init__(self, seconds=0.0):
        occupy(0)
        self.model = Timed(seconds).cuda()
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.1)
        mask = torch.tensor([[1] * 8, [1] * 3 + [0] * 5]).cuda()
        self.batch = {"input_ids": torch.ones(2, 8, dtype=torch.long).cuda(), "attention_mask": mask}

    def train(self, steps=1):
        for _ in range(steps):
            self.model(**self.batch).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()
