import json

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoModelForCausalLM, AutoModelForMaskedLM, DeepseekV32Config, Llama4Config, LlamaConfig

import exporter
from exporter import count_flops
from exporter.flops import registry
from exporter.flops.config import load_config
from exporter.flops.conventions import CONVENTIONS
from exporter.flops.families import FAMILIES
from exporter.flops.formula import architecture_of
from tests.support.models import T_TOKEN, Loop, T, mlp, tokens
from tests.support.oracle import EAGER, executed_flops
from tests.support.shared import rows_of
from tests.support.tiny import tiny_config

HYBRIDS = ("mamba2", "nemotron_h", "qwen3_next", "qwen3_5_text", "qwen3_5_moe_text")
SPARSE = ("deepseek_v32", "glm_moe_dsa")
BUILDABLE = [*sorted(FAMILIES.keys() - {"cpm"}), "granite", "ministral"]


def per_token(config):
    """The cost is a*s + b*s*s, so two lengths give a."""
    return (4 * count_flops(config, [1], "full") - count_flops(config, [2], "full")) // 2


@pytest.mark.parametrize("row", rows_of("published-flops.json", "id"))
def test_published_figures(row):
    flops = count_flops(row["config"], row["seq_lens"], convention=row["convention"])
    assert type(flops) is int
    assert flops == pytest.approx(row["flops"], rel=row["rel_tol"])


@pytest.mark.parametrize(
    ("config", "convention", "attention"),
    [
        (T, "masked", 12_582_912),
        (T, "full", 25_165_824),
        ({**T, "model_type": "mistral", "sliding_window": 32}, "masked", 5_505_024),
        ({**T, "model_type": "mistral", "sliding_window": 32}, "full", 25_165_824),
        ({**T, "model_type": "qwen2", "sliding_window": 32, "use_sliding_window": False}, "masked", 12_582_912),
    ],
)
def test_attention_by_mask_and_window(config, convention, attention):
    assert count_flops(config, [128], convention) == 128 * T_TOKEN + attention


@pytest.mark.parametrize(
    ("fields", "flops"),
    [
        ({}, 875_520),
        ({"tie_word_embeddings": True}, 875_520),
        ({"head_dim": None, "num_key_value_heads": None}, 875_520),
        ({"head_dim": 32}, 1_072_128),
        ({"num_key_value_heads": 2}, 826_368),
        ({"hidden_size": "64", "vocab_size": 1000.0}, 875_520),
    ],
)
def test_config_fields(fields, flops):
    assert per_token({**T, **fields}) == flops


def test_only_the_chosen_experts_and_the_router_count():
    config = {**T, "model_type": "mixtral", "intermediate_size": 32, "num_local_experts": 8, "num_experts_per_tok": 2}
    assert per_token(config) == 6 * (2 * 4 * 64 * 64 + 64_000) + 2 * 76_800


def test_6n_bills_parameters_without_embeddings_or_head():
    assert count_flops(T, [100], "6n") == 6 * (81_920 + 5 * 64) * 100


def build(model_type, **kernels):
    if model_type == "bert":
        return AutoModelForMaskedLM.from_config(tiny_config("bert", is_decoder=False), **kernels).train()
    return AutoModelForCausalLM.from_config(tiny_config(model_type), **kernels).train()


@pytest.mark.parametrize("model_type", BUILDABLE)
def test_each_family_matches_its_real_model(model_type):
    model, batch = build(model_type, **EAGER), tokens(2, 24, 500)
    assert architecture_of(load_config(model.config)).parameters == model.num_parameters()
    if model_type not in (*HYBRIDS, "llama4_text"):  # which runs every expert on every token
        counted = executed_flops(lambda: model(input_ids=batch).logits.sum().backward())
        assert count_flops(model.config, [24, 24], "full") == counted


@pytest.mark.slow
@pytest.mark.parametrize("model_type", BUILDABLE)
def test_each_family_agrees_with_the_live_tree_and_with_a_trace(model_type, monkeypatch):
    model, batch = build(model_type), tokens(2, 24, 500)
    for name in ("sliding_window",) if getattr(model.config, "sliding_window", None) else ():
        model = AutoModelForCausalLM.from_config(tiny_config(model_type, **{name: 8})).train()
    expected = count_flops(model.config, [24, 24])
    grown = Loop(model).step(input_ids=batch, use_cache=False)
    assert (grown.model_flops, grown.source) == (
        pytest.approx(expected),
        "trace" if model_type in SPARSE else "formula",
    )
    exporter.stop()
    monkeypatch.setattr("exporter.counting.resolver.known_architecture", lambda module: None)
    grown = Loop(model).step(input_ids=batch, use_cache=False)
    assert (grown.model_flops, grown.source) == (pytest.approx(expected), "trace")


