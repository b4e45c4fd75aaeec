import pytest
import torch
import transformers as hf
from torch import nn

import exporter
from tests.support.models import MLP_SAMPLE, Loop, SmallGPT, UNet, gpt_flops, mask_of, mlp, scalar, tokens
from tests.support.oracle import executed_flops
from tests.support.shared import rows_of
from tests.support.tiny import tiny_config

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 56}
TEXT = {**SMALL, "vocab_size": 1000}


@pytest.mark.parametrize("row", rows_of("architectures.json", "model_type", lambda row: row["flops"]))
def test_reference_figures(row):
    model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(row["model_type"], **row["overrides"]))
    grown = Loop(model.train(), convention="full").step(input_ids=tokens(2, 48, 500), use_cache=False)
    assert grown.model_flops == pytest.approx(row["flops"], rel=0.01)
    assert grown.source != "estimate"
    assert grown.tokens == 96


def flops_of(model_type, width, **overrides):
    model = hf.AutoModelForCausalLM.from_config(tiny_config(model_type, **overrides)).train()
    grown = Loop(model, convention="full").step(input_ids=tokens(1, width, 500), use_cache=False)
    exporter.stop()
    assert grown.source in ("formula", "trace")
    return grown.model_flops


@pytest.mark.parametrize("model_type", ["bamba", "olmo_hybrid", "minimax", "mamba"])
def test_a_recurrence_is_not_billed_for_the_chunk_that_its_fallback_pads_to(model_type):
    one, two, three = (flops_of(model_type, width) for width in (10, 20, 30))
    assert three == pytest.approx(3 * (two - one))  # true of a*s + b*s*s, and not with a constant term


def test_experts_that_are_all_run_are_billed_as_chosen():
    one, two = (flops_of("llama4_text", 10, num_experts_per_tok=chosen) for chosen in (1, 2))
    assert two - one == pytest.approx(10 * 4 * 6 * 3 * 64 * 176)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.cell = nn.Embedding(1000, 16), nn.GRU(16, 24, 2, batch_first=True)

    def forward(self, ids):
        return self.cell(self.words(ids))[0]


def encoder(batch_first):
    layer = nn.TransformerEncoderLayer(32, 4, 56, batch_first=batch_first)
    return nn.TransformerEncoder(layer, 2, enable_nested_tensor=False)


def llava():
    vision = hf.CLIPVisionConfig(**SMALL, image_size=16, patch_size=4)
    config = hf.LlavaConfig(
        vision_config=vision, text_config=hf.LlamaConfig(**TEXT), image_token_id=1, vision_feature_layer=-1
    )
    return hf.LlavaForConditionalGeneration(config)


def llava_batch(rows, size):
    ids = tokens(rows, 40 + size)
    images = max(rows - 1, 1)
    ids[:images, :16] = 1
    return {"input_ids": ids, "pixel_values": torch.randn(images, 3, 16, 16)}


def qwen_vl():
    text = {**TEXT, "num_key_value_heads": 2, "rope_parameters": {"rope_type": "default", "mrope_section": [1, 1, 2]}}
    vision = {"depth": 2, "embed_dim": 32, "hidden_size": 32, "num_heads": 2, "patch_size": 2}
    return hf.Qwen2VLForConditionalGeneration(
        hf.Qwen2VLConfig(text_config=text, vision_config=vision, image_token_id=1)
    )


def qwen_vl_batch(rows, size):
    grid = torch.tensor([[1, size, 4 + 2 * row] for row in range(rows)])
    ids = tokens(rows, 90)
    for row, patches in enumerate(grid.prod(1)):
        ids[row, 1 : 1 + patches // 4] = 1
    pixels = torch.randn(int(grid.prod(1).sum()), 24)
    return {"input_ids": ids, "pixel_values": pixels, "image_grid_thw": grid, "mm_token_type_ids": (ids == 1).int()}


def whisper():
    sizes = {
        f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in (("layers", 2), ("attention_heads", 4))
    }
    sizes |= {"encoder_ffn_dim": 56, "decoder_ffn_dim": 56, "d_model": 32, "max_source_positions": 30}
    ids = dict.fromkeys(("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"), 1)
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(vocab_size=1000, num_mel_bins=8, **sizes, **ids))


def t5():
    sizes = {"d_model": 32, "d_kv": 8, "d_ff": 56, "num_layers": 2, "num_heads": 4}
    return hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=1000, decoder_start_token_id=0, **sizes))


def resnet():
    return hf.ResNetForImageClassification(hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 1]))


def text(rows, size):
    return {"input_ids": tokens(rows, size)}


