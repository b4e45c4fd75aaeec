"""Finding the config of what the user named: a model, a diffusion pipeline or an adapter."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...flops.config import locate, read_config

COUNTED_LIVE = "exporter.start() counts it as it trains"  # advice for what cannot be counted beforehand
ADAPTER_FILE = "adapter_config.json"
# Of a pipeline, the part that is trained.
_MODEL_FILES = ("config.json", "transformer/config.json", "unet/config.json")
# Building takes time and memory for each of these, even without weights.
_LIMITS = (
    (re.compile(r"(^|_)(layers?|blocks|depths?)$|layers_per_|n_layer"), 1000),
    (re.compile(r"(^|_)experts$"), 10_000),
    (re.compile(r"^num_(labels|classes)$"), 10**6),
)


@dataclass(frozen=True)
class ModelSource:
    """What a model is built from."""

    name: str  # as transformers takes it
    config: Mapping[str, Any]
    adapter: Mapping[str, Any] | None  # in the form of PEFT's adapter_config.json

    @property
    def is_timm(self) -> bool:
        return "pretrained_cfg" in self.config

    @property
    def is_diffusers(self) -> bool:
        return "_class_name" in self.config and "model_type" not in self.config


def check_counts(config: Mapping[str, Any]) -> None:
    for name, value in config.items():
        if isinstance(value, dict):
            check_counts(value)
        for pattern, limit in _LIMITS:
            for count in value if isinstance(value, list) else [value]:
                if isinstance(count, int | float) and count > limit and pattern.search(name):
                    raise ValueError(f"config field {name} is over the limit of {limit:,}")


def lora(rank: int, targets: str | None) -> dict[str, Any]:
    names = [name.strip() for name in (targets or "all").split(",")]
    return {
        "peft_type": "LORA",
        "r": rank,
        "target_modules": "all-linear" if names in (["all"], ["all-linear"]) else names,
    }


def adapter_of(folder: str | None, rank: int | None, targets: str | None) -> dict[str, Any] | None:
    """From the flags `--adapter`, `--lora-rank` and `--lora-target`."""
    if rank is None and targets is not None:
        raise ValueError("--lora-target needs --lora-rank")
    if folder is not None and rank is not None:
        raise ValueError("give either --adapter or --lora-rank")
    if rank is not None:
        return lora(rank, targets)
    return None if folder is None else read_config(locate(folder, [ADAPTER_FILE]))


def find_model(name: str, adapter: Mapping[str, Any] | None) -> ModelSource:
    path = locate(name, [*_MODEL_FILES, ADAPTER_FILE])
    config = read_config(path)
    if "peft_type" not in config and path.name != ADAPTER_FILE:
        if adapter is None and Path(name).is_dir() and (beside := path.with_name(ADAPTER_FILE)).exists():
            adapter = read_config(beside)
        return ModelSource(name, config, adapter)
    if adapter is not None:
        raise ValueError(f"{name} is an adapter already; name its base model")
    base, advice = config.get("base_model_name_or_path"), f"give the base as MODEL, with --adapter {name}"
    if not base or not isinstance(base, str):
        raise ValueError(f"{path} names no base model; {advice}")
    try:
        return ModelSource(base, read_config(locate(base, _MODEL_FILES)), config)
    except ValueError as error:
        raise ValueError(f"the adapter's base model is not at hand ({error}); {advice}") from error