def test_sparse_attention_at_128k_is_billed_for_the_top_keys_and_the_indexer():
    length, config = 2**17, DeepseekV32Config()
    dense = {**config.to_dict(), "model_type": "deepseek_v3"}
    dropped = 61 * 6 * 128 * (192 + 128) * (length - 2048) ** 2 // 2
    indexer = 61 * 2 * (length * (1536 * 64 * 128 + 7168 * (128 + 64)) + 64 * 129 * length**2 // 2)
    assert count_flops(config, [length]) == count_flops(dense, [length]) - dropped + indexer


def test_three_layers_in_four_of_llama_4_attend_within_chunks():
    length, config = 2**17 + 100, Llama4Config().to_dict()
    unchunked = {**config["text_config"], "layer_types": None, "attention_chunk_size": None}
    dropped = 36 * 6 * 40 * 256 * (length**2 - 16 * 8192**2 - 100**2) // 2
    assert count_flops(config, [length]) == count_flops(unchunked, [length]) - dropped


def test_the_recurrence_follows_the_documented_formula():
    config = {"model_type": "mamba2", "hidden_size": 64, "num_hidden_layers": 1, "vocab_size": 100}
    config |= {"num_heads": 8, "head_dim": 16, "state_size": 32, "n_groups": 1, "conv_kernel": 4}
    weights = 64 * (2 * 128 + 2 * 32 + 8) + 128 * 64 + 4 * (128 + 2 * 32) + 64 * 100
    assert count_flops(config, [1000]) == 1000 * 6 * (weights + 2 * 8 * 16 * 32)


def test_a_multimodal_config_counts_its_text_model():
    assert count_flops({"model_type": "llava", "text_config": T}, [64]) == count_flops(T, [64])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_every_kind_of_config_gives_the_same(tmp_path, encoding):
    (tmp_path / "config.json").write_text(json.dumps(T, indent=1), encoding=encoding, newline="\r\n")
    sources = (
        tmp_path,
        str(tmp_path / "config.json"),
        LlamaConfig(**{k: v for k, v in T.items() if k != "model_type"}),
    )
    assert {count_flops(source, torch.tensor([5, 9])) for source in sources} == {count_flops(T, [5, 9])}


@pytest.mark.network
def test_a_hub_id():
    weights = 6 * 12 * 768 * 768 + 768 * 50_257
    assert count_flops("distilbert/distilgpt2", [10], "full") == 60 * weights + 6 * 6 * 2 * 768 * 100


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (({**T, "hidden_size": None}, [1]), "hidden_size"),
        (({**T, "num_attention_heads": 0}, [1]), "num_attention_heads"),
        (({**T, "num_hidden_layers": "many"}, [1]), "num_hidden_layers"),
        (({**T, "num_hidden_layers": 10**12}, [1]), "num_hidden_layers"),
        (({**T, "vocab_size": True}, [1]), "vocab_size"),
        (({**T, "layer_types": ["full_attention"]}, [1]), "layer_types"),
        (({**T, "model_type": "acme"}, [1]), "acme"),
        (({}, [1]), "model_type"),
        ((7, [1]), "config"),
        (("/no/such/config.json", [1]), "No such file"),
        ((T, [-1]), "seq_lens"),
        ((T, [1.5]), "seq_lens"),
        ((T, 128), "seq_lens"),
        ((T, [1], "palm"), "convention"),
    ],
)
def test_bad_input_is_named(arguments, named):
    with pytest.raises((ValueError, TypeError), match=named):
        count_flops(*arguments)


lengths = st.lists(st.integers(0, 10**6), max_size=6)


@given(lengths, lengths, st.sampled_from(list(CONVENTIONS)), st.integers(1, 5000))
def test_documents_add_up_and_a_window_never_costs_more(first, second, convention, window):
    config = {**T, "model_type": "mistral", "sliding_window": window}
    whole = count_flops(config, first + second, convention)
    assert whole == count_flops(config, first, convention) + count_flops(config, second, convention)
    assert whole <= count_flops(T, first + second, convention)


def test_a_registered_formula_serves_configs_and_live_models(monkeypatch):
    monkeypatch.setattr(registry, "_formulas", {})
    exporter.register_formula("acme", lambda config, seq_lens: config["width"] * sum(seq_lens))
    assert count_flops({"model_type": "acme", "width": 7}, [2, 3]) == 35
    exporter.register_formula(torch.nn.Sequential, lambda config, seq_lens: 11 * len(seq_lens))
    grown = Loop(mlp()).step(torch.ones(3, 16))
    assert (grown.model_flops, grown.source) == (33, "user")
