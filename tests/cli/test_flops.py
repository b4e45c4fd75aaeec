import json
import sys
from pathlib import Path

import pytest
import transformers as hf

from tests.support.models import T_TOKEN, T, t_flops, tokens
from tests.support.oracle import EAGER, executed_flops
from tests.support.processes import python
from tests.support.tiny import tiny_config


def saved(config):
    Path("config.json").write_text(json.dumps(config))
    return "config.json"


def test_counts_and_their_breakdown(command):
    figures = command.json("flops", saved(T), "--batch-size", 2, "--seq-length", 128)
    training = t_flops(128, 128)
    assert [figures[key] for key in ("training_flops", "forward_flops", "macs")] == [
        training,
        training / 3,
        training / 6,
    ]
    assert (figures["parameters"], figures["non_embedding_parameters"], figures["active_parameters"]) == (
        210_240,
        82_240,
        210_240,
    )
    assert figures["conventions"]["full"] == 2 * (128 * T_TOKEN + 25_165_824)
    assert "210,240" in command("flops", "config.json").out


@pytest.mark.parametrize("convention", ["masked", "verl-2025", "6n"])
def test_the_modules_add_up(command, convention):
    figures = command.json("flops", saved(tiny_config("qwen2_moe").to_dict()), "--convention", convention)
    for key in ("parameters", "training_flops"):
        assert sum(module[key] for module in figures["modules"].values()) == figures[key]


@pytest.mark.parametrize(
    "model_type", ["mixtral", "gpt2", "phi", "cohere2", "granitemoe", "opt", "bloom", "deepseek_v2", "openai-gpt"]
)
def test_against_the_real_model_in_or_out_of_the_table(command, model_type):
    config = tiny_config(model_type)
    config.save_pretrained(".")
    model = hf.AutoModelForCausalLM.from_config(config, **EAGER)
    figures = command.json("flops", ".", "--seq-length", 24, "--convention", "full")
    counted = executed_flops(lambda: model(input_ids=tokens(1, 24, 500)).logits.sum().backward())
    assert figures["training_flops"] == pytest.approx(counted, rel=0.001)
    assert figures["flops_source"] != "estimate"
    outside = {p for module in model.modules() if "Embedding" in type(module).__name__ for p in module.parameters()}
    outside |= set(model.get_output_embeddings().parameters())
    routed = sum(p.numel() for name, p in model.named_parameters() if ".experts." in name)
    assert figures["parameters"] == model.num_parameters()
    assert figures["non_embedding_parameters"] == model.num_parameters() - sum(p.numel() for p in outside)
    assert figures["active_parameters"] == model.num_parameters() - routed * 6 // 8


def test_an_encoder_decoder_and_another_head(command):
    for model in (
        hf.T5ForConditionalGeneration(hf.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=56, num_layers=2)),
        hf.BertForSequenceClassification(tiny_config("bert", is_decoder=False)),
    ):
        model.save_pretrained(".")
        inputs = dict.fromkeys(
            ["input_ids", "decoder_input_ids"][: 1 + model.config.is_encoder_decoder], tokens(1, 24, 99)
        )
        figures = command.json("flops", ".", "--seq-length", 24, "--convention", "full")
        counted = executed_flops(lambda model=model, inputs=inputs: model(**inputs).logits.sum().backward())
        assert (figures["parameters"], figures["training_flops"]) == (
            model.num_parameters(),
            pytest.approx(counted, rel=0.001),
        )


def llava():
    vision = {"model_type": "clip_vision_model", "hidden_size": 16, "intermediate_size": 16, "num_attention_heads": 2}
    return hf.LlavaConfig(text_config=dict(T), vision_config=vision | {"num_hidden_layers": 1})


def bert():
    return tiny_config("bert", is_decoder=False)


def t5():
    return hf.T5Config(vocab_size=99, d_model=32, d_kv=8, d_ff=56, num_layers=2, tie_word_embeddings=False)


@pytest.mark.parametrize(
    ("make_config", "named", "meant"),
    [
        (llava, "LLaVA_ForConditionalGeneration", "LlavaForConditionalGeneration"),
        (llava, "AcmeVLForConditionalGeneration", "LlavaForConditionalGeneration"),
        (llava, "LlavaLlamaForCausalLM", "LlavaForConditionalGeneration"),
        (llava, None, "LlavaForConditionalGeneration"),
        (llava, "LLaVAModel", "LlavaModel"),
        (bert, "AcmeForSequenceClassification", "BertForSequenceClassification"),
        (bert, "AcmeForTokenClassification", "BertForTokenClassification"),
        (bert, "AcmeForPreTraining", "BertForPreTraining"),
        (bert, "FSDPBertModel", "BertModel"),
        (t5, "T5WithLMHeadModel", "T5ForConditionalGeneration"),
    ],
)
def test_a_class_that_transformers_does_not_know_keeps_its_head(command, make_config, named, meant):
    config = make_config()
    got = command.json("flops", saved(config.to_dict() | {"architectures": named and [named]}), "--seq-length", 24)
    assert got["parameters"] == getattr(hf, meant)(config).num_parameters()
    assert got == command.json("flops", saved(config.to_dict() | {"architectures": [meant]}), "--seq-length", 24)


