"""The models that are watched, and what they say about the run."""

import sys
import weakref
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import nn

from exporter.core.records import Call, CallCost, ParallelLayout, RunInfo
from exporter.counting.from_modules import ModuleTreeCounter
from exporter.counting.parallelism import UNKNOWN_LAYOUT, layout_of
from exporter.counting.resolver import CostResolver, given_cost, known_architecture
from exporter.devices.hardware import Hardware, default_device, hardware_of
from exporter.devices.peaks import short_dtype
from exporter.flops.cost import TEXT
from exporter.introspection import discovery, module_info
from exporter.runtime.errors import ErrorReporter
from exporter.settings import Settings
from exporter.torch_compat import private_api

MAX_BYSTANDERS = 4
MAX_SCANS = 32  # each takes a fraction of a second, and some loops make an optimizer for every step
_LANGUAGE_TRAINERS = ("Trainer", "Seq2SeqTrainer", "SFTTrainer")


class TrackedModule:
    """A module whose calls are recorded."""

    def __init__(
        self, module: weakref.ref[nn.Module], whole: nn.Module, settings: Settings, errors: ErrorReporter
    ) -> None:
        self.module, self.whole = module, weakref.ref(whole)
        self.owned = False  # an optimizer updates it; a teacher is not owned
        self.parameters = frozenset(map(id, whole.parameters()))
        self.was_training = False
        self.lightning = hasattr(type(module()), "training_step")
        self._settings, self._errors = settings, errors
        self.pricer: CostResolver | None = None

    def model(self) -> nn.Module:
        """The whole model, or else this module, if it has outlived that."""
        return next(each for each in (self.whole(), self.module()) if each is not None)

    def build_pricer(self, tensor_parallel: int, is_first_model: bool) -> CostResolver:
        """At the first call, by when the model has been sharded, adapted and moved."""
        module = self.module()
        assert module is not None
        self.pricer = CostResolver(self.model(), discovery.signature_of(module), self._settings, self._errors)
        self.pricer.tensor_parallel, self.pricer.counts_batch = tensor_parallel, self.owned
        self.pricer.applies_flops_per_token = is_first_model
        return self.pricer

    def own(self) -> None:
        if not self.owned:
            self.owned, self.pricer = True, None


