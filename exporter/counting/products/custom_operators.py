"""Telling from its name whether an operator that is not torch's own may hold a matrix product."""

import re

_OWN_NAMESPACES = (
    "aten",
    "prims",
    "profiler",
    "c10d",
    "_c10d_functional",
    "_c10d_functional_autograd",
    "fsdp",
    "inductor",
)
_NO_PRODUCTS = re.compile(r"norm|rope|rotary|act|glu|gelu|silu|quant|entropy|softmax|permute|gather|reduce|copy")


def may_hide_products(operator: str) -> bool:
    """For a registered operator, named as "namespace::name"."""
    namespace, separator, name = operator.partition("::")
    return bool(separator) and namespace not in _OWN_NAMESPACES and not _NO_PRODUCTS.search(name)
