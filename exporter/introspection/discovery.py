"""Finding the models of a process, and the modules whose calls are their forwards."""

import gc
import inspect
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

from torch import nn

from exporter.introspection import module_info
from exporter.introspection.batch_inputs import InputSpec
from exporter.torch_compat import private_api

_ALWAYS_CALLS_ITS_CHILD = ("DistributedDataParallel", "FullyShardedDataParallel")
KNOWN_WRAPPERS = (
    "OptimizedModule",
    "DataParallel",
    "CheckpointWrapper",
    "PeftModel",
    "BaseTuner",
    *_ALWAYS_CALLS_ITS_CHILD,
)
_SOUGHT = {"DeviceMesh": "meshes", "_PipelineStageBase": "stages", "Trainer": "trainers"}


@dataclass
class HeapScan:
    """Objects that say something about the run. They are looked at once, and not kept."""

    roots: list[nn.Module] = field(default_factory=list)  # modules that no other holds
    meshes: list[Any] = field(default_factory=list)
    stages: list[Any] = field(default_factory=list)
    trainers: list[Any] = field(default_factory=list)


def scan() -> HeapScan:
    objects = gc.get_objects()
    # By type(), because isinstance() makes lazy proxies load what they stand for.
    kinds = {}
    for kind in set(map(type, objects)):
        bases = type.__getattribute__(kind, "__mro__")
        sought = "roots" if nn.Module in bases else next(filter(None, (_SOUGHT.get(b.__name__) for b in bases)), None)
        if sought:
            kinds[kind] = sought
    found = HeapScan()
    for thing in objects:
        if type(thing) in kinds:
            getattr(found, kinds[type(thing)]).append(thing)
    built = [module for module in found.roots if "_modules" in vars(module)]
    held = {id(child) for module in built for _, child in private_api.children(module)}
    found.roots = [module for module in built if id(module) not in held]
    return found


def size_of(module: nn.Module) -> int:
    built = (parameter for parameter in module.parameters() if not nn.parameter.is_lazy(parameter))
    return sum(module_info.positive_int_attr(parameter, "ds_numel") or parameter.numel() for parameter in built)


def _has_own_forward(module: nn.Module) -> bool:
    return type(module).forward is not nn.Module.forward or "forward" in vars(module)


def _merely_holds_a_model(module: nn.Module) -> bool:
    """A user's wrapper may call the model in it any number of times, so the model's calls are the ones to count."""
    chain = list(wrapped_chain(module))
    known = module_info.has_base_named(module, "PreTrainedModel", *KNOWN_WRAPPERS) or private_api.is_compiled(module)
    return not known and any(module_info.has_base_named(inner, "PreTrainedModel") for inner in chain[1:])


def runs_its_model_once(module: nn.Module) -> bool:
    outer = takewhile(lambda part: not module_info.has_base_named(part, "PreTrainedModel"), wrapped_chain(module))
    return all(module_info.has_base_named(part, *KNOWN_WRAPPERS) for part in outer)


def forward_roots(module: nn.Module, whole: nn.Module | None = None) -> Iterator[tuple[nn.Module, nn.Module]]:
    """Each module whose call may be the outermost of a forward, with the whole model that such a call stands for.

    Trainers and adapters often bypass the top module, and fused losses call the backbone without its head.
    """
    if private_api.compiles_training_step(inner := private_api.uncompiled(module)):
        yield inner, inner
        return
    if whole is None and _merely_holds_a_model(module):
        yield from forward_roots(list(wrapped_chain(module))[1])
        return
    whole = module if whole is None else whole
    parts = [child for child in module.children() if any(True for _ in child.parameters())]
    is_trainer = hasattr(type(module), "training_step")
    if module_info.has_base_named(module, *_ALWAYS_CALLS_ITS_CHILD):
        yield from forward_roots(
            module.get_submodule("_fsdp_wrapped_module" if hasattr(module, "sharding_strategy") else "module")
        )
        return
    if _has_own_forward(module) or private_api.is_compiled(module):
        yield module, whole
    if private_api.is_compiled(module) or module_info.has_base_named(module, "DataParallel", "ScriptModule"):
        return
    if is_trainer or not _has_own_forward(module):
        for part in parts:
            yield from forward_roots(part)
        return
    backbone = getattr(module, "base_model", None) if module_info.has_base_named(module, "PreTrainedModel") else None
    half = size_of(module) / 2
    for part in parts:
        is_layers = isinstance(part, nn.ModuleList | nn.ModuleDict | nn.Sequential) or not any(
            True for _ in part.children()
        )
        if not is_layers and (part is backbone or size_of(part) >= half):
            yield from forward_roots(part, whole)


def wrapped_chain(module: nn.Module) -> Iterator[nn.Module]:
    """The module, then each that it merely wraps."""
    yield module
    parts = [child for child in module.children() if any(True for _ in child.parameters())]
    if len(parts) == 1 and not any(True for _ in module.parameters(recurse=False)):
        yield from wrapped_chain(parts[0])


def _positional_names(module: nn.Module) -> tuple[str, ...]:
    for inner in wrapped_chain(module):
        try:
            parameters = list(inspect.signature(type(inner).forward).parameters.values())[1:]
        except (TypeError, ValueError):
            continue
        if names := tuple(each.name for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD):
            return names
    return ()


def signature_of(module: nn.Module) -> InputSpec:
    modules = list(module.modules())
    config = next(filter(None, map(module_info.config_of, modules)), None)
    attention = [part for part in modules if "Attention" in type(part).__name__ or module_info.attention_size(part)]
    convolves = any(map(module_info.is_convolution, modules))
    has_embedding = any(map(module_info.is_embedding, modules))
    layered = [part for part in modules if isinstance(part, nn.MultiheadAttention | nn.RNNBase)]
    return InputSpec(
        names=_positional_names(module),
        has_embedding=has_embedding,
        has_attention=(bool(attention or layered) and not convolves)
        or (config is not None and not has_embedding and not convolves),
        encoder_decoder=bool(getattr(config, "is_encoder_decoder", False))
        or any(isinstance(part, nn.Transformer) for part in modules),
        may_be_sequence_first=config is None,
        sequence_first=config is None and bool(layered) and not layered[0].batch_first,
    )


def model_name(module: nn.Module) -> str:
    config = next(filter(None, map(module_info.config_of, wrapped_chain(module))), None)
    if config is not None:
        return str(config.model_type)
    inner = next(
        (part for part in wrapped_chain(module) if not module_info.has_base_named(part, *KNOWN_WRAPPERS)), module
    )
    return type(inner).__name__.removeprefix("FSDP")
