"""How the job splits one batch over ranks."""

import math
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from torch import nn

from ...core.records import ParallelLayout
from ...counting.priors.from_modules import ModuleTreeCounter
from ...counting.priors.prior_costs import known_architecture
from ...flops.cost import TEXT
from ...introspection import libraries, module_info
from ...introspection.heap import HeapScan
from ...introspection.memo import modules_of, parameters_of
from ...torch_compat import private_api

_TENSOR = ("tp", "tensor", "tensor_parallel", "mp", "model")
_CONTEXT = ("cp", "context", "context_parallel", "sp")
_EXPERT = ("ep", "expert", "expert_parallel")
_DATA_OR_PIPELINE_DIMS = (
    "dp",
    "ddp",
    "fsdp",
    "hsdp",
    "efsdp",
    "data",
    "batch",
    "shard",
    "replicate",
    "ep",
    "etp",
    "expert",
    "pp",
)
UNKNOWN_LAYOUT = (
    "the model seems to be split over ranks in a way that cannot be read, so MFU is absent. Say how, as in "
    "start(parallelism={'tensor': 8}); for plain data parallelism, start(parallelism={})."
)


def _dimensions(mesh: Any) -> list[tuple[str, int]]:
    names = getattr(mesh, "mesh_dim_names", None) or ("",) * mesh.ndim
    return [(name.lower(), size) for name, size in zip(names, mesh.shape, strict=True)]


def _tensor_degree(models: list[nn.Module]) -> int | None:
    """From the meshes of the weights; None if one has a dimension of unknown purpose."""
    degree = 1
    for model in models:
        sharded_by_fsdp = module_info.is_sharded(model)
        for parameter in parameters_of(model):
            if not hasattr(parameter, "placements"):
                continue
            dimensions = _dimensions(parameter.device_mesh)  # type: ignore[attr-defined]
            other = [
                size
                for (name, size), placement in zip(dimensions, parameter.placements, strict=True)
                if name not in _TENSOR + _CONTEXT
                and not name.startswith(_DATA_OR_PIPELINE_DIMS)
                and not placement.is_replicate()
            ]
            # FSDP shards along one dimension, whatever its name; any further one splits the computation.
            has_data_dimension = any(name.startswith(_DATA_OR_PIPELINE_DIMS) for name, _ in dimensions)
            if sharded_by_fsdp and not has_data_dimension:
                other = other[1:]
            if len(other) > 1:
                return None
            degree = max(degree, math.prod(other), *(size for name, size in dimensions if name in _TENSOR))
    return degree


def _looks_tensor_sharded(model: nn.Module) -> bool:
    if any(map(module_info.is_shard, modules_of(model))):
        return True
    known = known_architecture(model)
    return known is not None and ModuleTreeCounter(model, (TEXT,), known).narrower_than_config


def layout_of(
    models: list[nn.Module], given: Mapping[str, int] | None, world_size: int, seen: HeapScan
) -> ParallelLayout | None:
    """None where something suggests model parallelism that cannot be worked out."""
    modules = [module for model in models for module in modules_of(model)]
    own = set(map(id, modules))
    stages = [stage.stage_index for stage in seen.stages if id(getattr(stage, "submod", None)) in own]
    said = libraries.layout(modules) if world_size > 1 else None
    layout = said or ParallelLayout(first_stage=not stages or 0 in stages, pipelined=bool(stages))
    if not layout.pipelined and (given or {}).get("pipeline", 1) > 1:
        layout = replace(layout, pipelined=True, first_stage=not models or any(map(_holds_input_layer, models)))
    if world_size == 1 and given is None:
        return layout

    sizes = [each for mesh in seen.meshes for each in _dimensions(mesh)]
    tensor = layout.tensor if layout.tensor > 1 else _tensor_degree(models)
    if given is None and (tensor is None or (tensor == 1 and not said and any(map(_looks_tensor_sharded, models)))):
        return None
    found = {
        "tensor": tensor or 1,
        "context": max([layout.context, *(size for name, size in sizes if name in _CONTEXT)]),
        "expert": max([layout.expert, *(size for name, size in sizes if name in _EXPERT)]),
    }
    tensor, context, expert = ((given or {}).get(name, size) for name, size in found.items())
    return replace(layout, tensor=tensor, context=context, expert=expert)


def compiles_collectives(model: nn.Module, layout: ParallelLayout) -> bool:
    """DTensors communicate within the forward, unless FSDP alone shards them."""
    only_fsdp = layout.tensor * layout.context * layout.expert == 1 and module_info.is_sharded(model)
    has_dtensors = any(hasattr(parameter, "placements") for parameter in parameters_of(model))
    return has_dtensors and not only_fsdp and any(map(private_api.is_compiled, modules_of(model)))


def _holds_input_layer(model: nn.Module) -> bool:
    """A later stage of a language model has no token table, or only the copy that its head is tied to."""
    indices = [index for module in modules_of(model) if type(index := vars(module).get("layer_idx")) is int]
    if indices and min(indices) > 0:
        return False
    attends = any(map(module_info.attention_size, modules_of(model))) or module_info.output_head(model) is not None
    return any(map(module_info.is_embedding, modules_of(model))) or not attends
