"""The few torch functions that take other memory on a GPU than on the CPU, where a step is replayed."""

import re
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from ...devices.speeds import ATTENTION_BACKWARD
from .step import Kernel

ATTENTION = "fused_in_plan"  # under which transformers knows `fused_attention`
# Of the functions that CUDA's autocast runs in fp32 and the CPU's does not, those that language models call.
_IN_FP32 = re.compile(r"(__)?pow(__)?|exp|log(1p)?|rsqrt|reciprocal|(cum)?sum|(log_)?softmax|softplus|layer_norm")
kernels: ContextVar[list[Kernel]] = ContextVar("kernels")  # of the step that is being replayed


def _keys_of_a_query(keys: int, is_causal: bool, window: int | None) -> float:
    reach = min(keys, window or keys)
    return reach - reach**2 / (2 * keys) if is_causal else min(keys, 2 * reach)


class _FlashAttention(torch.autograd.Function):
    """It takes the memory that FlashAttention does. The tensors are batch, heads, length and width."""

    @staticmethod
    def forward(context: Any, query: Tensor, key: Tensor, value: Tensor, keys: float) -> Tensor:
        batch, heads, length, width = query.shape
        result = query.new_empty((batch, length, heads, value.shape[-1])).transpose(1, 2)
        context.save_for_backward(query, key, value, result, query.new_empty(query.shape[:3], dtype=torch.float32))
        flops = 2 * batch * heads * length * keys * (width + value.shape[-1])
        context.kernel = Kernel("attention", query.element_size(), (flops, keys, width))
        kernels.get().append(context.kernel)
        return result

    @staticmethod
    def backward(context: Any, *_: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        query, key, value = context.saved_tensors[:3]
        gradients = torch.empty_like(query), torch.empty_like(key), torch.empty_like(value)
        scratch = [torch.empty_like(query, dtype=torch.float32)]
        if key.shape[1] < query.shape[1]:  # it makes their gradients for every head, and sums those
            scratch += [torch.empty_like(query), torch.empty_like(query)]
        flops, *sizes = context.kernel.sizes
        kernels.get().append(context.kernel._replace(sizes=(ATTENTION_BACKWARD * flops, *sizes)))
        return *gradients, None


def _attend(query: Tensor, key: Tensor, value: Tensor, is_causal: bool, window: int | None = None) -> Tensor:
    if torch.is_autocast_enabled("cpu"):
        query, key, value = (each.to(torch.bfloat16) for each in (query, key, value))
    keys = _keys_of_a_query(key.shape[2], is_causal, window)
    result: Tensor = _FlashAttention.apply(query, key, value, keys)  # type: ignore[no-untyped-call]
    return result


def fused_attention(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, *_: Any, **options: Any
) -> tuple[Tensor, None]:
    """With the signature that transformers gives its attention functions."""
    is_causal = options.get("is_causal")
    is_causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    return _attend(query, key, value, bool(is_causal), options.get("sliding_window")).transpose(1, 2), None


def _scaled_dot_product(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Any = None,
    dropout_p: Any = 0,
    is_causal: bool = False,
    **_: Any,
) -> Tensor:
    return _attend(query, key, value, is_causal)


def _dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """One kernel, which keeps a mask of one byte a value."""
    return torch.native_dropout(input, p, True)[0] if training and p else input


class AsOnAGpu(TorchFunctionMode):
    """Swaps those functions while it is entered."""

    def __torch_function__(
        self, function: Callable[..., Any], types: Any, args: tuple[Any, ...] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        if name == "scaled_dot_product_attention":
            function = _scaled_dot_product
        elif function is nn.functional.dropout:
            function = _dropout
        elif _IN_FP32.fullmatch(name) and torch.is_autocast_enabled("cpu") and _is_in_16_bits(args[0]):
            args = (args[0].float(), *args[1:])
        return function(*args, **(kwargs or {}))


def _is_in_16_bits(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype == torch.bfloat16
