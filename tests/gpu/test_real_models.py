"""Other people's models on a real GPU's kernels, against torch's FlopCounterMode on a copy on the CPU."""

import sys

import pytest
import torch
import transformers
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import exporter
from tests.gpu import test_audit, test_timeline, test_verdicts
from tests.support.gpu import needs_cuda, needs_real_gpu, settled
from tests.support.models import T_PAIR, T_TOKEN, llama, mask_of, module, scalar, t_flops, tokens
from tests.support.oracle import EAGER, executed_flops
from tests.support.processes import run
from tests.support.tiny import tiny_config

pytestmark = [*needs_cuda, needs_real_gpu]

STEPS = 5
TEXT = {"input_ids": tokens(2, 64, 500)}
IMAGES = {"pixel_values": torch.randn(2, 3, 64, 64)}
SMALL = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}


def causal_lm(model_type):
    build = transformers.AutoModelForCausalLM.from_config
    return lambda **kernels: build(tiny_config(model_type, use_cache=False), **kernels)


def of_kind(kind, model_type, **sizes):
    def build(**kernels):
        return getattr(transformers, kind).from_config(
            transformers.AutoConfig.for_model(model_type, **sizes), **kernels
        )

    return build


def lora(**kernels):
    import peft

    return peft.get_peft_model(causal_lm("llama")(**kernels), peft.LoraConfig(target_modules="all-linear"))


WHISPER = {
    f"{side}_{name}": size
    for side in ("encoder", "decoder")
    for name, size in (("layers", 2), ("attention_heads", 4), ("ffn_dim", 128))
}
MODELS = {
    **{name: (causal_lm(name), TEXT) for name in ("llama", "gpt2", "qwen3_moe", "gemma2", "helium", "deepseek_v3")},
    "lora": (lora, TEXT),
    "bert": (of_kind("AutoModelForMaskedLM", "bert", **SMALL), TEXT),
    "t5": (
        of_kind("AutoModelForSeq2SeqLM", "t5", d_model=64, d_ff=128, num_layers=2, use_cache=False),
        TEXT | {"decoder_input_ids": tokens(2, 24)},
    ),
    "vit": (of_kind("AutoModelForImageClassification", "vit", image_size=64, **SMALL), IMAGES),
    "resnet": (of_kind("AutoModelForImageClassification", "resnet", depths=[1, 1], hidden_sizes=[32, 64]), IMAGES),
    "whisper": (
        of_kind("AutoModelForSpeechSeq2Seq", "whisper", d_model=64, max_source_positions=96, **WHISPER),
        {"input_features": torch.randn(2, 80, 192), "decoder_input_ids": tokens(2, 24)},
    ),
}


def on_gpu(batch):
    return {name: each.cuda() for name, each in batch.items()}