@pytest.mark.parametrize("named", ["LlamaForRewardModel", "LlamaForCausalLMWithValueHead", "LlamaForCTC", "Scorer"])
def test_a_head_that_cannot_be_built_is_refused(command, named):
    assert named in command.error("flops", saved(T | {"architectures": [named]}))


OWN_HEAD = """
import torch, transformers

class Scorer(transformers.LlamaForCausalLM):
    def __init__(self, config):
        super().__init__(config)
        self.lm_head = torch.nn.Linear(config.hidden_size, 7, bias=False)
"""


def test_a_head_in_the_models_own_code(command, monkeypatch, tmp_path):
    monkeypatch.setattr(hf.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("own.py").write_text(OWN_HEAD)
    saved(T | {"architectures": ["Scorer"], "auto_map": {"AutoModel": "own.Scorer"}})
    assert "--trust-remote-code" in command.error("flops", ".")
    figures = command.json("flops", tmp_path, "--trust-remote-code")
    assert figures["parameters"] == 210_240 - 64 * (1000 - 7)


def test_a_cpm_config_and_the_old_flag_spellings(command):
    cpm = {"vocab_size": 1000, "dim_model": 64, "dim_head": 16, "dim_ff": 128, "num_heads": 4, "num_layers": 2}
    old = ("--model_name_or_path", saved(cpm), "--batch_size", 3, "--seq_length", 10)
    for flash in (("--flash_attn", "fa2"), ("--flash_attn",)):
        assert command.json("flops", *old, *flash)["training_flops"] == t_flops(10, 10, 10)


def test_a_plan_and_its_inverse(command):
    job, per_token = ("flops", saved(T), "--device", "NVIDIA H200", "--devices", 8), t_flops(512) / 512
    plan = command.json(*job, "--tokens", "15T", "--mfu", 0.4)
    hours = 15e12 * per_token / (0.4 * 989.4e12) / 3600
    expected = [15e12 * per_token, 15e12 * per_token / 8.64e19, hours, hours / 8 / 24]
    assert [plan[key] for key in ("total_flops", "petaflops_days", "gpu_hours", "days")] == pytest.approx(expected)
    assert command.json(*job, "--tokens-per-second", "2.5M")["mfu"] == pytest.approx(2.5e6 * per_token / 8 / 989.4e12)


@pytest.mark.parametrize(("mfu", "is_doubted"), [(0.99, False), (1.01, True)])
def test_a_speed_above_the_peak_is_doubted(command, mfu, is_doubted):
    speed = mfu * 989.4e12 / (t_flops(512) / 512)
    done = command("flops", saved(T), "--device", "NVIDIA H200", "--tokens-per-second", round(speed))
    assert (done.code, "above 100% is implausible" in done.err) == (0, is_doubted)


@pytest.mark.parametrize(
    ("arguments", "named"),
    [
        (("--tokens", "lots"), "--tokens"),
        (("--tokens", "1,5T"), "--tokens"),
        (("--mfu", 40, "--device", "H200"), "--mfu"),
        (("--mfu", 0.4), "--device"),
        (("--device", "Acme \x1b[31m"), "Acme \\x1b"),
        (("--seq-length", 0), "--seq-length"),
        (("--convention", "palm"), "convention"),
        (("--no-such-flag",), "--no-such-flag"),
    ],
)
def test_bad_input_is_one_line(command, arguments, named):
    assert named in command.error("flops", saved(T), *arguments)


def test_remote_code_is_not_run_unless_asked(command):
    Path("own.py").write_text("open('ran', 'w')")
    saved({"model_type": "acme", "auto_map": {"AutoConfig": "own.Config"}})
    assert "--trust-remote-code" in command.error("flops", ".")
    assert not Path("ran").exists()


def test_a_family_in_the_table_needs_no_heavy_import(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(T))
    code = """
        import atexit, runpy, sys
        atexit.register(lambda: print({"torch", "transformers", "numpy"} & set(sys.modules)))
        sys.argv = ["mfu-exporter", "flops", "config.json"]
        runpy.run_module("exporter")
    """
    assert python(code, cwd=tmp_path).stdout.endswith("set()\n")
