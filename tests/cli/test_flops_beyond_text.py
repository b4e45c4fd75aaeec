"""`flops` on images, sound and adapters, against a real step of the same model."""

import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf

from tests.support.models import llama, tokens
from tests.support.planned import witnessed
from tests.support.processes import cli

pytestmark = pytest.mark.slow

SMALL = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
WHISPER = {"vocab_size": 99, "d_model": 32, "num_mel_bins": 8, "max_source_positions": 50, "max_target_positions": 20}
WHISPER |= {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 48))
}
WHISPER |= dict.fromkeys(["pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"], 0)
WAV2VEC = {**SMALL, "conv_dim": [16, 16], "conv_stride": [20, 16], "conv_kernel": [20, 16], "layerdrop": 0.0}


def vit():
    return hf.ViTForImageClassification(hf.ViTConfig(**SMALL, image_size=32, patch_size=8))


def whisper():
    return hf.WhisperForConditionalGeneration(hf.WhisperConfig(**WHISPER))


def pixels(*shape, **more):
    return {"pixel_values": torch.rand(3, *shape), **more}


def sound(length):
    return {"input_features": torch.rand(3, 8, 100), "decoder_input_ids": tokens(3, length, 99)}


MODELS = {
    "vit": (vit, (), pixels(3, 32, 32)),
    "larger vit": (vit, ("--image-size", "48x64"), pixels(3, 48, 64, interpolate_pos_encoding=True)),
    "resnet": (
        lambda: hf.ResNetForImageClassification(
            hf.ResNetConfig(embedding_size=8, hidden_sizes=[16, 32], depths=[1, 2])
        ),
        (),
        pixels(3, 224, 224),
    ),
    "swin": (
        lambda: hf.SwinForImageClassification(
            hf.SwinConfig(image_size=56, embed_dim=12, depths=[2, 1], num_heads=[2, 2])
        ),
        (),
        pixels(3, 56, 56),
    ),
    "video": (
        lambda: hf.TimesformerForVideoClassification(hf.TimesformerConfig(**SMALL, image_size=32, num_frames=4)),
        (),
        pixels(4, 3, 32, 32),
    ),
    "clip": (
        lambda: hf.CLIPModel(hf.CLIPConfig(text_config=SMALL, vision_config={**SMALL, "image_size": 64})),
        ("--seq-length", 12),
        pixels(3, 64, 64, input_ids=tokens(3, 12)),
    ),
    "whisper": (whisper, (), sound(20)),
    "short whisper": (whisper, ("--seq-length", 7, "--audio-seconds", 0.5), sound(7)),
    "wav2vec2": (
        lambda: hf.Wav2Vec2ForCTC(hf.Wav2Vec2Config(**WAV2VEC)),
        ("--audio-seconds", 2),
        {"input_values": torch.rand(3, 32_000)},
    ),
}


def check(command, flags, model, arguments, rel=0.001):
    masked, full = (
        command.json("flops", *flags, "--batch-size", 3, "--convention", each) for each in ("masked", "full")
    )
    found = {"full": full["training_flops"], "forward": full["forward_flops"], "masked": masked["training_flops"]}
    assert found == pytest.approx(witnessed(model.train(), arguments), rel=rel)
    assert full["parameters"] == sum(each.numel() for each in model.parameters())
    assert full["trainable_parameters"] == sum(each.numel() for each in model.parameters() if each.requires_grad)


@pytest.mark.parametrize("name", MODELS)
def test_images_and_sound(command, name):
    make, flags, arguments = MODELS[name]
    (model := make()).save_pretrained(".")
    if name == "wav2vec2":  # or it works out the gradient of its sound, which training has no use for
        model.wav2vec2.feature_extractor._requires_grad = False
    check(command, (".", *flags), model, arguments)


@pytest.mark.parametrize(("name", "macs"), [("microsoft/resnet-50", 4.09e9), ("google/vit-base-patch16-224", 17.56e9)])
def test_the_multiply_adds_that_torchvision_publishes(command, name, macs):
    assert command.json("flops", name)["macs"] == pytest.approx(macs, rel=0.001)


TEXT = {"input_ids": tokens(3, 24)}


