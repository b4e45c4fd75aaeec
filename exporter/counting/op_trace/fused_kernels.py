"""What a watched forward cannot show: the products that are hidden in kernels."""

import math

from torch import nn

from ...introspection import module_info
from ...torch_compat import private_api
from ..products.terms import WeightRef


def size_and_training(matrix: WeightRef, chosen_experts: int) -> tuple[float, bool]:
    """The weights of `matrix` that one token meets, and whether they are trained."""
    if shape := module_info.linear_shape(matrix.module):
        return math.prod(shape), module_info.is_trained(matrix.module)
    parameter = getattr(matrix.module, matrix.name)
    full = module_info.logical_shape(parameter)
    chosen = (module_info.experts_per_token(matrix.module) or chosen_experts) if is_expert_stack(matrix) else 0
    return math.prod(full) * (chosen / full[0] if chosen else 1), parameter.requires_grad


def sides_of(matrix: WeightRef) -> tuple[int, ...]:
    """Of one expert's, if it is a stack of them."""
    return module_info.linear_shape(matrix.module) or tuple(
        module_info.logical_shape(getattr(matrix.module, matrix.name))[-2:]
    )


def is_expert_stack(matrix: WeightRef) -> bool:
    parameter = private_api.parameter_table(matrix.module).get(matrix.name)
    stacked = parameter is not None and len(module_info.logical_shape(parameter)) == 3
    return stacked and not module_info.is_convolution(matrix.module)


def is_once_per_row(matrix: WeightRef) -> bool:
    """Whether the kind of layer leaves no doubt that each row of its input meets the weight once."""
    module = matrix.module
    return (
        bool(module_info.linear_shape(module))
        or isinstance(module, nn.RNNBase | nn.RNNCellBase)
        or is_expert_stack(matrix)
    )


def holds_gradient(module: nn.Module) -> bool:
    own = private_api.parameter_table(module).values()
    return any(parameter is not None and parameter.is_leaf and parameter.grad is not None for parameter in own)


def got_gradient(matrix: WeightRef) -> bool:
    """Whether the step's backward reached a weight that the forward seemed not to multiply."""
    parameter = private_api.parameter_table(matrix.module).get(matrix.name)
    if parameter is None or not parameter.is_leaf or parameter.grad is None:
        return False
    return bool(module_info.linear_shape(matrix.module)) or not matrix.used_plainly
