"""What filled the memory in which an allocation has failed, and what the job was doing."""

import os
import traceback
from collections.abc import Iterator
from contextlib import suppress
from threading import get_ident

import torch
from torch import distributed, nn
from torch.optim import Optimizer

from ..core.memory import Batch, HostMemory, OutOfMemory
from ..core.phases import INFERENCE_PHASES
from ..devices.allocator import Holdings, capacity_of, holdings_of
from ..devices.hardware import default_device
from ..flops.cost import MEDIA
from ..introspection import heap, module_info
from ..introspection.memo import cached_inspection, modules_of
from ..introspection.model_memory import model_memory
from ..recording.models.job_setup import can_be_fused
from ..recording.recorder import Recorder
from ..recording.steps.memory_trail import size_of
from ..runtime import memory
from ..runtime.errors import ErrorReporter
from .failed_allocation import KILLED_WORKER, LIBRARY, NO_NVML, FailedAllocation, failed_allocation
from .memory_words import is_near_limit

LEAST_STATE_BYTES = 2**20  # Adam keeps its counts of steps on the host, wherever the weights are
_ALLOCATOR_SETTINGS = ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF", "PYTORCH_HIP_ALLOC_CONF")


def _device_of(failure: FailedAllocation, recorder: Recorder) -> torch.device:
    devices = recorder.models.run.devices
    device: torch.device = next((each for each in devices if each.type != "cpu"), None) or default_device()
    if device.type == "cpu":
        device = torch.device("mps" if "outside" in failure.figures else "cuda")
    return device if failure.device is None else torch.device(device.type, failure.device)


def _holdings(device: torch.device, recorder: Recorder) -> Holdings | None:
    return holdings_of(device) if get_ident() == recorder.phases.thread else None


def _present_figures(holdings: Holdings) -> dict[str, int]:
    """In place of those that a library's message lacks."""
    figures = {"tensors": holdings.tensor_bytes, "reserve": holdings.reserved_bytes - holdings.tensor_bytes}
    if (capacity := capacity_of(holdings)) is not None:
        figures |= {"free": capacity.free_bytes, "total": capacity.total_bytes, "allowed": capacity.allowed_bytes}
    return figures


def _device_figures(failure: FailedAllocation, device: torch.device, recorder: Recorder) -> OutOfMemory:
    """All that the tensors take is `rest_bytes`, until `_with_models` splits it."""
    figures = failure.figures
    settings = "".join(os.environ.get(name, "") for name in _ALLOCATOR_SETTINGS).replace(" ", "")
    report = OutOfMemory(expands_segments="expandable_segments:True" in settings)
    if failure.device is not None:
        report["device"] = failure.device
    if failure.kind == LIBRARY:
        report["by_library"] = True
    if "tensors" not in figures and (holdings := _holdings(device, recorder)) is not None:
        figures = _present_figures(holdings) | figures
    if "tensors" not in figures:
        return report
    report["rest_bytes"] = figures["tensors"]
    if "reserve" in figures:
        report["reserve_bytes"] = figures["reserve"]
    if "total" not in figures:
        return report
    reserved, total = figures["tensors"] + figures.get("reserve", 0), figures["total"]
    free = min(figures.get("free", total), total - reserved - figures.get("outside", 0))
    if "reserve" in figures and figures.get("process", 0) >= reserved > 0:
        report["context_bytes"] = figures["process"] - reserved
        report["other_process_bytes"] = max(0, total - free - figures["process"])
    elif "reserve" in figures:
        report["outside_bytes"] = max(0, total - free - reserved)
    report["limit_bytes"], report["free_bytes"] = total, max(0, free)
    if figures.get("allowed", total) - reserved < free:
        report["limit_bytes"], report["free_bytes"] = figures["allowed"], max(0, figures["allowed"] - reserved)
        report["limited_by"] = "fraction"
    return report


def _host_figures(own: memory.Footprint, worker_bytes: int, use: memory.Use) -> OutOfMemory:
    address_limit = memory.address_limit()
    report = OutOfMemory(rest_bytes=own.held_bytes)
    if address_limit is not None and address_limit - own.address_bytes < use.free_bytes:
        use = memory.Use(own.address_bytes, address_limit)
        report["limited_by"] = "address_space"
    else:
        report["other_process_bytes"] = max(0, use.used_bytes - own.held_bytes - worker_bytes)
        if worker_bytes:
            report["worker_bytes"] = worker_bytes
    return report | OutOfMemory(free_bytes=use.free_bytes, limit_bytes=use.limit_bytes)


def _models(recorder: Recorder) -> tuple[list[nn.Module], list[Optimizer]]:
    """The heap also has the models that are not trained, or not yet. It lacks what gc.freeze() has put aside."""
    seen = heap.HeapScan()
    with suppress(MemoryError):
        seen = heap.scan()
    known = [recorder.boundary.lead, *recorder.setup.optimizers.values()]
    optimizers = {id(each): each for each in (*seen.optimizers, *known) if isinstance(each, Optimizer)}
    return [*seen.roots, *recorder.models.roots()], list(optimizers.values())