def counted(model, batch, **options):
    """The last snapshot of a run under autocast with a bare start()."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], lr=1e-6, fused=True)
    agent, batch = exporter.start(**options), on_gpu(batch)
    for _ in range(STEPS + 1):
        with torch.autocast("cuda", torch.bfloat16):
            loss = scalar(model(**batch))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    last = settled(agent)
    assert last.steps == STEPS
    assert last.mfu > 0
    return last


@pytest.mark.parametrize("compiled", [False, True])
@pytest.mark.parametrize("name", MODELS)
def test_a_model_of_transformers(name, compiled):
    torch._dynamo.reset()
    build, batch = MODELS[name]
    reference, model = build(**EAGER).train(), build().train()
    true = executed_flops(lambda: scalar(reference(**batch)).backward())
    last = counted(torch.compile(model.cuda()) if compiled else model.cuda(), batch, convention="full")
    print(f"\n{name}, {compiled=}: {last.model_flops / STEPS / true:.4f}, {last.info['flops_source']}")
    assert last.model_flops / STEPS == pytest.approx(true, rel=0.01)
    assert last.info["flops_source"] != "estimate"


@pytest.mark.parametrize("backend", ["FLASH_ATTENTION", "EFFICIENT_ATTENTION", "CUDNN_ATTENTION"])
def test_each_fused_attention_is_audited(backend):
    with sdpa_kernel(getattr(SDPBackend, backend)):
        last = counted(llama().cuda(), TEXT)
    assert (last.model_flops, last.audit_ratio) == (STEPS * t_flops(64, 64), pytest.approx(1, abs=0.001))


def test_compiled_flex_attention_is_billed_for_what_its_mask_keeps():
    step = test_audit.WIDTH * test_audit.TOKEN + test_audit.PAIR * test_audit.WIDTH**2 / 2
    assert test_audit.compiled_flex_attention().model_flops == pytest.approx(5 * step)


def test_cuda_graphs_give_the_same_losses():
    (plain, _), (watched, _) = map(test_timeline.in_cuda_graphs, (False, True))
    assert watched == pytest.approx(plain, rel=1e-4)  # atomic adds make the embedding's backward vary by itself


def test_a_padded_batch_with_recomputation():
    model = llama().cuda()
    model.gradient_checkpointing_enable()
    last = counted(model, TEXT | {"attention_mask": mask_of([64, 20], 64)})
    assert (last.tokens, last.model_flops) == (STEPS * 84, STEPS * t_flops(64, 20))
    assert last.recomputed_flops > 0


def test_cudnns_recurrent_layers():
    model = module(lambda self, signal: self.lstm(signal)[0], lstm=nn.LSTM(32, 64, 2, batch_first=True)).cuda()
    last = counted(model, {"signal": torch.randn(4, 50, 32)})
    weights, on_the_input = 4 * 64 * (32 + 3 * 64), 4 * 64 * 32  # which needs no gradient
    assert last.model_flops / STEPS == pytest.approx(4 * 50 * (6 * weights - 2 * on_the_input), rel=0.01)


@pytest.mark.parametrize("options", [{"bf16": True}, {"fp16": True}, {"bf16": True, "torch_compile": True}])
def test_hugging_faces_trainer(options, tmp_path):
    def collate(_):
        return {"input_ids": (ids := tokens(2, 16)), "attention_mask": mask_of([16, 5], 16), "labels": ids}

    torch._dynamo.reset()
    quiet = {"report_to": "none", "save_strategy": "no", "disable_tqdm": True, "logging_steps": 1}
    arguments = transformers.TrainingArguments(tmp_path, max_steps=6, gradient_accumulation_steps=2, **quiet | options)
    model, agent = llama(), exporter.start(convention="full")
    trainer = transformers.Trainer(model, arguments, data_collator=collate, train_dataset=list(range(100)))
    trainer.train()
    last = settled(agent)
    assert (last.steps, last.tokens, last.padding_tokens) == (5, 10 * 21, 10 * 11)
    assert last.model_flops == 10 * (21 * T_TOKEN + (16**2 + 5**2) * T_PAIR)
    assert last.loss == pytest.approx(trainer.state.log_history[-2]["loss"], rel=1e-3)


def test_an_assertion_in_a_kernel_has_a_verdict_that_doubts_its_line():
    verdict = test_verdicts.verdict_after("job.batch['input_ids'] += 1000")
    print(verdict)
    assert "failed with" in verdict
    assert "CUDA_LAUNCH_BLOCKING=1 to get" in verdict


BITS = """
import hashlib, sys, torch, exporter
from tests.support.models import llama, mask_of, tokens

torch.manual_seed(0)
torch.use_deterministic_algorithms(True)
wrap, watched = sys.argv[1], sys.argv[2] == "watched"
torch.distributed.init_process_group("nccl", store=torch.distributed.HashStore(), rank=0, world_size=1)
model = runs = llama(attention_dropout=0.1).cuda()
if wrap == "compiled ddp":
    runs = torch.compile(torch.nn.parallel.DistributedDataParallel(model))
elif wrap == "fsdp2":
    from torch.distributed.fsdp import fully_shard
    for part in (*model.model.layers, model):
        fully_shard(part)
agent, optimizer, seen = exporter.start(disabled=not watched), torch.optim.AdamW(model.parameters()), hashlib.sha256()
for index in range(12):
    ids = tokens(2, 32).cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = runs(input_ids=ids, attention_mask=mask_of([32, 9], 32).cuda(), labels=ids).loss
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    if index == 5:
        exporter.profile(2)
for each in model.parameters():
    seen.update(getattr(each, "_local_tensor", each).detach().cpu().numpy().tobytes())
exporter.stop()
print(seen.hexdigest(), torch._dynamo.utils.counters["stats"]["unique_graphs"], watched and agent.snapshot().tokens)
torch.distributed.destroy_process_group()
"""


@pytest.mark.parametrize("wrap", ["none", "compiled ddp", "fsdp2"])
def test_no_bit_changes_and_nothing_more_is_compiled(wrap):
    variables = {"CUBLAS_WORKSPACE_CONFIG": ":4096:8", "NCCL_SOCKET_IFNAME": "lo"}
    plain, watched = (
        run(sys.executable, "-c", BITS, wrap, way, **variables).stdout.splitlines()[-1].split()
        for way in ("plain", "watched")
    )
    assert watched == [*plain[:2], str(11 * 41)]
