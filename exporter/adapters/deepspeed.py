"""DeepSpeed, whose ZeRO stage 3 empties each parameter between its uses."""

from .interface import Adapter

ADAPTER = Adapter(
    "DeepSpeed",
    sharding_classes=("DeepSpeedEngine",),
    parameter_shape=lambda parameter: getattr(parameter, "ds_shape", None),
    hides_gradient=lambda parameter: hasattr(parameter, "ds_shape"),
)
