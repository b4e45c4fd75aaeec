"""The part of a job's settings that only the training thread can read."""

import weakref
from collections.abc import Callable
from time import process_time, thread_time
from types import CodeType, FrameType
from typing import Any

import torch
from torch import nn
from torch.optim import Adagrad, Optimizer

from ...core.job_settings import JobSettings
from ...introspection import module_info
from ...introspection.memo import cached_inspection, modules_of
from ...runtime.errors import ErrorReporter
from ...torch_compat import capabilities, job_parts, private_api
from .lead_optimizer import in_groups
from .model_registry import ModelRegistry

READ_SECONDS = 2.0
MAX_UNCOMPILED = 64
LEAST_POOL_SHARE = 0.25  # of the process's CPU time, on other threads than this one, once operators are split
_FUSING_DEVICES = ("cpu", "cuda", "xpu", "mps", "hpu")


def can_be_fused(optimizer: Any, modules: list[nn.Module]) -> bool:
    """Whether it is not, and torch would accept fused=True."""
    if not isinstance(optimizer, Optimizer) or "fused" not in optimizer.defaults:
        return False
    if any(group.get("fused") or group.get("differentiable") for group in optimizer.param_groups):
        return False
    devices = ("cpu",) if isinstance(optimizer, Adagrad) else _FUSING_DEVICES
    weights = [weight for weight in in_groups(optimizer) if weight.requires_grad]
    # The gradients may be gone by now, or a table may not have been used yet.
    sparse = {id(getattr(module, "weight", None)) for module in modules if vars(module).get("sparse") is True}
    return all(
        weight.is_floating_point()
        and weight.device.type in devices
        and id(weight) not in sparse
        and (weight.grad is None or weight.grad.layout is torch.strided)
        for weight in weights
    )


class JobSetup:
    """The training thread fills it in as some steps end, and any thread may read it. It catches its own errors."""

    def __init__(self, models: ModelRegistry, errors: ErrorReporter, takes_locations: bool) -> None:
        self.settings = JobSettings()
        self.worker_pids: list[int] = []
        self.epoch_batches = 0  # of the loader, or 0 if that is unknown
        self.ddp: Callable[[], Any] = lambda: None
        self.uncompiled: tuple[CodeType, ...] = ()  # the functions that dynamo has given up on
        self.fetcher: Callable[[], Any] = lambda: None  # the iterator of the latest fetch that was timed
        self.optimizers = weakref.WeakValueDictionary[int, Any]()  # that were seen being made, as under `run`
        self.compiles_update = False
        self._models = models
        self._errors = errors
        self._takes_locations = takes_locations
        self._read_at = -READ_SECONDS
        self._examined: Callable[[], Any] = lambda: self  # the optimizer, which may be None
        self._counted: Callable[[], Any] = lambda: None  # the iterator that `epoch_batches` is of
        self._cpu_seconds = process_time(), thread_time()

    def after_step(self, lead: Any, now: float) -> None:
        if now - self._read_at < READ_SECONDS:
            return
        self._read_at = now
        with self._errors.guard("diagnosis"):
            settings = self.settings | self._threads()
            if lead is not self._examined():
                self._examined = (lambda: None) if lead is None else weakref.ref(lead)
                settings |= self._examine(lead)
            # Since a step has just ended, the latest fetch was not an evaluation's.
            fetcher = self.fetcher() if capabilities.has("settings") else None
            if fetcher is not None and (found := job_parts.loader_of(fetcher)) is not None:
                settings["loader"], self.worker_pids = found
                if fetcher is not self._counted():
                    self._counted = weakref.ref(fetcher)
                    self.epoch_batches = job_parts.batches_of(fetcher)
            self.settings = settings

    def _threads(self) -> JobSettings:
        """Each thread has its own number of them."""
        process_before, own_before = self._cpu_seconds
        self._cpu_seconds = process, own = process_time(), thread_time()
        uses_threads = own - own_before < (1 - LEAST_POOL_SHARE) * (process - process_before)
        return JobSettings(threads=torch.get_num_threads(), uses_threads=uses_threads)

    @private_api.unobserved
    @cached_inspection()
    def _examine(self, lead: Any) -> JobSettings:
        roots = self._models.roots()
        modules = [module for root in roots for module in modules_of(root)]
        ddp = next((each for each in modules if isinstance(each, nn.parallel.DistributedDataParallel)), None)
        self.ddp = (lambda: None) if ddp is None else weakref.ref(ddp)
        return JobSettings(
            fusable_optimizer=can_be_fused(lead, modules),
            foreach_optimizer=isinstance(lead, Optimizer) and bool(lead.defaults.get("foreach")),
            is_sharded=any(map(module_info.is_sharded, roots)),
        )

    @private_api.dynamo_skip_recursive
    def on_recompile_check(self, answer: Any, asker: FrameType) -> None:
        with self._errors.guard("diagnosis"):
            if self._takes_locations and capabilities.has("settings"):
                code = job_parts.given_up_code(answer, asker)
                if code is not None and code not in self.uncompiled:
                    self.uncompiled = (code, *self.uncompiled)[:MAX_UNCOMPILED]
