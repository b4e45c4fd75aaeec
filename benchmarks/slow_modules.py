"""Plants a slow module in real models, and asks `explain` about a profile of each, harmed and unharmed.

python -m benchmarks.slow_modules [tuned|unseen]

The rule's thresholds were chosen on the `tuned` models. The faults and their places are model-labelled.
"""

import gc
import os
import sys
import tempfile
import time

import torch
import transformers as hf

import exporter
from exporter.diagnosis.findings import findings_of
from exporter.diagnosis.rank_evidence import RankEvidence
from tests.support.processes import eventually
from tests.support.slow_modules import FAULTS, plant
from tests.support.tiny import tiny_config

MODELS = {
    "tuned": "llama gpt2 bert mixtral opt bloom t5 vit resnet mobilenet_v2 convnext gemma2",
    "unseen": "mistral qwen3 qwen3_moe gpt_neox phi3 falcon olmo2 deepseek_v3 roberta distilbert electra bart beit "
    "swin regnet poolformer segformer mobilevit gptj granitemoe",
}
WIDE = {"hidden_size": 256, "n_embd": 256, "d_model": 256, "dim": 256, "word_embed_proj_dim": 256, "head_dim": 64}
WIDE |= {"intermediate_size": 768, "ffn_dim": 768, "d_ff": 768, "hidden_dim": 768, "n_inner": 768}
ROWS, LENGTH, SIDE = 4, 64, 64


def built(model_type):
    """A model, and a batch for it. Image models have their own default sizes, with fewer layers."""
    default = hf.AutoConfig.for_model(model_type)
    if type(default) in hf.MODEL_FOR_IMAGE_CLASSIFICATION_MAPPING:
        smaller = {"image_size": SIDE, "num_hidden_layers": 3, "window_size": 2}
        smaller |= {"depths": [1] * len(getattr(default, "depths", ()))}
        config = hf.AutoConfig.for_model(model_type, **{k: v for k, v in smaller.items() if k in default.to_dict()})
        batch = {"pixel_values": torch.randn(ROWS, 3, SIDE, SIDE), "labels": torch.zeros(ROWS, dtype=torch.long)}
        return hf.AutoModelForImageClassification.from_config(config), batch
    wide = {name: size for name, size in WIDE.items() if name in default.to_dict()}
    wide |= {"decoder_start_token_id": 0, "encoder_layers": 2} if default.is_encoder_decoder else {}
    if "kv_lora_rank" in default.to_dict():
        wide.pop("head_dim", None)
    config, tokens = tiny_config(model_type, **wide), torch.randint(3, 500, (ROWS, LENGTH))
    if config.is_encoder_decoder:
        auto = hf.AutoModelForSeq2SeqLM
    else:
        auto = hf.AutoModelForCausalLM if type(config) in hf.MODEL_FOR_CAUSAL_LM_MAPPING else hf.AutoModelForMaskedLM
    return auto.from_config(config), {"input_ids": tokens, "labels": tokens}


def explained(model, batch):
    """The findings after a profile, and the seconds of a step."""
    optimizer = torch.optim.SGD(model.train().parameters(), 1e-5)

    def train(steps):
        began = time.perf_counter()
        for _ in range(steps):
            model(**batch).loss.backward()
            optimizer.step()
            optimizer.zero_grad()
        return (time.perf_counter() - began) / steps

    gc.freeze()  # or one collection of transformers' objects is much of so short a run
    agent = exporter.start(model, port=0, summary=False, audit=False)
    train(1)
    seconds = train(2)
    exporter.profile(3)
    train(3)
    eventually(lambda: agent.snapshot().evidence.get("profile"))
    findings = findings_of([RankEvidence.of(agent.snapshot())])
    exporter.stop()
    return findings, seconds


def main(names):
    found = blamed = 0
    for number, model_type in enumerate(names):
        torch.manual_seed(number)
        model, batch = built(model_type)
        findings, seconds = explained(model, batch)
        innocent = [each.location for each in findings if each.cause == "slow_module"]
        fault = FAULTS[number % len(FAULTS)]
        path = plant(model, fault, lambda model=model, batch=batch: model(**batch).loss.backward(), seconds)
        findings, slower = explained(model, batch)
        top = findings[0] if findings else None
        is_right = top is not None and top.cause == "slow_module" and top.location == f"{path} ({fault.__name__})"
        found, blamed = found + is_right, blamed + bool(innocent)
        said = "found" if is_right else f"MISSED, for {top and (top.cause, top.location)}"
        print(f"{model_type}: {fault.__name__}, {slower / seconds:.1f} times as slow: {said}", *innocent, flush=True)
    print(f"{found} of {len(names)} were the top finding. {blamed} unharmed models had a slow module")
    return found >= 0.95 * len(names) and not blamed


if __name__ == "__main__":
    torch.set_num_threads(1)
    hf.logging.set_verbosity_error()
    os.environ["MFU_EXPORTER_CACHE_DIR"] = tempfile.mkdtemp()
    chosen = (sys.argv[1:] or ["unseen"])[0]
    sys.exit(not main(MODELS.get(chosen, chosen).split()))
