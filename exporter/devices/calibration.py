"""Measuring a device's peak with matrix products, and keeping the result."""

import hashlib
import json
import math
import os
import time
from pathlib import Path
from typing import Any

from ..runtime.cache import cache_folder
from ..runtime.errors import log_warning
from ..runtime.signals import ignoring, raise_if_from_signal_handler
from .peaks import Peak

FORMAT_VERSION = 1
CPU_BUDGET_SECONDS = 0.12  # for each of two precisions
BUSY_SHARE = 0.2  # of a measurement's time, for which its threads may wait for a core
TORCH_DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
MEASURABLE = tuple(TORCH_DTYPES)


def _seconds_kept_waiting() -> float:
    """For which this process's threads have wanted a core that others had. Only Linux says."""
    waited = 0
    for path in Path("/proc/self/task").glob("*/schedstat"):
        with ignoring(OSError):  # the thread has ended
            waited += int(path.read_text("ascii").split()[1])
    return waited / 1e9


def measure(device: Any, dtype: str, budget_seconds: float) -> Peak:
    import torch

    began, waited_before = time.perf_counter(), _seconds_kept_waiting()
    rate = _best_rate(device, dtype, budget_seconds)
    was_busy = _seconds_kept_waiting() - waited_before > BUSY_SHARE * (time.perf_counter() - began)
    return Peak(rate, dtype, "measured", was_busy and torch.device(device).type == "cpu")


def _best_rate(device: Any, dtype: str, budget_seconds: float) -> float:
    """Of square products of growing size. It draws no random number, and waits for the device."""
    import torch

    on_host = torch.device(device).type == "cpu"
    deadline = time.perf_counter() + budget_seconds
    best, size = 0.0, 128
    with torch.no_grad(), torch.autocast(torch.device(device).type, enabled=False):
        while True:
            # Varied values, since a chip that multiplies constants draws less power and clocks higher.
            ramp = torch.arange(size, dtype=torch.float32, device=device)
            matrix = torch.outer(ramp, ramp + 0.5).remainder(1.7).sub(0.85).to(getattr(torch, TORCH_DTYPES[dtype]))
            product = torch.empty_like(matrix)
            fastest = math.inf
            for _ in range(3):
                began = time.perf_counter()
                torch.mm(matrix, matrix, out=product)
                if not on_host:
                    product[0, 0].item()
                ended = time.perf_counter()
                fastest = min(fastest, ended - began)
                best = max(best, 2 * size**3 / fastest)
                if ended + fastest > deadline:
                    return best
            # Twice the size takes eight times as long, three times over.
            if size < (2048 if on_host else 8192) and ended + 32 * fastest < deadline:
                size *= 2


def cpu_peak(name: str, dtype: str | None) -> Peak | None:
    """Stored, or else measured now. Without `dtype`, the faster of fp32 and bf16.

    A busy machine's is not stored. One thread's quickest product still shows its peak, but several threads have none.
    """
    import torch

    if dtype is not None and dtype not in MEASURABLE:
        return None
    key = cpu_key(name, torch.get_num_threads())
    peaks = []
    for precision in (dtype,) if dtype else ("fp32", "bf16"):
        peak = load(key, precision)
        if peak is None:
            peak = measure("cpu", precision, CPU_BUDGET_SECONDS)
            if not peak.was_busy:
                with ignoring(OSError):  # a read-only home costs only measuring again in the next run
                    store(key, peak)
            elif torch.get_num_threads() > 1:
                return None
        peaks.append(peak)
    return max(peaks, key=lambda peak: peak.flops_per_second)


def cpu_key(name: str, threads: int) -> str:
    return f"{name}, {threads} threads"


def path_of(device: str, dtype: str) -> Path:
    """One file for each measurement, so that ranks which measure at once cannot lose each other's."""
    return cache_folder() / f"peak-{hashlib.sha256(device.encode()).hexdigest()[:16]}-{dtype}.json"


def load(device: str, dtype: str) -> Peak | None:
    """None where there is no such file, or it does not hold a peak."""
    path = path_of(device, dtype)
    try:
        stored = json.loads(path.read_bytes())
        rate = float(stored["flops_per_second"])
        if int(stored["version"]) != FORMAT_VERSION or not 1e6 < rate < 1e20:
            raise ValueError("its version or flops_per_second is out of range")
        return Peak(rate, dtype, "measured")
    except OSError as error:
        raise_if_from_signal_handler(error)
        return None
    except (ValueError, KeyError, TypeError, OverflowError) as error:
        raise_if_from_signal_handler(error)
        log_warning(f"the stored peak {path} is ignored: {error!r}")
        return None


def store(device: str, peak: Peak) -> Path:
    path = path_of(device, peak.dtype)
    path.parent.mkdir(parents=True, exist_ok=True)
    stored = {
        "version": FORMAT_VERSION,
        "device": device,
        "dtype": peak.dtype,
        "flops_per_second": peak.flops_per_second,
    }
    draft = path.with_suffix(f".{os.getpid()}")
    draft.write_text(json.dumps(stored), encoding="utf-8")
    return draft.replace(path)
