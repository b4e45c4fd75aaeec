"""bitsandbytes, which packs quantised weights into one column."""

from .interface import Adapter

ADAPTER = Adapter(
    "bitsandbytes", parameter_shape=lambda parameter: getattr(getattr(parameter, "quant_state", None), "shape", None)
)