@cached_inspection()
def _with_models(report: OutOfMemory, device: torch.device, recorder: Recorder) -> OutOfMemory:
    roots, optimizers = _models(recorder)
    report = report.copy()
    if report.get("during") == "setup" and optimizers and not recorder.models.roots():
        report["during"] = "training"  # whose first forward is not seen if only the first update finds the model
    sizes = model_memory(roots, optimizers, device)
    if not sizes.weight_bytes and sizes.optimizer_bytes < LEAST_STATE_BYTES:  # they are elsewhere, or were not found
        return report
    if "rest_bytes" in report:
        report["rest_bytes"] = max(0, report["rest_bytes"] - sum(sizes[:3]))
    modules = [module for root in roots for module in modules_of(root)]
    return report | OutOfMemory(
        weight_bytes=sizes.weight_bytes,
        gradient_bytes=sizes.gradient_bytes,
        optimizer_bytes=sizes.optimizer_bytes,
        needed_bytes=sizes.needed_bytes,
        is_distributed=distributed.is_available() and distributed.is_initialized() and distributed.get_world_size() > 1,
        is_sharded=any(map(module_info.is_sharded, roots)),
        fusable_optimizer=any(can_be_fused(each, modules) for each in optimizers),
    )


def _was_in_model(error: BaseException) -> bool:
    """In a forward, a backward, or the closure through which an optimizer runs those."""
    names = [frame.f_code.co_name for frame, _ in traceback.walk_tb(error.__traceback__)]
    return any(name in ("forward", "backward") or "closure" in name for name in names)


def _activity(failure: FailedAllocation, device: torch.device, recorder: Recorder) -> OutOfMemory:
    in_model = _was_in_model(failure.error)
    trail, phases, step = recorder.memory, recorder.phases, recorder.boundary.steps_ended
    if device.type == "cpu" and recorder.profiler.device.type != "cpu":  # the steps take another memory
        return {}
    if phases.current == "optimizer" and not in_model:  # only an update that returns leaves that phase
        return OutOfMemory(during="update")
    if trail.in_eval_mode and trail.latest_step == step:
        return OutOfMemory(during="evaluation_with_gradients")
    if phases.state in INFERENCE_PHASES:
        return OutOfMemory(during="inference")
    inputs, largest_before = trail.batch_of(step)
    if inputs:
        unit = "values" if any(each.stream == MEDIA for each in inputs) else "tokens"
        batch = Batch(rows=inputs[0].rows, size=size_of(inputs), unit=unit, largest_before=largest_before)
        return OutOfMemory(during="training", batch=batch)
    if in_model or trail.latest_step != step - 1:  # its forwards are not seen
        return OutOfMemory(during="training")
    return OutOfMemory(during="between_steps" if step else "setup")


def _facts(
    failure: FailedAllocation,
    recorder: Recorder,
    host: HostMemory | None,
    worker_bytes: int,
    own: memory.Footprint,
) -> Iterator[OutOfMemory]:
    """Those that take the least memory to find come first."""
    kind = {KILLED_WORKER: "host", LIBRARY: "device", NO_NVML: "device"}.get(failure.kind, failure.kind)
    device = _device_of(failure, recorder) if kind == "device" else torch.device("cpu")
    if failure.kind == KILLED_WORKER and not (host and is_near_limit(host)):
        return
    if failure.kind == NO_NVML and not ((holdings := _holdings(device, recorder)) and holdings.retries):
        return
    yield OutOfMemory(kind=kind)
    if "asked" in failure.figures:
        yield OutOfMemory(asked_bytes=failure.figures["asked"])
    if kind == "shared":
        return
    if kind == "device":
        figures = _device_figures(failure, device, recorder)
    elif failure.kind == KILLED_WORKER and host:  # whose memory is free by now
        figures = _host_figures(own, worker_bytes, memory.Use(host["used_bytes"], host["limit_bytes"]))
    else:
        figures = _host_figures(own, worker_bytes, memory.tightest_use())
    figures |= _activity(failure, device, recorder)
    yield figures
    yield _with_models(figures, device, recorder)


def report_of(
    error: BaseException,
    errors: ErrorReporter,
    recorder: Recorder,
    host: HostMemory | None,
    worker_bytes: int,
    spare_bytes: int,
) -> OutOfMemory | None:
    """`spare_bytes` is the address space that has been given up since the failure."""
    report = OutOfMemory()
    with errors.guard("diagnosis"), suppress(MemoryError):
        own = memory.footprint()
        own = own._replace(address_bytes=own.address_bytes + spare_bytes)
        if (failure := failed_allocation(error)) is not None:
            for facts in _facts(failure, recorder, host, worker_bytes, own):
                report.update(facts)
    return report or None
