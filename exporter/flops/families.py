"""The formula table. Defaults are those of each family's config class in transformers."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from .config import ConfigView
from .layers import (
    Attention,
    BlockSizer,
    Experts,
    Flag,
    LayerTest,
    Mamba2,
    Mlp,
    PerLayerChoice,
    always,
    gated_delta_net,
    indexer,
    latent_attention,
    nothing,
    sparse_attention,
)


@dataclass(frozen=True)
class Family:
    """How the models of one `model_type` are built."""

    blocks: tuple[BlockSizer, ...]  # of one layer
    norms: int = 2  # in one layer
    norm_bias: bool = False
    lookups: tuple[str, ...] = ()  # fields that size the embedding tables other than the tokens'
    head_transform: Flag = False  # BERT's dense layer, norm and bias before the vocabulary
    defaults: Mapping[str, Any] = field(default_factory=dict)


def all_but_every(name: str, period: int) -> LayerTest:
    return lambda fields, layer: (layer + 1) % fields.size(name, period) != 0


def upper_layers(fields: ConfigView, layer: int) -> bool:
    return fields.flag("use_sliding_window") and layer >= fields.size("max_window_layers", 28, minimum=0)


def window_enabled(fields: ConfigView, layer: int) -> bool:
    return fields.flag("use_sliding_window")


def on_sparse_step(fields: ConfigView, layer: int) -> bool:
    return layer not in fields.items("mlp_only_layers") and (layer + 1) % fields.size("decoder_sparse_step", 1) == 0


def after_dense_layers(fields: ConfigView, layer: int) -> bool:
    if listed := fields.item("mlp_layer_types", layer):
        return bool(listed != "dense")
    return layer >= fields.size("first_k_dense_replace", minimum=0)


def has_own_indexer(fields: ConfigView, layer: int) -> bool:
    """A layer without one uses the keys that the layer before it picked."""
    if listed := fields.item("indexer_types", layer) or str(fields.get("index_topk_pattern") or "")[layer : layer + 1]:
        return listed in ("full", "F")
    skipped = fields.size("index_skip_topk_offset", 2, minimum=0)
    return max(layer - skipped + 1, 0) % fields.size("index_topk_freq", 1) == 0


def has_rotary_positions(fields: ConfigView, layer: int) -> bool:
    listed = fields.item("no_rope_layers", layer)  # despite the name, 1 marks a layer that has them
    return all_but_every("no_rope_layer_interval", 4)(fields, layer) if listed is None else bool(listed)


def interleaved_experts(fields: ConfigView, layer: int) -> bool:
    if fields.get("moe_layers") is not None:
        return layer in fields.items("moe_layers")
    return (layer + 1) % fields.size("interleave_moe_layer_step", 1) == 0


def linear_layer(fields: ConfigView, layer: int) -> bool:
    listed = fields.layer_type(layer)
    return listed == "linear_attention" if listed else all_but_every("full_attention_interval", 4)(fields, layer)


def layer_is(*names: str) -> LayerTest:
    """For Nemotron-H, whose layers are named in a list or spelt in a string, a letter each."""

    def rule(fields: ConfigView, layer: int) -> bool:
        kind = fields.layer_type(layer) or str(fields.get("hybrid_override_pattern") or "")[layer : layer + 1]
        if not kind:
            raise ValueError("config field layers_block_type (or hybrid_override_pattern) is missing or too short")
        return kind in names

    return rule


TIED = {"tie_word_embeddings": True}
GEMMA = {**TIED, "head_dim": 256, "sliding_window": 4096}
# Published Gemma 3 configs leave out every field that has its default value.
GEMMA3 = {**GEMMA, "vocab_size": 262_208, "num_attention_heads": 8, "num_key_value_heads": 4}
SHARED = {"n_shared_experts": 1}

GATED = Mlp()
EXPERT = Mlp(width="moe_intermediate_size")
QWEN2_ATTENTION = Attention(bias=True, out_bias=False, sliding=upper_layers)
QWEN_EXPERTS = Experts(EXPERT, Mlp(width="shared_expert_intermediate_size", group="experts"), shared_gate=True)
DEEPSEEK_MLP = PerLayerChoice(
    after_dense_layers, Experts(EXPERT, replace(EXPERT, times="n_shared_experts", group="experts")), GATED
)
SPARSE_DEEPSEEK = Family(
    (sparse_attention, PerLayerChoice(has_own_indexer, indexer, nothing), DEEPSEEK_MLP),
    defaults={**SHARED, "first_k_dense_replace": 3, "index_topk": 2048, "index_head_dim": 128},
)
LLAMA4_MLP = PerLayerChoice(
    interleaved_experts, Experts(GATED, Mlp(group="experts")), Mlp(width="intermediate_size_mlp")
)
QWEN_HYBRID = PerLayerChoice(linear_layer, gated_delta_net, Attention(head_norm=True, gated=True))
GLM_ATTENTION = Attention(out_bias=False, head_norm="use_qk_norm")
NEMOTRON_MLP = Mlp(gated=False, bias="mlp_bias")
NEMOTRON_EXPERTS = Experts(
    replace(EXPERT, gated=False), replace(NEMOTRON_MLP, width="moe_shared_expert_intermediate_size", group="experts")
)
NEMOTRON_H_LAYER = PerLayerChoice(
    layer_is("M", "mamba", "linear_attention"),
    Mamba2("mamba_num_heads", "mamba_head_dim"),
    PerLayerChoice(
        layer_is("*", "attention", "full_attention"),
        Attention(bias=False),
        PerLayerChoice(layer_is("E", "moe"), NEMOTRON_EXPERTS, NEMOTRON_MLP),
    ),
)

FAMILIES: dict[str, Family] = {
    "gpt2": Family(
        (Attention(bias=True), Mlp(gated=False, bias=True, ratio=4)),
        norm_bias=True,
        lookups=("max_position_embeddings",),
        defaults={**TIED, "max_position_embeddings": 1024},
    ),
    "gpt_neox": Family((Attention(), Mlp(gated=False, bias=True)), norm_bias=True, defaults={"attention_bias": True}),
    "bert": Family(
        (Attention(bias=True, causal="is_decoder"), Mlp(gated=False, bias=True)),
        norm_bias=True,
        lookups=("max_position_embeddings", "type_vocab_size"),
        head_transform=True,
        defaults={**TIED, "max_position_embeddings": 512, "type_vocab_size": 2},
    ),
    "llama": Family((Attention(), Mlp(bias="mlp_bias"))),
    "mistral": Family((Attention(bias=False, sliding=always), GATED), defaults={"sliding_window": 4096}),
    "mixtral": Family((Attention(bias=False, sliding=always), Experts(GATED))),
    "phi3": Family((Attention(bias=False, sliding=always), GATED)),
    "smollm3": Family((Attention(), Mlp(bias="mlp_bias")), defaults=TIED),
    "starcoder2": Family(
        (Attention(bias="use_bias", sliding=always), Mlp(gated=False, bias="use_bias")),
        norm_bias=True,
        defaults={**TIED, "use_bias": True},
    ),
    "qwen2": Family((QWEN2_ATTENTION, GATED)),
    "qwen2_moe": Family(
        (replace(QWEN2_ATTENTION, bias="qkv_bias"), PerLayerChoice(on_sparse_step, QWEN_EXPERTS, GATED)),
        defaults={"qkv_bias": True},
    ),
    "qwen3": Family((Attention(head_norm=True, sliding=upper_layers), GATED), defaults={"head_dim": 128}),
    "qwen3_moe": Family(
        (Attention(head_norm=True, sliding=window_enabled), PerLayerChoice(on_sparse_step, Experts(EXPERT), GATED))
    ),
    "qwen3_next": Family(
        (QWEN_HYBRID, PerLayerChoice(on_sparse_step, QWEN_EXPERTS, GATED)), defaults={"head_dim": 256}
    ),
    "qwen3_5_text": Family((QWEN_HYBRID, GATED), defaults={"head_dim": 256}),
    "qwen3_5_moe_text": Family((QWEN_HYBRID, QWEN_EXPERTS), defaults={"head_dim": 256}),
    "gemma": Family((Attention(), GATED), defaults=GEMMA),
    "gemma2": Family((Attention(sliding=all_but_every("sliding_window_pattern", 2)), GATED), norms=4, defaults=GEMMA),
    "gemma3_text": Family(
        (Attention(head_norm=True, sliding=all_but_every("sliding_window_pattern", 6)), GATED), norms=4, defaults=GEMMA3
    ),
    "nemotron": Family((Attention(), NEMOTRON_MLP), norm_bias=True),
    "nemotron_h": Family((NEMOTRON_H_LAYER,), norms=1, defaults={"use_conv_bias": True, "head_dim": 128}),
    "mamba2": Family((Mamba2(),), norms=1, defaults={"use_conv_bias": True}),
    "deepseek_v3": Family((latent_attention, DEEPSEEK_MLP), defaults={**SHARED, "first_k_dense_replace": 3}),
    "deepseek_v32": SPARSE_DEEPSEEK,
    "glm_moe_dsa": SPARSE_DEEPSEEK,
    "llama4_text": Family(
        (Attention(chunked=has_rotary_positions), LLAMA4_MLP),
        defaults={"head_dim": 128, "attention_chunk_size": 8192, "num_experts_per_tok": 1},
    ),
    "gpt_oss": Family(
        (
            Attention(sinks=True, sliding=all_but_every("sliding_window_pattern", 2)),
            Experts(Mlp(bias=True), router_bias=True),
        ),
        defaults={"attention_bias": True, "head_dim": 64, "sliding_window": 128},
    ),
    "seed_oss": Family(
        (Attention(out_bias="attention_out_bias"), Mlp(bias="mlp_bias")),
        defaults={"attention_bias": True, "head_dim": 128},
    ),
    "apertus": Family((Attention(head_norm=True), Mlp(gated=False, scalars=2))),
    "glm4": Family((GLM_ATTENTION, GATED), norms=4, defaults={"attention_bias": True, "head_dim": 128}),
    "glm4_moe": Family((GLM_ATTENTION, DEEPSEEK_MLP), defaults={**SHARED, "first_k_dense_replace": 1}),
    "olmo2": Family((Attention(wide_norm=True), GATED)),
    "olmo3": Family(
        (Attention(wide_norm=True, sliding=all_but_every("sliding_window_pattern", 4)), GATED),
        defaults={"sliding_window": 4096},
    ),
    "olmoe": Family((Attention(wide_norm=True), Experts(GATED))),
    "cpm": Family((Attention(bias=False), GATED), defaults=TIED),
}

# Model types whose text layers are those of another family. The towers of multimodal ones are not in the table.
SAME_AS = {
    "gpt3": "gpt2",
    "granite": "llama",
    "ministral": "mistral",
    "mimo": "qwen2",
    "kimi_k2": "deepseek_v3",
    "minicpmv": "qwen2",
    "minicpmo": "qwen2",
    "qwen2_vl": "qwen2",
    "qwen2_vl_text": "qwen2",
    "qwen2_5_vl": "qwen2",
    "qwen2_5_vl_text": "qwen2",
    "qwen3_vl": "qwen3",
    "qwen3_vl_text": "qwen3",
    "qwen3_vl_moe": "qwen3_moe",
    "qwen3_vl_moe_text": "qwen3_moe",
    "qwen3_5": "qwen3_5_text",
    "qwen3_5_moe": "qwen3_5_moe_text",
    "gemma3": "gemma3_text",
    "llama4": "llama4_text",
    "glm4v": "glm4",
    "glm4v_text": "glm4",
}

# Options that add products which the table does not describe.
UNSUPPORTED_OPTIONS = ("add_cross_attention", "moe_latent_size")
