"""From a config to a cost model, through the formula table."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from . import registry
from .config import MAX_LAYERS, ConfigView, load_config, whole_number
from .conventions import convention_named
from .cost import CostModel, Term, merged, text_batch
from .families import FAMILIES, SAME_AS, UNSUPPORTED_OPTIONS, Family
from .layers import SizedBlock


class UnknownModelError(ValueError):
    """The config is readable, but the table has no formula for it."""


@dataclass(frozen=True)
class Architecture:
    """A family's blocks, at the sizes of one config."""

    layers: tuple[tuple[SizedBlock, ...], ...]
    embedding: SizedBlock
    final_norm: SizedBlock
    head: SizedBlock
    token_table: int  # weights
    tied: bool

    @property
    def core(self) -> list[SizedBlock]:
        return [*(part for layer in self.layers for part in layer), self.final_norm]

    @property
    def parameters(self) -> int:
        return sum(part.parameters for part in (self.embedding, *self.core, self.head)) - self.tied * self.token_table

    def cost_model(self) -> CostModel:
        core_parameters = sum(part.weights + part.vectors for part in self.core)
        return CostModel(terms_of([*self.core, self.head]), "formula", self.token_table, core_parameters)


def terms_of(parts: Iterable[SizedBlock]) -> tuple[Term, ...]:
    terms = []
    for part in parts:
        each = 2 if part.forward_only else 6
        terms.append(Term("token", each * (part.weights + part.recurrence)))
        if pairs := part.pairs:
            terms.append(Term("pair", each * (pairs.qk + pairs.v), pattern=pairs.pattern))
    return merged(terms)


def _family_of(config: Mapping[str, Any]) -> tuple[Family, ConfigView]:
    model_type = "cpm" if "dim_model" in config else config.get("model_type")
    if not isinstance(model_type, str):
        raise ValueError(f"config field model_type must name the model's family, not {model_type!r}")
    values = config
    if config.get("text_config") is not None:
        is_config = not isinstance(config["text_config"], str | list | int | float)
        text = load_config(config["text_config"]) if is_config else {}
        values = {"tie_word_embeddings": config["tie_word_embeddings"]} if "tie_word_embeddings" in config else {}
        values = {**text, **values}
        model_type = model_type if model_type in SAME_AS else str(text.get("model_type", model_type))
    family = FAMILIES.get(SAME_AS.get(model_type, model_type))
    if family is None:
        raise UnknownModelError(f"no formula for model_type {model_type!r}; add one with exporter.register_formula()")
    for option in UNSUPPORTED_OPTIONS:
        if values.get(option):
            raise UnknownModelError(f"no formula for model_type {model_type!r} with {option}")
    return family, ConfigView(values, family.defaults)


def architecture_of(config: Mapping[str, Any]) -> Architecture:
    """The language model that a config describes, with its language-model head."""
    family, fields = _family_of(config)
    hidden, vocabulary = fields.hidden, fields.size("vocab_size")
    depth = fields.size("num_hidden_layers", len(fields.items("layer_types")) or None)
    if depth > MAX_LAYERS:
        raise ValueError(f"config field num_hidden_layers is {depth}; the limit is {MAX_LAYERS}")
    norm = hidden * (1 + family.norm_bias)
    layers = tuple(
        (
            *(part for block in family.blocks for part in block(fields, layer)),
            SizedBlock("norm", vectors=family.norms * norm),
        )
        for layer in range(depth)
    )
    transform = fields.flag(family.head_transform)
    return Architecture(
        layers=layers,
        embedding=SizedBlock("embedding", vectors=hidden * (vocabulary + sum(map(fields.size, family.lookups)))),
        final_norm=SizedBlock("norm", vectors=norm),
        head=SizedBlock("head", hidden * (vocabulary + hidden * transform), (hidden + norm + vocabulary) * transform),
        token_table=hidden * vocabulary,
        tied=fields.flag("tie_word_embeddings"),
    )


def cost_model_of(source: object) -> CostModel:
    config = load_config(source)
    return registry.cost_model([config.get("model_type")], source) or architecture_of(config).cost_model()


def checked_lengths(name: str, lengths: Any) -> list[int]:
    values = lengths.tolist() if hasattr(lengths, "tolist") else lengths
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise TypeError(f"{name} must be a list of lengths, not {lengths!r}")
    return [
        length if type(length) is int and length >= 0 else whole_number(f"each of {name}", _plain(length), minimum=0)
        for length in values
    ]


def _plain(value: Any) -> object:
    return value.tolist() if hasattr(value, "tolist") else value


def count_flops(config: object, seq_lens: Iterable[int], convention: str = "masked") -> int:
    """The FLOPs of training, forward and backward, on documents of the lengths `seq_lens`.

    `config` is a transformers config, a dict, a path to `config.json` or its folder, or a hub id.
    Raises ValueError or TypeError, naming what is wrong.
    """
    counted_as = convention_named(convention)
    batch = text_batch(checked_lengths("seq_lens", seq_lens))
    return cost_model_of(config).flops(batch, counted_as)
