"""Working out what the models say about the run: their name, precision, devices and parallel layout."""

from collections.abc import Callable
from dataclasses import replace

import torch
from torch import nn

from ...core.records import ParallelLayout, RunInfo
from ...devices.hardware import HardwareLookup, default_device
from ...devices.peaks import short_dtype
from ...introspection import discovery, libraries, module_info
from ...introspection.heap import HeapScan
from ...introspection.memo import modules_of, one_of_each_class, parameters_of
from ...runtime.errors import ErrorReporter
from ...settings import Settings
from ...torch_compat import capabilities, private_api
from .parallelism import UNKNOWN_LAYOUT, compiles_collectives, layout_of

WATCHED_DEVICES = ("cpu", "cuda", "xpu")  # whose streams, if they have any, are seen to wait


class RunInfoBuilder:
    """The one writer of the RunInfo that each finished step carries."""

    def __init__(
        self,
        settings: Settings,
        errors: ErrorReporter,
        world_size: Callable[[], int],
        on_device: Callable[[torch.device], None],
        on_hardware: Callable[[HardwareLookup], None],
    ) -> None:
        self.info = RunInfo()
        self.distributed = False
        self.waits_after_backward = False  # for other ranks' gradients
        self.under_trainer = False  # whose evaluations can be relied on to call eval()
        self._settings = settings
        self._errors = errors
        self._world_size = world_size
        self._on_device = on_device
        self._on_hardware = on_hardware
        self.devices: list[torch.device] = []
        self._lookup: HardwareLookup | None = None
        self._trainer_uses_cross_entropy = True
        self._loss_is_cross_entropy = False  # if the model gives one

    @property
    def layout(self) -> ParallelLayout:
        return self.info.layout or ParallelLayout()

    @property
    def awaits_hardware(self) -> bool:
        return self._lookup is not None and not self._lookup.is_ready()

    def update(self, roots: list[nn.Module], seen: HeapScan, fallback_devices: list[torch.device]) -> None:
        """`roots` are the trained models."""
        world_size = self._world_size()
        self.distributed = world_size > 1
        own = {id(module) for root in roots for module in modules_of(root)} if seen.trainers else set()
        for trainer in filter(None, map(libraries.describe_trainer, seen.trainers)):
            if id(trainer.model) in own:
                self.under_trainer = True
                self._trainer_uses_cross_entropy = trainer.loss_is_cross_entropy
        self.info = replace(self.info, ranks=world_size, layout=None)  # what stands if the look below fails
        with self._errors.guard("layout"):
            if capabilities.has("layout") or not self.distributed:
                self.info = replace(self.info, layout=layout_of(roots, self._settings.parallelism, world_size, seen))
                if self.info.layout is None:
                    self._errors.warn("unknown_layout", UNKNOWN_LAYOUT)
        if roots:
            self.info = replace(self.info, no_calls_reason="no_forward_seen")
            largest = max(roots, key=discovery.size_of)
            if not self.info.model:  # or else a live call has shown more, such as autocast's precision
                self.update_model(largest, largest)
            else:
                self._update_loss_kind(largest)
        with self._errors.guard("devices"):
            self._update_devices(roots, devices_of(roots) or fallback_devices or [default_device()])
        if self.distributed:
            kinds = [kind for root in roots for kind in one_of_each_class(root)]
            reduces = any(module_info.has_base_named(kind, *libraries.REDUCING_CLASSES) for kind in kinds)
            self.waits_after_backward = reduces and capabilities.has("waits")
            unwatched = not capabilities.has("waits") or any(
                device.type not in WATCHED_DEVICES for device in self.devices
            )
            hides_waits = unwatched or any(compiles_collectives(root, self.layout) for root in roots)
            self.info = replace(self.info, hides_waits=hides_waits)

    def update_model(self, model: nn.Module, whole: nn.Module) -> None:
        """`model` is the largest part of `whole` that is called."""
        self.info = replace(self.info, model=discovery.model_name(model, whole), dtype=_compute_dtype(model))
        self._update_loss_kind(model)

    def _update_loss_kind(self, model: nn.Module) -> None:
        self._loss_is_cross_entropy = self._trainer_uses_cross_entropy and module_info.output_head(model) is not None
        self.info = replace(self.info, language_model=self.info.language_model and self._loss_is_cross_entropy)

    def note_model_loss(self) -> None:
        if self._loss_is_cross_entropy and not self.info.language_model:
            self.info = replace(self.info, language_model=True)

    def note_missed_work(self, misses_work: bool) -> None:
        self.info = replace(self.info, misses_work=misses_work)

    @private_api.unobserved  # a CPU's peak is measured here
    def _update_devices(self, roots: list[nn.Module], found: list[torch.device]) -> None:
        devices = [device for device in dict.fromkeys(found) if device.type not in ("meta", "cpu")]
        devices = devices or [default_device() if _may_be_offloaded(roots) else torch.device("cpu")]
        if devices != self.devices:
            self._on_device(devices[0])
            self._lookup = HardwareLookup(devices, self._settings.peak_flops, self._settings.peak_dtype, self._errors)
            self.info = replace(self.info, hardware=self._lookup.result)
            self.devices = devices
            self._on_hardware(self._lookup)


def _may_be_offloaded(roots: list[nn.Module]) -> bool:
    """Whether weights on the host may still be computed with on a device."""
    return not roots or any(map(module_info.is_sharded, roots))


def devices_of(roots: list[nn.Module]) -> list[torch.device]:
    devices = [parameter.device for root in roots for parameter in parameters_of(root)]
    for root in roots:
        for module in modules_of(root):
            if isinstance(module, nn.DataParallel) and devices:
                devices += [torch.device(devices[0].type, index) for index in module.device_ids]
    return devices


def _compute_dtype(model: nn.Module) -> str:
    weights = [each for each in parameters_of(model) if not nn.parameter.is_lazy(each) and each.is_floating_point()]
    if any("Float8" in type(module).__name__ for module in one_of_each_class(model)):
        return "fp8"
    if not weights:
        return ""
    largest = max(weights, key=lambda parameter: parameter.numel())
    if largest.device.type != "meta" and torch.is_autocast_enabled(largest.device.type):
        return short_dtype(torch.get_autocast_dtype(largest.device.type))
    return short_dtype(libraries.compute_dtype(modules_of(model)) or largest.dtype)