# Each: the model, its batch for (rows, size), and the tokens in a row of that size.
CASES = {
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT)), text, lambda size: size),
    "bert classifier": (lambda: hf.BertForSequenceClassification(hf.BertConfig(**TEXT)), text, lambda size: size),
    "roberta classifier": (
        lambda: hf.RobertaForSequenceClassification(hf.RobertaConfig(**TEXT)),
        text,
        lambda size: size,
    ),
    "reward model": (
        lambda: hf.LlamaForSequenceClassification(hf.LlamaConfig(**TEXT, pad_token_id=0)),
        text,
        lambda size: size,
    ),
    "t5": (t5, lambda n, s: {**text(n, s), "labels": tokens(n, s // 2 + 3)}, lambda size: size + size // 2 + 3),
    "whisper": (
        whisper,
        lambda n, s: {"input_features": torch.randn(n, 8, 60), "labels": tokens(n, s)},
        lambda size: size,
    ),
    "vit": (
        lambda: hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=16, patch_size=4)),
        lambda n, s: {"pixel_values": torch.randn(n, 3, 16, 16)},
        None,
    ),
    "resnet": (resnet, lambda n, s: {"pixel_values": torch.randn(n, 3, 4 * s, 4 * s)}, None),
    "llava": (llava, llava_batch, lambda size: 40 + size),
    "qwen2-vl": (qwen_vl, qwen_vl_batch, lambda size: 90),
    "gpt": (SmallGPT, lambda n, s: {"idx": tokens(n, s)}, lambda size: size),
    "encoder": (lambda: encoder(True), lambda n, s: {"src": torch.randn(n, s, 32)}, lambda size: size),
    "encoder, sequence first": (lambda: encoder(False), lambda n, s: {"src": torch.randn(s, n, 32)}, lambda size: size),
    "mlp": (mlp, lambda n, s: {"input": torch.randn(n, 16)}, None),
    "u-net": (UNet, lambda n, s: {"image": torch.randn(n, 3, s, s), "time": torch.rand(n)}, None),
}


@pytest.mark.parametrize("case", CASES)
def test_beyond_causal_models_as_shapes_change(case):
    build, batch_of, row_tokens = CASES[case]
    model, shapes = build().train(), [(2, 8), (3, 16), (5, 12), (2, 24)]
    batches = [batch_of(*shape) for shape in shapes]
    expected = [executed_flops(lambda batch=batch: scalar(model(**batch)).backward()) for batch in batches]
    model.zero_grad()
    loop = Loop(model, convention="full")
    for (rows, size), batch, flops in zip(shapes, batches, expected, strict=True):
        grown = loop.step(**batch)
        assert grown.model_flops == pytest.approx(flops, rel=0.005)
        assert grown.source != "estimate"
        assert grown.samples == rows
        assert grown.tokens == (row_tokens and rows * row_tokens(size))


@pytest.mark.parametrize("case", ["bert", "encoder", "vit"])
def test_bidirectional_attention_is_not_halved(case):
    build, batch_of, _ = CASES[case]
    model, batch = build().train(), batch_of(2, 24)
    expected = executed_flops(lambda: scalar(model(**batch)).backward())
    assert Loop(model).step(**batch).model_flops == pytest.approx(expected)


@pytest.mark.parametrize("fused", [True, False])
def test_causal_attention_is_recognised_without_a_config(fused):
    assert Loop(SmallGPT(fused)).step(tokens(2, 100)).model_flops == pytest.approx(gpt_flops(100, 100))


def test_each_side_of_an_encoder_decoder_has_its_own_padding():
    model, ids, labels = t5().train(), tokens(2, 12), tokens(2, 7)
    labels[1, 4:] = -100
    rows = [{"input_ids": ids[:1], "labels": labels[:1]}, {"input_ids": ids[1:, :5], "labels": labels[1:, :4]}]
    expected = sum(executed_flops(lambda row=row: model(**row).loss.backward()) for row in rows)
    grown = Loop(model, convention="full").step(input_ids=ids, attention_mask=mask_of([12, 5], 12), labels=labels)
    assert (grown.model_flops, grown.tokens, grown.padding_tokens) == (pytest.approx(expected), 28, 10)


def test_a_model_that_transposes_its_own_input():
    class BatchFirst(nn.Module):
        def __init__(self):
            super().__init__()
            self.words, self.encoder = nn.Embedding(1000, 32), encoder(False)

        def forward(self, ids):
            return self.encoder(self.words(ids).transpose(0, 1))

    model = BatchFirst()
    expected = executed_flops(lambda: scalar(model(tokens(3, 20))).backward())
    grown = Loop(model).step(tokens(3, 20))
    assert (grown.model_flops, grown.samples) == (pytest.approx(expected), 3)


def test_a_recurrent_kernel_is_billed_by_its_weights():
    assert Loop(Recurrent()).step(tokens(2, 9)).model_flops == pytest.approx(18 * 6 * 72 * (16 + 3 * 24))


def test_with_tracing_off_the_audit_counts(said):
    grown = Loop(mlp(), trace=False).step(torch.ones(5, 16))
    assert (grown.model_flops, grown.source, said()) == (pytest.approx(5 * MLP_SAMPLE), "observed", [])


def test_with_neither_tracing_nor_audits_a_model_outside_the_table_has_no_count(said):
    grown = Loop(mlp(), trace=False, audit=False).step(torch.ones(5, 16))
    assert (grown.model_flops, grown.now.unavailable, len(said())) == (None, "unknown_model", 1)
