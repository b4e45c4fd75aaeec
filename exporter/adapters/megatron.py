"""Megatron-core."""

import sys

from .interface import Adapter


def _splits_models() -> bool:
    state = sys.modules.get("megatron.core.parallel_state")
    return state is not None and bool(state.model_parallel_is_initialized())


ADAPTER = Adapter("Megatron", splits_models=_splits_models)
