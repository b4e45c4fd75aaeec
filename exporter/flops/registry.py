"""Formulas that users give for their own models."""

import math
from collections.abc import Callable, Iterable
from typing import Any

from .cost import CostModel

Formula = Callable[[Any, list[int]], float]

_formulas: dict[object, Formula] = {}


def register_formula(model: str | type, formula: Formula) -> None:
    """Count `model`, a `model_type` or a module class, with `formula(config, seq_lens) -> FLOPs`.

    The result covers forward and backward. `config` is the model's `config` attribute, or None.
    The formula may be called from any thread.
    """
    if not isinstance(model, str | type):
        raise TypeError(f"model must be a model_type or a module class, not {type(model).__name__}")
    if not callable(formula):
        raise TypeError(f"formula must be a function of (config, seq_lens), not {type(formula).__name__}")
    _formulas[model] = formula


def cost_model(keys: Iterable[object], config: object) -> CostModel | None:
    """The formula of the first of `keys` that has one."""
    formula = next((_formulas[key] for key in keys if isinstance(key, str | type) and key in _formulas), None)
    if formula is None:
        return None

    def checked(lengths: list[int]) -> float:
        flops = formula(config, lengths)
        if not 0 <= flops < math.inf:
            raise ValueError(f"a registered formula returned {flops!r} FLOPs")
        return flops

    return CostModel((), "user", formula=checked)
