"""How far a profile grows the process, and how long it holds up training, when it runs into its limit.

    python -m benchmarks.profile_peak

Each kind of work runs in a process of its own, after a profile has begun, and never calls the model.
"""

import resource
import subprocess
import sys
import time

import torch

import exporter
from exporter.recording.steps.profile_memory import MAX_PEAK_BYTES
from exporter.runtime import memory

TABLE, ONE = torch.rand(100, 8), torch.ones(1)
WORK = {
    "one tiny operator": lambda: ONE.neg_(),
    "nearest neighbours": lambda: (TABLE - TABLE[3]).pow(2).sum(1).topk(2).indices[1].item(),
    "lists of tensors": lambda: torch._foreach_neg([TABLE] * 20),
}


def measure(name):
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters())
    exporter.start(model, port=0, peak_flops=1e11, summary=False)
    for _ in range(4):
        model(TABLE).sum().backward()
        optimizer.step()
    before, longest = memory.resident_bytes(), 0.0
    exporter.profile()
    is_on, began = True, time.perf_counter()
    while is_on:  # the pause can come between any two lines, so all of the loop is timed
        WORK[name]()
        is_on, ended = torch.autograd._profiler_enabled(), time.perf_counter()
        longest, began = max(longest, ended - began), ended
    longest = max(longest, time.perf_counter() - began)
    peak = 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    print(f"{name:20}{peak / 2**20:5.0f} MB of {MAX_PEAK_BYTES / 2**20:.0f}, and a pause of {longest:.1f} s")
    return peak <= MAX_PEAK_BYTES


if __name__ == "__main__":
    if sys.argv[1:]:
        sys.exit(not measure(sys.argv[1]))
    sys.exit(any([subprocess.run([sys.executable, "-m", __spec__.name, name]).returncode for name in WORK]))  # noqa: C419
