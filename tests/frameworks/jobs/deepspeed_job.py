"""DeepSpeed, driven directly, by Hugging Face's Trainer and by Accelerate."""

import os
import time

os.environ["DS_ACCELERATOR"] = "cuda" if {"CUDA_SIM", "JOB_PLACE"} & os.environ.keys() else "cpu"

import deepspeed
import torch
from accelerate import Accelerator, DeepSpeedPlugin
from deepspeed.profiling.flops_profiler import FlopsProfiler
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF
from deepspeed.runtime.zero import stage3, stage_1_and_2
from transformers import Trainer, TrainingArguments

from tests.frameworks.jobs.ranks import (
    DEVICE,
    LATE_SECONDS,
    SIMULATED,
    case,
    join,
    main,
    rank,
    simulated_figures,
    world,
)
from tests.support.models import T_PAIR, SmallGPT, gpt_flops, llama, mask_of, t_flops, tokens

deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # which would be compiled at its first use
deepspeed.get_accelerator().is_fp16_supported = lambda: True  # which it denies of most CPUs
if SIMULATED:  # whose gradients are whatever its memory held
    stage3.is_invalid_grad_norm = stage_1_and_2.is_invalid_grad_norm = lambda _: False
STEPS, MICRO_BATCHES, WIDTH, LENGTHS = 5, 2, 32, [32, 11]


def settings(stage, precision, offload=False):
    zero = {"stage": stage, "stage3_param_persistence_threshold": 100}
    if offload:
        zero |= {"offload_optimizer": {"device": "cpu"}} | ({"offload_param": {"device": "cpu"}} if stage == 3 else {})
    return {
        "train_micro_batch_size_per_gpu": len(LENGTHS),
        "gradient_accumulation_steps": MICRO_BATCHES,
        "zero_optimization": zero,
        "zero_force_ds_cpu_optimizer": False,
        "bf16": {"enabled": precision == "bf16", "check_grad_overflow": not SIMULATED},
        "fp16": {"enabled": precision == "fp16", "initial_scale_power": 4, "hysteresis": 1},
        "gradient_clipping": 1.0,
    }


def engine_of(model, config, **options):
    groups = [{"params": [each for each in model.parameters() if (each.ndim > 1) == wide]} for wide in (True, False)]
    return deepspeed.initialize(model=model, optimizer=torch.optim.AdamW(groups), config=config, **options)[0]


def padded_batch(_=None):
    ids = tokens(len(LENGTHS), WIDTH)
    return {"input_ids": ids, "attention_mask": mask_of(LENGTHS, WIDTH), "labels": ids}


def of_padded_batches(replicas):
    batches = replicas * MICRO_BATCHES
    return {"tokens": batches * sum(LENGTHS), "flops": batches * t_flops(*LENGTHS)}


def direct(stage, precision, offload=False, tensor=1, slow=False, overflow_at=None):
    join()
    model = llama(attn_implementation="eager")
    config = settings(stage, precision, offload) | ({"tensor_parallel": {"autotp_size": tensor}} if tensor > 1 else {})
    engine, losses = engine_of(model, config), []
    torch.manual_seed(rank() // tensor)

    def step(factor=1):
        for _ in range(MICRO_BATCHES):
            time.sleep(LATE_SECONDS * slow * rank())
            losses.append(engine(**{name: each.to(DEVICE) for name, each in padded_batch().items()}).loss)
            engine.backward(losses[-1] * factor)
            engine.step()

    for index in range(STEPS):
        step(float("inf") if index == overflow_at else 1)
        if index == 2 and not SIMULATED:
            engine.save_checkpoint(f"checkpoint-{os.environ['MASTER_PORT']}")
    simulated = simulated_figures(step) if SIMULATED else {}
    return of_padded_batches(world() // tensor) | {
        "updates": engine.global_steps - engine.skipped_steps,
        "masked_flops": MICRO_BATCHES * len(LENGTHS) * T_PAIR * WIDTH**2 // 2,
        "attempts": engine.global_steps,
        "losses": [each.item() for each in losses],
        "loss": sum(each.item() for each in losses[-MICRO_BATCHES:]) / MICRO_BATCHES,
        **simulated,
    }


def own_figure():
    """DeepSpeed's profiler counts a forward, with the half of the pairs that the causal mask drops."""
    join()
    engine = engine_of(llama(attn_implementation="eager"), settings(1, "fp32"))
    batch = {"input_ids": (ids := tokens(2, WIDTH)), "labels": ids}
    for _ in range(STEPS * MICRO_BATCHES):
        engine.backward(engine(**batch).loss)
        engine.step()
    profiler = FlopsProfiler(llama(attn_implementation="eager"))
    profiler.start_profile()
    profiler.model(**batch)
    products = 6 * profiler.get_total_macs() - 2 * T_PAIR * WIDTH**2 // 2
    profiler.end_profile()
    return {"updates": STEPS, "tokens": MICRO_BATCHES * 2 * WIDTH, "flops": MICRO_BATCHES * products}


def pipeline():
    def cross_entropy(logits, targets):
        return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    join()
    deepspeed.init_distributed()
    whole = SmallGPT()
    layers = [whole.wte, *whole.h, whole.lm_head]
    model = deepspeed.PipelineModule(layers, num_stages=2, loss_fn=cross_entropy, partition_method="uniform")
    engine = engine_of(model, settings(0, "fp32"))
    for _ in range(STEPS):
        loss = engine.train_batch((ids, ids.roll(1)) for ids in tokens(MICRO_BATCHES * 2, WIDTH).split(2))
    rows = [WIDTH] * 2 * MICRO_BATCHES
    return {"updates": STEPS, "tokens": sum(rows), "flops": gpt_flops(*rows), "loss": loss.item() if rank() else None}


def ulysses():
    """Each rank has half of a packed row, whose second document is on both."""
    join()
    deepspeed.init_distributed()
    model, lengths = llama(), [10, 44, 10]
    mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, micro_batch_size=1)
    config = settings(3, "fp32") | {"sequence_parallel_size": 2, "train_micro_batch_size_per_gpu": 1}
    engine, positions = engine_of(model, config, mpu=mpu), torch.cat([torch.arange(each) for each in lengths])
    for _ in range(STEPS * MICRO_BATCHES):
        ids = tokens(1, 32)
        engine.backward(engine(input_ids=ids, position_ids=positions.chunk(2)[rank()][None], labels=ids).loss)
        engine.step()
    figures = {"tokens": sum(lengths), "samples": len(lengths), "flops": t_flops(*lengths)}
    return {"updates": STEPS} | {name: MICRO_BATCHES * figure for name, figure in figures.items()}


