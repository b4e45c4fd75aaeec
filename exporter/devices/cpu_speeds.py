"""Measuring what a CPU makes of small kernels, beside the large products that give its peak."""

import math
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from .calibration import TORCH_DTYPES
from .peaks import Peak
from .speeds import STREAMING_SHARE, Kernels, Speeds

TRIES, BUDGET_SECONDS = 8, 0.01  # for each kernel
ROWS, WIDTH, HEADS = 1024, 64, 8


def _fastest(work: Callable[[], object]) -> float:
    fastest, deadline = math.inf, time.perf_counter() + BUDGET_SECONDS
    for done in range(TRIES):
        began = time.perf_counter()
        if done > 1 and began > deadline:  # the first try sets the kernel up
            break
        work()
        fastest = min(fastest, time.perf_counter() - began)
    return fastest


def cpu_speeds(peak: Peak) -> Speeds | None:
    """In the precision of its measured `peak`, or None if torch cannot run these kernels.

    They run on a new thread, which has none of the program's modes, and which the program's profiler does not see.
    """
    measured: list[Speeds] = []

    def measure() -> None:
        with suppress(RuntimeError):
            measured.append(_measured(peak))

    thread = threading.Thread(target=measure, name="mfu-exporter-probe")
    thread.start()
    thread.join()
    return measured[0] if measured else None


def _measured(peak: Peak) -> Speeds:
    """It draws no random number."""
    import torch

    with torch.no_grad():
        rows = torch.full((ROWS, WIDTH), 0.01, dtype=getattr(torch, TORCH_DTYPES[peak.dtype]), device="cpu")
        weight, heads, wide = rows[:WIDTH], rows.view(HEADS, -1, WIDTH), rows.repeat(1, 4)
        least = _fastest(lambda: rows[:1] @ weight)
        narrow = _fastest(lambda: rows @ weight)
        streaming = _fastest(lambda: torch.nn.functional.gelu(wide))
        attending = _fastest(lambda: (heads @ heads.mT).softmax(-1) @ heads)

    bytes_per_second = 2 * wide.nbytes / streaming / STREAMING_SHARE
    multiplying = 2 * ROWS * WIDTH**2 / peak.flops_per_second
    moving = math.sqrt(max(narrow**2 - multiplying**2, least**2))
    operand_share = (2 * rows.nbytes + weight.nbytes) / moving / bytes_per_second
    attention_share = 4 * ROWS * (ROWS // HEADS) * WIDTH / attending / peak.flops_per_second
    kernels = Kernels(least, 1, operand_share, min(1.0, attention_share), 0, 0, 1, tile=1)
    return Speeds(kernels, peak.flops_per_second, bytes_per_second, rows.element_size(), "measured")
