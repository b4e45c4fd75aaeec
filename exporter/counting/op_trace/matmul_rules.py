"""The matrix products inside each torch function, from the shapes of its arguments."""

import inspect
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor


class Matmul(NamedTuple):
    """One matrix product inside a torch function."""

    macs: float
    left: tuple[Any, ...]  # the tensors that each operand is made from
    right: tuple[Any, ...]
    dims: tuple[int, ...] = ()  # of its loops: batch, rows, inner, columns
    uses: float | None = None  # how many times each weight is used, where that is not macs / weights
    fused_attention: bool = False  # then dims is (batch, queries, keys)
    causal: bool | None = None
    convolution: bool = False


FunctionRule = Callable[[tuple[Any, ...], dict[str, Any], Any], Iterator[Matmul]]


def _operands(args: tuple[Any, ...], kwargs: dict[str, Any], *names: str) -> list[Any]:
    return [args[index] if index < len(args) else kwargs.get(name) for index, name in enumerate(names)]


def _pair(left: Tensor, right: Tensor, result: Tensor) -> Iterator[Matmul]:
    inner = left.shape[-1]
    yield Matmul(result.numel() * inner, (left,), (right,), (*result.shape[:-1], inner, *result.shape[-1:]))


def _matmul(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Matmul]:
    left, right = [value for value in (*args, *kwargs.values()) if isinstance(value, Tensor)][:2]
    return _pair(left, right, result)


def _add_matmul(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Matmul]:
    tensors = [
        value for name, value in (*enumerate(args), *kwargs.items()) if isinstance(value, Tensor) and name != "out"
    ]
    return _pair(tensors[-2], tensors[-1], result)


def _linear(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Matmul]:
    left, right = _operands(args, kwargs, "input", "weight")
    return _pair(left, right, result)


def _grouped(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Matmul]:
    """Each row meets one expert."""
    left, right = args[:2]
    yield Matmul(result.numel() * left.shape[-1], (left,), (right,), uses=0)


def _einsum(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Matmul]:
    operands = list(args[1]) if isinstance(args[1], list | tuple) else list(args[1:])
    inputs, arrow, output = args[0].replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    labelled = []
    for subscripts, operand in zip(inputs.split(","), operands, strict=True):
        before, _, after = subscripts.partition("...")
        labels = [*before, *map(str, range(operand.ndim - len(before) - len(after), 0, -1)), *after]
        sizes.update({label: max(size, sizes.get(label, 0)) for label, size in zip(labels, operand.shape, strict=True)})
        labelled.append(labels)
    wanted = set(output) if arrow else {label for label in sizes if inputs.count(label) == 1}
    held = labelled[0]
    for index in range(1, len(operands)):
        loops = list(dict.fromkeys(held + labelled[index]))
        later = wanted.union(*labelled[index + 1 :])
        summed = [label for label in loops if label not in later and not label.isdigit()]
        if any(label in held and label in labelled[index] for label in summed):  # or else it is elementwise
            dims = tuple(sizes[label] for label in loops)
            yield Matmul(math.prod(dims), tuple(operands[:index]), (operands[index],), dims)
        held = [label for label in loops if label not in summed]


def _convolution(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Matmul]:
    signal, weight = _operands(args, kwargs, "input", "weight")
    yield Matmul(result.numel() * math.prod(weight.shape[1:]), (signal,), (weight,), convolution=True)


def _transposed_convolution(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Matmul]:
    signal, weight = _operands(args, kwargs, "input", "weight")
    yield Matmul(signal.numel() * math.prod(weight.shape[1:]), (signal,), (weight,), convolution=True)


def attention_products(
    dims: tuple[int, int, int], qk: float, v: float, operands: list[tuple[Any, ...]], causal: bool | None
) -> Iterator[Matmul]:
    """`operands` are what the queries, keys, values and additive mask are made from."""
    query, key, value, mask = operands
    for macs, left, right in ((qk, query, key), (v, query + key + mask, value)):
        yield Matmul(math.prod(dims) * macs, left, right, dims, fused_attention=True, causal=causal)


def _scaled_dot_product(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Matmul]:
    query, key, value, mask, _, causal = _operands(args, kwargs, "query", "key", "value", "attn_mask", "", "is_causal")
    batch = query.shape[0] if query.ndim > 2 else 1
    heads = math.prod(query.shape[1:-2])
    return attention_products(
        (batch, query.shape[-2], key.shape[-2]),
        heads * query.shape[-1],
        heads * value.shape[-1],
        [(query,), (key,), (value,), (mask,)],
        True if causal else False if mask is None else None,
    )


def _multi_head(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Matmul]:
    given = inspect.signature(torch.nn.functional.multi_head_attention_forward).bind(*args, **kwargs).arguments
    query, width, mask = given["query"], given["embed_dim_to_check"], given.get("attn_mask")
    made = []
    for name in ("query", "key", "value"):
        source, weight = given[name], given.get(f"{name[0]}_proj_weight")
        weight = given["in_proj_weight"] if weight is None else weight
        yield Matmul(source.numel() * width, (source,), (weight,), uses=source.numel() / source.shape[-1])
        made.append((source, weight))
    dims = (query.shape[1] if query.ndim == 3 else 1, query.shape[0], given["key"].shape[0])
    causal = bool(given.get("is_causal")) or (mask is not None and mask.ndim == 2)
    yield from attention_products(dims, width, width, [*made, (mask,)], causal)
    yield Matmul(query.numel() * width, sum(made, ()), (given["out_proj_weight"],), uses=query.numel() / width)


def _tensordot(args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> Iterator[Matmul]:
    left, right = args[:2]
    yield Matmul(math.isqrt(left.numel() * right.numel() * result.numel()), (left,), (right,), tuple(result.shape))


RULES: dict[str, FunctionRule] = {
    **dict.fromkeys(("matmul", "__matmul__", "linalg_matmul", "mm", "bmm", "mv", "_scaled_mm", "_int_mm"), _matmul),
    **dict.fromkeys(("addmm", "addmm_", "baddbmm", "baddbmm_", "addmv"), _add_matmul),
    **dict.fromkeys(("_grouped_mm", "_scaled_grouped_mm", "grouped_mm", "grouped_mm_fallback"), _grouped),
    **dict.fromkeys(("conv1d", "conv2d", "conv3d"), _convolution),
    **dict.fromkeys(("conv_transpose1d", "conv_transpose2d", "conv_transpose3d"), _transposed_convolution),
    "linear": _linear,
    "einsum": _einsum,
    "tensordot": _tensordot,
    "scaled_dot_product_attention": _scaled_dot_product,
    "multi_head_attention_forward": _multi_head,
}
# These hold products too, which no rule prices.
UNPRICED = frozenset(("bilinear", "cdist", "addbmm", "_sparse_mm", "linalg_multi_dot", "chain_matmul", "__rmatmul__"))
