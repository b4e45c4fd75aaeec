"""litgpt on Lightning Fabric, Sentence Transformers and diffusers."""

import os
import time
from pathlib import Path

import torch
from accelerate import Accelerator
from datasets import Dataset
from diffusers import AutoencoderKL, UNet2DConditionModel
from litgpt import Config, pretrain
from litgpt.args import EvalArgs, TrainArgs
from litgpt.data import DataModule
from sentence_transformers import SentenceTransformer, SentenceTransformerTrainer, SentenceTransformerTrainingArguments
from sentence_transformers.sentence_transformer import losses
from transformers import AutoConfig, AutoModel, CLIPTextConfig, CLIPTextModel

from examples import toy
from tests.frameworks.jobs.ranks import DEVICE, case, main, world
from tests.support.models import T, t_flops, tokens
from tests.support.oracle import executed_flops

STEPS, ENCODER_SECONDS = 4, 0.1


class Text(DataModule):
    def train_dataloader(self):
        return torch.utils.data.DataLoader(tokens(64, 33), batch_size=2)

    val_dataloader = train_dataloader


def litgpt(experts):
    """It compiles its model, and runs two micro-batches of two rows of 32 tokens."""
    torch.compiler.set_stance("default", force_backend="aot_eager")
    mixture = {"mlp_class_name": "LLaMAMoE", "n_expert": 8, "n_expert_per_token": 2} if experts else {}
    sizes = {"n_layer": 2, "n_head": 4, "n_embd": 64, "intermediate_size": 128, "padded_vocab_size": 1000}
    config = Config(block_size=32, bias=False, **sizes, **{"mlp_class_name": "LLaMAMLP"} | mixture)
    measure, own, scored, score = pretrain.measure_flops, [], [], pretrain.chunked_cross_entropy
    pretrain.measure_flops = lambda *args: own.append(0 if experts else measure(*args)) or 1  # it cannot route tokens
    pretrain.chunked_cross_entropy = lambda *args, **kwargs: scored.append(score(*args, **kwargs)) or scored[-1]
    pretrain.save_hyperparameters = lambda *_, **__: None  # which parses the command line
    pretrain.setup(
        "pythia-14m",
        model_config=config,
        out_dir=Path(f"litgpt-{os.environ['MASTER_PORT']}"),
        precision="32-true",
        data=Text(),
        logger_name="csv",
        devices=1,
        train=TrainArgs(
            2, global_batch_size=4, micro_batch_size=2, max_tokens=STEPS * 128, lr_warmup_steps=1, max_norm=1
        ),
        eval=EvalArgs(interval=100, max_iters=1, final_validation=False),
    )
    routed = 128 * 6 * 2 * (3 * 64 * 128 + 8 * 64) * experts
    truth = {"updates": STEPS, "tokens": 128, "flops": t_flops(32, 32, 32, 32) + routed}
    # Its own figure, for one micro-batch, bills every pair.
    return truth | {
        "loss": (scored[-1] + scored[-2]).item() / 2,
        "own_flops": 2 * own[0] - 4 * 768 * 32**2 * bool(own[0]),
    }


def sentences(model_type, loss, **options):
    """Four pairs of texts, of 4 and 11 words and of 7 and 20."""
    folder, sizes = f"sentences-{os.getpid()}", {name: size for name, size in T.items() if name != "model_type"}
    more = {"head_dim": 16, "num_key_value_heads": 4} if model_type == "qwen3" else {}
    AutoModel.from_config(AutoConfig.for_model(model_type, **sizes, **more, pad_token_id=0)).save_pretrained(folder)
    toy.tokenizer().save_pretrained(folder)
    model, lengths = SentenceTransformer(folder, device=DEVICE), {"anchor": [4, 11] * 2, "positive": [7, 20] * 2}
    data = Dataset.from_dict({name: [" ".join(["w1"] * each) for each in own] for name, own in lengths.items()})
    arguments = SentenceTransformerTrainingArguments(
        folder, max_steps=STEPS, per_device_train_batch_size=4, logging_steps=1, save_steps=2, report_to="none"
    )
    trainer = SentenceTransformerTrainer(model, arguments, train_dataset=data, loss=loss(model, **options))
    trainer.train()
    every = [*lengths["anchor"], *lengths["positive"]]
    weights, pair = 2 * (4 * 64**2 + (2 if model_type == "bert" else 3) * 64 * 128), 768 if more else 1536
    flops = sum(6 * weights * length + pair * length**2 for length in every)
    loss = trainer.state.log_history[-2]["loss"]
    return {"updates": STEPS, "tokens": sum(every), "samples": len(every), "flops": flops, "loss": loss}


def diffusion():
    """The loop of diffusers' text-to-image example, whose frozen encoders are made slow."""
    torch.backends.cudnn.enabled = False  # which is not simulated
    blocks = {"block_out_channels": (8, 16), "norm_num_groups": 4, "layers_per_block": 1}
    unet = UNet2DConditionModel(
        down_block_types=("CrossAttnDownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "CrossAttnUpBlock2D"),
        cross_attention_dim=32,
        attention_head_dim=2,
        **blocks,
    )
    coders = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    vae = AutoencoderKL(**coders, **blocks).requires_grad_(False)
    words = CLIPTextConfig(vocab_size=1000, hidden_size=32, intermediate_size=32, num_hidden_layers=1)
    text_encoder = CLIPTextModel(words).requires_grad_(False)

    def loss_of(model, latents, captions):
        return model(latents, torch.ones(2, device=latents.device), captions).sample.square().mean()

    flops = executed_flops(lambda: loss_of(unet, torch.ones(2, 4, 8, 8), torch.ones(2, 7, 32)).backward())
    for part in (vae.encoder.conv_in, text_encoder.final_layer_norm):
        part.register_forward_hook(lambda *_: time.sleep(ENCODER_SECONDS))
    accelerator = Accelerator()
    unet, optimizer = accelerator.prepare(unet, torch.optim.AdamW(unet.parameters()))
    vae, text_encoder = vae.to(DEVICE), text_encoder.to(DEVICE)
    for _ in range(STEPS):
        latents = vae.encode(torch.randn(2, 3, 16, 16).to(DEVICE)).latent_dist.sample()
        accelerator.backward(loss := loss_of(unet, latents, text_encoder(tokens(2, 7).to(DEVICE))[0]))
        optimizer.step()
        optimizer.zero_grad()
    figures = {"samples": 2 * world(), "flops": flops, "loss": loss.item(), "encoder_seconds": 2 * ENCODER_SECONDS}
    return {"updates": STEPS, **figures}


case("litgpt", litgpt, agent="run", experts=False)
case("litgpt experts", litgpt, experts=True)
case("bert", sentences, model_type="bert", loss=losses.MultipleNegativesRankingLoss)
case("qwen3", sentences, agent="run", model_type="qwen3", loss=losses.MultipleNegativesRankingLoss)
case("cached", sentences, model_type="qwen3", loss=losses.CachedMultipleNegativesRankingLoss, mini_batch_size=2)
case("diffusers", diffusion)
case("litgpt", litgpt, place="simulator", experts=False)
case(
    "cached",
    sentences,
    place="simulator",
    model_type="bert",
    loss=losses.CachedMultipleNegativesRankingLoss,
    mini_batch_size=2,
)
case("diffusers", diffusion, place="simulator")
if __name__ == "__main__":
    main()