class ModelRegistry:
    def __init__(
        self,
        settings: Settings,
        errors: ErrorReporter,
        world_size: Callable[[], int],
        wrap_class: Callable[[type], None],
        on_hardware: Callable[[Hardware], None],
    ) -> None:
        self.watches: dict[int, TrackedModule] = {}
        self.setup = RunInfo()
        self.device: torch.device | None = None  # the one whose clock times the steps
        self.world_size = 1
        self.loss_is_cross_entropy = False  # if the model gives one
        self.under_trainer = False  # whose evaluations can be relied on to call eval()
        self._settings, self._errors, self._world_size = settings, errors, world_size
        self._wrap_class, self._on_hardware = wrap_class, on_hardware
        self._roots: list[weakref.ref[nn.Module]] = []
        self._devices: list[torch.device] = []
        self._trained_as_language_model = True
        self._described = False
        self._scans = 0
        self._static_price: CallCost | None = None

    def roots(self) -> list[nn.Module]:
        return [root for reference in self._roots if (root := reference()) is not None]

    def add(self, root: nn.Module, parameters: set[int] | None) -> None:
        """Watches `root`. Its parts that hold any of `parameters` are trained; with None, all of them are."""
        for module, whole in discovery.forward_roots(root):
            key = id(module)
            if key not in self.watches:
                reference = weakref.ref(
                    module, private_api.dynamo_skip_recursive(lambda _, key=key: self.watches.pop(key, None))
                )
                self.watches[key] = TrackedModule(reference, whole, self._settings, self._errors)
                self._wrap_class(type(module))
            if parameters is None or not parameters.isdisjoint(map(id, whole.parameters())):
                self.watches[key].own()
        if (parameters is None or parameters) and not any(known is root for known in self.roots()):
            self._roots = [*map(weakref.ref, self.roots()), weakref.ref(root)]
            self._described = False

    def find(self, optimizer: torch.optim.Optimizer, look_again: bool) -> bool:
        """Watches the models that `optimizer` trains. Returns whether that took watching something new."""
        tensors = [tensor for group in optimizer.param_groups for tensor in group["params"]]
        parameters = set(map(id, tensors))
        before = {key for key, watch in self.watches.items() if watch.owned}
        owners = [root for root in self.roots() if not parameters.isdisjoint(map(id, root.parameters()))]
        if owners and not look_again and parameters <= {id(each) for root in owners for each in root.parameters()}:
            for watch in list(self.watches.values()):
                if not parameters.isdisjoint(watch.parameters):
                    watch.own()
            return False
        if self._scans and not any(isinstance(tensor, nn.Parameter) for tensor in tensors):
            return False
        self._scans += 1
        if self._scans > MAX_SCANS:
            return False
        seen = discovery.scan()
        others = []
        for root in seen.roots:
            with self._errors.guard("discovery"):
                if not parameters.isdisjoint(map(id, root.parameters())):
                    self.add(root, parameters)
                elif any(True for _ in root.children()) and id(root) not in self.watches:
                    others.append(root)
        for root in sorted(others, key=discovery.size_of, reverse=True)[:MAX_BYSTANDERS] if self.roots() else ():
            if discovery.size_of(root):
                self.add(root, set())
        self.describe(seen, [tensor.device for tensor in tensors])
        return any(watch.owned and key not in before for key, watch in list(self.watches.items()))

    def parameters_called(self, calls: list[Call]) -> list[frozenset[int]]:
        called = {price.model for price, _ in calls}
        return [watch.parameters for watch in list(self.watches.values()) if id(watch.whole()) in called]

    def check_all_seen(self) -> None:
        """A trained model whose forward is never seen must not be silently free."""
        watches = [watch for watch in list(self.watches.values()) if watch.owned]
        seen = frozenset().union(*(watch.parameters for watch in watches if watch.pricer is not None))
        for watch in watches if seen else ():
            trained = (each for each in watch.model().parameters() if each.ndim > 1 and each.grad is not None)
            if (
                seen.isdisjoint(watch.parameters)
                and any(True for _ in trained)
                and not module_info.is_embedding(watch.model())
            ):
                self.setup = replace(self.setup, misses_work=True)
                name = type(watch.model()).__name__
                self._errors.warn("unseen", f'{name} is trained but its calls are not seen, so flops_source="estimate"')

    def static_price(self) -> CallCost | None:
        """What a token costs, for a step whose forwards were not seen."""
        if self._static_price is None:
            model = max(self.roots(), key=discovery.size_of, default=None)
            cost = given_cost(model, [TEXT], self._settings)
            if cost is None and model is not None:
                known = known_architecture(model)
                cost = ModuleTreeCounter(model, (TEXT,), known, tensor_parallel=self.tensor_parallel).cost_model()
            self._static_price = CallCost(cost) if cost or model is not None else None
        return self._static_price

    def describe_once(self) -> None:
        if not self._described:
            self.describe(discovery.HeapScan(), [])

    def describe(self, seen: discovery.HeapScan, fallback_devices: list[torch.device]) -> None:
        self._described, self._static_price = True, None
        roots = self.roots()
        self.world_size = self._world_size()
        own = {id(module) for root in roots for module in root.modules()}
        trainers = [trainer for trainer in seen.trainers if id(vars(trainer).get("model")) in own]
        self.under_trainer |= bool(trainers)
        for trainer in trainers:
            author = next(kind for kind in type(trainer).__mro__ if "compute_loss" in vars(kind) or kind is object)
            self._trained_as_language_model = author.__name__ in _LANGUAGE_TRAINERS
        self.setup = replace(self.setup, layout=None)  # what stands if the look below fails
        with self._errors.guard("layout"):
            self.setup = replace(self.setup, layout=layout_of(roots, self._settings.parallelism, self.world_size, seen))
            if self.setup.layout is None:
                self._errors.warn("unknown_layout", UNKNOWN_LAYOUT)
        if roots:
            largest = max(roots, key=discovery.size_of)
            self.setup = replace(self.setup, no_calls_reason="no_forward_seen")
            self.describe_model(largest, keep=True)
        with self._errors.guard("devices"):
            self._describe_devices(_devices_of(roots) or fallback_devices or [default_device()])

    def describe_model(self, model: nn.Module, keep: bool = False) -> None:
        """With `keep`, what a live call showed, such as autocast's precision, is not overwritten."""
        self.setup = replace(
            self.setup,
            model=(keep and self.setup.model) or discovery.model_name(model),
            dtype=(keep and self.setup.dtype) or _compute_dtype(model),
        )
        self.loss_is_cross_entropy = self._trained_as_language_model and module_info.output_head(model) is not None
        self.setup = replace(self.setup, language_model=self.setup.language_model and self.loss_is_cross_entropy)

    def _describe_devices(self, found: list[torch.device]) -> None:
        real = list(dict.fromkeys(device for device in found if device.type != "meta"))
        devices = [device for device in real if device.type != "cpu"] or [
            default_device() if _offloaded(self.roots()) else torch.device("cpu")
        ]
        if devices != self._devices:
            self._devices, self.device = devices, devices[0]
            hardware = hardware_of(devices, self._settings.peak_flops, self._settings.peak_dtype, self._errors)
            self.setup = replace(self.setup, device=hardware.name, devices=len(devices), peak=hardware.peak)
            self._on_hardware(hardware)

    @property
    def tensor_parallel(self) -> int:
        return (self.setup.layout or ParallelLayout()).tensor


def _offloaded(roots: list[nn.Module]) -> bool:
    """Whether weights on the host may still be computed with on a device."""
    sharded = ("FSDPModule", "FullyShardedDataParallel", "DeepSpeedEngine")
    return not roots or any(module_info.has_base_named(module, *sharded) for root in roots for module in root.modules())


def _devices_of(roots: list[nn.Module]) -> list[torch.device]:
    devices = [parameter.device for root in roots for parameter in root.parameters()]
    for root in roots:
        for module in root.modules():
            if isinstance(module, nn.DataParallel) and devices:
                devices += [torch.device(devices[0].type, index) for index in module.device_ids]
    return devices


def _compute_dtype(model: nn.Module) -> str:
    weights = [each for each in model.parameters() if not nn.parameter.is_lazy(each) and each.is_floating_point()]
    if any("Float8" in type(module).__name__ for module in model.modules()):
        return "fp8"
    if not weights:
        return ""
    largest = max(weights, key=lambda parameter: parameter.numel())
    if largest.device.type != "meta" and torch.is_autocast_enabled(largest.device.type):
        return short_dtype(torch.get_autocast_dtype(largest.device.type))
    # Accelerate enters autocast inside the call, where it cannot be seen.
    accelerate: Any = sys.modules.get("accelerate.state")
    if accelerate is not None and any("_original_forward" in vars(module) for module in model.modules()):
        precision = accelerate.AcceleratorState._shared_state.get("_mixed_precision")
        if precision in ("bf16", "fp16", "fp8"):
            return str(precision)
    return short_dtype(next(filter(None, map(private_api.sharded_compute_dtype, model.modules())), largest.dtype))
