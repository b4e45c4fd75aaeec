"""Prints, for small denoisers of diffusers, what `mfu-exporter flops` predicts and what a real step takes."""

import contextlib
import io
import json
import sys

import diffusers
import peft
import torch
from torch import rand

from exporter.cli.main import main
from tests.support.planned import witnessed

TIME, LABELS, PROMPT = torch.tensor([1, 2, 3]), torch.tensor([0, 1, 2]), rand(3, 7, 24)
UNET = {"block_out_channels": (32, 64), "layers_per_block": 1, "sample_size": 16}
CROSS = {"down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"), "cross_attention_dim": 24}
CROSS |= {"up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"), **UNET}
XL = {"addition_embed_type": "text_time", "addition_time_embed_dim": 8, "projection_class_embeddings_input_dim": 60}
BLOCKS = {"num_layers": 2, "num_attention_heads": 2, "attention_head_dim": 16}
JOINT = {**BLOCKS, "joint_attention_dim": 24, "pooled_projection_dim": 10}
TEXT = {"timestep": TIME, "encoder_hidden_states": PROMPT}
SHORT = ("--seq-length", 7)

# Each class, with its config, the command's flags, and the arguments that its pipeline would pass.
CASES = {
    "ddpm": (
        "UNet2DModel",
        {**UNET, "down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("UpBlock2D",) * 2},
        (),
        {"sample": rand(3, 3, 16, 16), "timestep": TIME},
    ),
    "stable diffusion": (
        "UNet2DConditionModel",
        CROSS,
        (),
        {"sample": rand(3, 4, 16, 16), "timestep": TIME, "encoder_hidden_states": rand(3, 77, 24)},
    ),
    "sdxl with lora": (
        "UNet2DConditionModel",
        CROSS | XL,
        (*SHORT, "--latent-size", "8x24", "--lora-rank", 2, "--lora-target", "to_q,to_v"),
        {
            "sample": rand(3, 4, 8, 24),
            "added_cond_kwargs": {"text_embeds": rand(3, 12), "time_ids": rand(3, 6)},
            **TEXT,
        },
    ),
    "dit": (
        "DiTTransformer2DModel",
        {**BLOCKS, "sample_size": 8},
        (),
        {"hidden_states": rand(3, 4, 8, 8), "timestep": TIME, "class_labels": LABELS},
    ),
    "sd3": (
        "SD3Transformer2DModel",
        {**JOINT, "caption_projection_dim": 32, "sample_size": 8},
        SHORT,
        {"hidden_states": rand(3, 16, 8, 8), "pooled_projections": rand(3, 10), **TEXT},
    ),
    "flux": (
        "FluxTransformer2DModel",
        {**JOINT, "num_single_layers": 1, "axes_dims_rope": (4, 6, 6), "guidance_embeds": True},
        (*SHORT, "--latent-size", 12),
        {"hidden_states": rand(3, 36, 64), "img_ids": rand(36, 3), "txt_ids": rand(7, 3), "guidance": rand(3)}
        | {"pooled_projections": rand(3, 10), **TEXT},
    ),
    "wan": (
        "WanTransformer3DModel",
        {**BLOCKS, "text_dim": 24, "ffn_dim": 40},
        (*SHORT, "--latent-size", 8, "--frames", 5),
        {"hidden_states": rand(3, 16, 5, 8, 8), **TEXT},
    ),
    "cogvideox": (
        "CogVideoXTransformer3DModel",
        {**BLOCKS, "text_embed_dim": 24, "sample_width": 8, "sample_height": 6, "max_text_seq_length": 7},
        (*SHORT, "--frames", 2),
        {"hidden_states": rand(3, 2, 16, 6, 8), **TEXT},
    ),
}


def predicted(*arguments):
    sys.argv = ["mfu-exporter", "flops", *map(str, arguments), "--batch-size", "3", "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as printed, contextlib.suppress(SystemExit):
        main()
    return json.loads(printed.getvalue() or "null")


if __name__ == "__main__":
    found = {}
    for name, (kind, config, flags, arguments) in CASES.items():
        model = getattr(diffusers, kind)(**config).train()
        model.save_config(f"{name}/{'unet' if 'UNet' in kind else 'transformer'}")  # as in a pipeline's folder
        if "--lora-rank" in flags:
            model.add_adapter(peft.LoraConfig(r=2, target_modules=["to_q", "to_v"]))
        found[name] = {"predicted": predicted(name, *flags), "witnessed": witnessed(model, arguments)}
    print(json.dumps(found))
