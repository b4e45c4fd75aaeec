"""Reading a model's config, from wherever it is kept, with errors that name the field."""

import json
import os
import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from numbers import Integral
from pathlib import Path
from typing import Any

from ..runtime.files import read_input

MAX_CONFIG_MEBIBYTES = 16
MAX_LAYERS = 10_000
MAX_SIZE = 10**12

# Other spellings of a field: GPT-2's, CPM's, and those of the expert families.
ALIASES = {
    "hidden_size": ("n_embd", "dim_model"),
    "num_hidden_layers": ("n_layer", "num_layers"),
    "num_attention_heads": ("n_head", "num_heads"),
    "num_key_value_heads": ("num_kv_heads",),
    "intermediate_size": ("n_inner", "dim_ff"),
    "head_dim": ("dim_head",),
    "max_position_embeddings": ("n_positions",),
    "num_experts": ("num_local_experts", "n_routed_experts"),
    "num_experts_per_tok": ("experts_per_token",),
    "layer_types": ("layers_block_type",),
    "state_size": ("ssm_state_size",),
    "tie_word_embeddings": ("tied",),
}


def load_config(source: object) -> dict[str, Any]:
    """A transformers config, any object with such attributes, a dict, a path or a hub id, as a dict."""
    if isinstance(source, Mapping):
        return dict(source)
    if isinstance(source, str | os.PathLike):
        return read_config(locate(os.fspath(source)))
    if hasattr(source, "to_dict") and not isinstance(source, type):
        return dict(source.to_dict())
    if hasattr(source, "model_type"):
        return {name: getattr(source, name) for name in dir(source) if not name.startswith("_")}
    raise TypeError(f"config must be a transformers config, a dict, a path or a hub id, not {type(source).__name__}")


def locate(name: str, file_names: Sequence[str] = ("config.json",)) -> Path:
    """The file itself, or the first of `file_names` that the folder or the hub's repository has."""
    path = Path(name).expanduser()
    if path.is_dir():
        return next((path / each for each in file_names if (path / each).exists()), path / file_names[0])
    if path.exists() or path.suffix == ".json" or name.startswith((".", "/", "~")) or name.count("/") > 1:
        return path
    try:
        from huggingface_hub import hf_hub_download
        from huggingface_hub.utils import EntryNotFoundError  # type: ignore[attr-defined]
    except ImportError:
        advice = "to read it as a hub id, install huggingface_hub, or mfu-exporter's `transformers` extra"
        raise ValueError(f"config {name!r} is not a file; {advice}") from None
    try:
        for each in file_names[:-1]:
            with suppress(EntryNotFoundError):
                return Path(hf_hub_download(name, each))
        return Path(hf_hub_download(name, file_names[-1]))
    except Exception as error:
        raise ValueError(
            f"config {name!r} is not a file, and the hub did not give it ({type(error).__name__})"
        ) from error


def read_config(path: Path) -> dict[str, Any]:
    contents = read_input(path, MAX_CONFIG_MEBIBYTES)
    try:
        values = json.loads(contents)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"config {path} is not a JSON config: {error}") from error
    if not isinstance(values, dict):
        raise ValueError(f"config {path} must hold a JSON object")
    return values


def whole_number(name: str, value: object, minimum: int = 1) -> int:
    """`value` as an int, whether it was written 4096, 4096.0 or "4096"."""
    number = float(value) if isinstance(value, str) and value.strip().isdecimal() else value
    if isinstance(number, float) and number.is_integer():
        number = int(number)
    if isinstance(number, bool) or not isinstance(number, Integral) or int(number) < minimum:
        raise ValueError(f"{name} must be a whole number of at least {minimum}, not {reprlib.repr(value)}")
    if int(number) > MAX_SIZE:
        raise ValueError(f"{name} is {reprlib.repr(value)}; the limit is {MAX_SIZE:,}")
    return int(number)


class ConfigView:
    """A config's values, over the defaults of its family."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._values = values
        self._defaults = defaults

    def get(self, name: str) -> Any:
        spellings = [spelling for spelling in (name, *ALIASES.get(name, ())) if spelling in self._values]
        if not spellings:
            return self._defaults.get(name)
        return next((self._values[spelling] for spelling in spellings if self._values[spelling] is not None), None)

    def size(self, name: str, fallback: int | None = None, minimum: int = 1) -> int:
        value = self.get(name)
        if value is not None:
            return whole_number(f"config field {name}", value, minimum)
        if fallback is None:
            also = f" (or {', '.join(ALIASES[name])})" if name in ALIASES else ""
            raise ValueError(f"config field {name}{also} is missing")
        return fallback

    def flag(self, name: str | bool) -> bool:
        """The named field; a family that has no such field passes its fixed answer instead."""
        value = name if isinstance(name, bool) else self.get(name)
        if value is None or isinstance(value, int):
            return bool(value)
        if str(value).strip().lower() not in ("true", "false"):
            raise ValueError(f"config field {name} must be true or false, not {value!r}")
        return str(value).strip().lower() == "true"

    def items(self, name: str) -> list[Any]:
        value = self.get(name)
        if value is not None and not isinstance(value, list | tuple):
            raise ValueError(f"config field {name} must be a list, not {value!r}")
        return list(value or ())

    def item(self, name: str, layer: int) -> Any:
        """From a list with an entry for each layer. None if the config has no such list."""
        entries = self.items(name)
        if entries and layer >= len(entries):
            raise ValueError(f"config field {name} has {len(entries)} entries, fewer than num_hidden_layers")
        return entries[layer] if entries else None

    def layer_type(self, layer: int) -> str | None:
        return None if (listed := self.item("layer_types", layer)) is None else str(listed)

    @property
    def hidden(self) -> int:
        return self.size("hidden_size")