@pytest.mark.parametrize(
    ("make", "flags", "targets", "arguments"),
    [
        (llama, ("--seq-length", 24), "all-linear", TEXT),
        (llama, ("--seq-length", 24, "--lora-target", "q_proj, v_proj"), ["q_proj", "v_proj"], TEXT),
        (lambda: llama("helium"), ("--seq-length", 24), "all-linear", TEXT),
        (whisper, ("--lora-target", "fc1"), ["fc1"], sound(20)),
    ],
)
def test_lora_by_its_rank_or_from_its_folder(command, make, flags, targets, arguments):
    (base := make()).save_pretrained("base")
    model = peft.get_peft_model(type(base).from_pretrained("base"), peft.LoraConfig(r=4, target_modules=targets))
    model.save_pretrained("adapter")
    check(command, ("base", "--lora-rank", 4, *flags), model, arguments)
    sizes = flags[:2] if "--seq-length" in flags else ()
    found = [
        command.json("flops", *named, *sizes)["training_flops"]
        for named in (("base", "--lora-rank", 4, *flags), ("adapter",), ("base", "--adapter", "adapter"))
    ]
    assert found[0] == found[1] == found[2] < command.json("flops", "base", *sizes)["training_flops"]


@pytest.mark.parametrize(
    ("kind", "config"),
    [
        ("SequenceClassification", peft.LoraConfig(task_type="SEQ_CLS", rank_pattern={"q_proj": 2})),
        ("CausalLM", peft.LoraConfig(task_type="CAUSAL_LM", modules_to_save=["lm_head"], init_lora_weights="pissa")),
        ("SequenceClassification", peft.LoraConfig(modules_to_save=["score"])),
        ("CausalLM", peft.IA3Config(task_type="CAUSAL_LM")),
    ],
)
def test_other_adapters(command, kind, config):
    llama(pad_token_id=0).save_pretrained("base")
    model = peft.get_peft_model(getattr(hf, f"AutoModelFor{kind}").from_pretrained("base"), config)
    model.save_pretrained("adapter")
    check(command, ("adapter", "--seq-length", 24), model, TEXT, rel=0.005)


def test_a_run_of_images_is_planned_in_samples(command):
    vit().save_pretrained(".")
    job, each = ("flops", ".", "--device", "H200"), command.json("flops", ".")["training_flops"]
    plan = command.json(*job, "--samples", "1M", "--samples-per-second", "2k")
    assert (plan["total_flops"], plan["mfu"], plan["gpu_hours"]) == pytest.approx(
        (1e6 * each, 2e3 * each / 989.4e12, 500 / 3600)
    )
    assert "32x32 pixels" in command(*job).out
    assert "--samples" in command.error(*job, "--tokens", "1T")


@pytest.mark.parametrize(
    ("make", "flags", "named"),
    [
        (vit, ("--audio-seconds", 3), "takes --image-size"),
        (llama, ("--image-size", 224), "takes --seq-length"),
        (vit, ("--image-size", "large"), "--image-size"),
        (whisper, ("--seq-length", 21), "over 20"),
        (whisper, ("--audio-seconds", 31), "over 1,"),
        (llama, ("--lora-rank", 4, "--lora-target", "wq"), "wq"),
        (llama, ("--lora-target", "q_proj"), "--lora-rank"),
    ],
)
def test_a_size_that_does_not_fit_is_named(command, make, flags, named):
    make().save_pretrained(".")
    assert named in command.error("flops", ".", *flags)


def test_a_model_too_deep_to_build(command):
    Path("config.json").write_text(json.dumps({"model_type": "efficientnet", "depth_coefficient": 1e9}))
    assert "20,000 modules" in command.error("flops", ".")


def test_a_forward_that_fails_prints_no_traceback(tmp_path):
    vit().save_pretrained(tmp_path)
    done = cli("flops", tmp_path, "--image-size", 3, check=False)
    assert done.stderr.count("\n") == 1
    assert "at these sizes" in done.stderr


def test_an_adapter_whose_base_is_elsewhere(command):
    Path("adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "base_model_name_or_path": "/gone/base"}))
    assert "--adapter" in command.error("flops", ".")
