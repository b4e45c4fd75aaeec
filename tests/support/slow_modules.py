"""Modules that are slow in the ways that people write them. Each wraps a real one, and adds to its result."""

import time

import torch
from torch import nn

WIDTH = 32


class Planted(nn.Module):
    """`amount` sets how slow it is."""

    def __init__(self, inner, amount):
        super().__init__()
        self.inner, self.amount = inner, amount

    def __getattr__(self, name):
        try:
            return super().__getattr__(name)
        except AttributeError:
            return getattr(super().__getattr__("inner"), name)

    def forward(self, *args, **kwargs):
        result = self.inner(*args, **kwargs)
        return result + 1e-3 * self.extra(result).mean()


class LoopedExperts(Planted):
    def __init__(self, inner, amount):
        super().__init__(inner, amount)
        self.experts = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(amount))

    def forward(self, *args, **kwargs):
        result = self.inner(*args, **kwargs)
        rows = result.flatten()[: 64 * WIDTH].view(-1, WIDTH)
        chosen, mixed = torch.arange(len(rows)) % len(self.experts), torch.zeros_like(rows)
        for number, expert in enumerate(self.experts):
            (own,) = torch.where(chosen == number % len(rows))
            mixed = mixed.index_add(0, own, expert(rows[own]))
        return result + 1e-3 * mixed.mean()


class UnfusedActivation(Planted):
    def extra(self, result):
        for _ in range(self.amount):
            result = torch.tanh(result) * 0.5 + result * 0.5
        return result


class StepByStepScan(Planted):
    def extra(self, result):
        values = result.flatten()[:WIDTH]
        state = torch.zeros_like(values)
        for _ in range(self.amount):
            state = 0.9 * state + values
        return state


class SlowConvolution(Planted):
    """In fp64 a CPU has no direct kernel, and runs each group as a convolution of its own."""

    def __init__(self, inner, amount):
        super().__init__(inner, amount)
        self.weight_of_groups = nn.Parameter(torch.zeros(amount, 1, 3, 3, dtype=torch.float64))

    def extra(self, result):
        signal = result.flatten()[:64].view(1, 1, 8, 8).double().expand(2, self.amount, 8, 8)
        return nn.functional.conv2d(signal, self.weight_of_groups, groups=self.amount).float()


class WaitsInPython(Planted):
    def extra(self, result):
        time.sleep(self.amount * 1e-4)
        return result


FAULTS = (LoopedExperts, UnfusedActivation, StepByStepScan, SlowConvolution, WaitsInPython)


def _seconds_of(work):
    times = []
    for _ in range(2):
        began = time.perf_counter()
        work()
        times.append(time.perf_counter() - began)
    return min(times)


def plant(model, fault, forward_and_backward, seconds):
    """Wraps a layer from the middle of the model, so that a step takes about so much longer. Returns its path."""
    called = {}
    hooks = [
        module.register_forward_hook(lambda _, inputs, result, path=path: called.update({path: inputs[0].detach()}))
        for path, module in model.named_modules()
        if not list(module.children()) and getattr(getattr(module, "weight", None), "ndim", 0) > 1
        if not isinstance(module, nn.Embedding) and type(module).__name__.startswith(("Linear", "Conv", "FalconLinear"))
    ]
    forward_and_backward()
    for hook in hooks:
        hook.remove()
    path = list(called)[len(called) // 2]
    inner, amount = model.get_submodule(path), 32

    def seconds_with(module):
        return _seconds_of(lambda: module(called[path]).sum().backward())

    for _ in range(2):
        amount = max(8, round(amount * seconds / max(1e-4, seconds_with(fault(inner, amount)) - seconds_with(inner))))
    model.set_submodule(path, fault(inner, amount))
    model.zero_grad()
    return path