def trainer(stage, precision, slow=False):
    def collate(_):
        time.sleep(LATE_SECONDS * slow * rank())
        return padded_batch()

    arguments = TrainingArguments(
        "trainer",
        deepspeed=settings(stage, precision) if stage else None,
        per_device_train_batch_size=len(LENGTHS),
        gradient_accumulation_steps=MICRO_BATCHES,
        max_steps=STEPS,
        logging_steps=1,
        save_steps=3,
        bf16=precision == "bf16",
        use_cpu=True,
        ddp_backend="gloo",
        optim="adamw_torch",
        report_to="none",
    )
    trainer = Trainer(llama(), arguments, data_collator=collate, train_dataset=list(range(100)))
    trainer.train()
    return of_padded_batches(world()) | {"updates": STEPS, "mean_loss": trainer.state.log_history[-2]["loss"]}


def accelerate():
    join()
    plugin = DeepSpeedPlugin(settings(2, "fp32"))
    accelerator = Accelerator(deepspeed_plugin=plugin, gradient_accumulation_steps=MICRO_BATCHES)
    model, losses = llama(), []
    model, optimizer = accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    for _ in range(STEPS * MICRO_BATCHES):
        with accelerator.accumulate(model):
            losses.append(model(**padded_batch()).loss)
            accelerator.backward(losses[-1])
            optimizer.step()
    loss = sum(each.item() for each in losses[-MICRO_BATCHES:]) / MICRO_BATCHES
    return of_padded_batches(world()) | {"updates": model.global_steps, "loss": loss}


case("zero 0", direct, 2, stage=0, precision="fp32")
case("zero 1 bf16", direct, 2, stage=1, precision="bf16")
case("zero 2 fp16 overflow", direct, 2, stage=2, precision="fp16", overflow_at=3)
case("zero 2 offload", direct, 2, stage=2, precision="bf16", offload=True)
case("zero 3 bf16", direct, 2, agent="run", stage=3, precision="bf16")
case("zero 3 bf16 unwatched", direct, 2, agent="off", stage=3, precision="bf16")
case("zero 3 offload", direct, 2, stage=3, precision="bf16", offload=True)
case("zero 3 slow", direct, 2, stage=3, precision="bf16", slow=True)
case("tensor", direct, 2, stage=0, precision="bf16", tensor=2)
case("own figure", own_figure)
case("pipeline", pipeline, 2)
case("ulysses", ulysses, 2)
case("trainer zero 3", trainer, 2, agent="run", stage=3, precision="bf16")
case("trainer slow", trainer, 2, stage=0, precision="fp32", slow=True)
case("accelerate", accelerate, 2)
case("zero 2", direct, 2, place="simulator", stage=2, precision="bf16")
case("zero 3", direct, 2, place="simulator", stage=3, precision="bf16")
case("zero 1 bf16", direct, place="gpu", stage=1, precision="bf16")
case("zero 2 fp16 overflow", direct, place="gpu", stage=2, precision="fp16", overflow_at=3)
case("zero 3 bf16", direct, agent="run", place="gpu", stage=3, precision="bf16")
case("zero 3 offload", direct, place="gpu", stage=3, precision="bf16", offload=True)
if __name__ == "__main__":
    main()
