"""Run by torchrun on two ranks. For each layout it trains T and writes what one step added to this rank's counters."""

import gc
import json
import sys
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.pipelining import PipelineStage, ScheduleGPipe
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel, parallelize_module

import exporter
from tests.support.models import Loop, SmallGPT, llama, scalar, tokens, untabled_llama

dist.init_process_group("gloo")
RANK = dist.get_rank()


def measure(model, work=None, width=64, **options):
    loop = Loop(model, bare=True, **options)
    work = work or (lambda: scalar(model(tokens(1, width))).backward())
    return [loop.run(work) for _ in range(3)][-1]


def sharded(model):
    for layer in model.model.layers:
        fully_shard(layer)
    return fully_shard(model)


def flattened(model, **options):
    policy = ModuleWrapPolicy({type(model.model.layers[0])})
    return FullyShardedDataParallel(model, auto_wrap_policy=policy, device_id=torch.device("cpu"), **options)


def slow_rank_one(model):
    model.model.layers[1].mlp.register_forward_hook(lambda *_: time.sleep(0.5 * RANK))
    return model


def tensor_parallel(model, names=None):
    plan = {f"self_attn.{name}_proj": ColwiseParallel() for name in "qkv"}
    plan |= {"mlp.gate_proj": ColwiseParallel(), "mlp.up_proj": ColwiseParallel()}
    plan |= {"self_attn.o_proj": RowwiseParallel(), "mlp.down_proj": RowwiseParallel()}
    mesh = init_device_mesh("cpu", (2,), mesh_dim_names=names)
    for layer in model.model.layers:
        parallelize_module(layer, mesh, plan)
    return model


def sliced_by_hand():
    """As Megatron and DeepSpeed leave a model: plain tensors, each a slice."""
    model = llama(num_attention_heads=2, num_key_value_heads=2, intermediate_size=64)
    model.config.update({"num_attention_heads": 4, "num_key_value_heads": 4, "intermediate_size": 128})
    return model


class ColumnParallelLinear(nn.Linear):
    pass


def column_parallel(**options):
    model = nn.Sequential(nn.Embedding(1000, 64), ColumnParallelLinear(64, 32))
    return measure(model, **options)


def context_parallel():
    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp_shard", "cp"))
    model = llama()
    model.mesh = mesh
    return measure(model)


class Stage(nn.Module):
    def __init__(self):
        super().__init__()
        whole = SmallGPT()
        self.parts = nn.Sequential(whole.h[1], whole.lm_head) if RANK else nn.Sequential(whole.wte, whole.h[0])

    def forward(self, values):
        return self.parts(values)


def pipeline():
    stage = Stage()
    schedule = ScheduleGPipe(
        PipelineStage(stage, RANK, 2, torch.device("cpu")), 4, lambda output, target: scalar(output)
    )
    return measure(stage, lambda: schedule.step(target=tokens(4, 128)) if RANK else schedule.step(tokens(4, 128)))


def one_rank_only():
    model = nn.parallel.DistributedDataParallel(llama())
    return unwatched(model) if RANK else measure(model, width=7)


def unwatched(model):
    for _ in range(3):
        scalar(model(tokens(1, 13))).backward()


def lightning_ddp():
    import lightning

    from tests.support.lightning_llama import LightningLlama

    agent = exporter.start()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
    trainer = lightning.Trainer(max_steps=2, accelerator="cpu", devices=2, strategy="ddp", **quiet)
    trainer.fit(LightningLlama(), torch.utils.data.DataLoader([{"input_ids": ids} for ids in tokens(8, 64)]))
    return agent.snapshot()


LAYOUTS = {
    "ddp": lambda: measure(nn.parallel.DistributedDataParallel(llama())),
    "ddp, slow rank": lambda: measure(nn.parallel.DistributedDataParallel(slow_rank_one(llama()))),
    "fsdp1": lambda: measure(flattened(llama(), use_orig_params=True)),
    "fsdp1, traced": lambda: measure(flattened(untabled_llama())),
    "fsdp2": lambda: measure(sharded(llama())),
    "fsdp2, traced": lambda: measure(sharded(untabled_llama())),
    "fsdp2, slow rank": lambda: measure(sharded(slow_rank_one(llama()))),
    "tensor": lambda: measure(tensor_parallel(llama(), ("tp",))),
    "tensor, unnamed mesh": lambda: measure(tensor_parallel(untabled_llama())),
    "sliced": lambda: measure(sliced_by_hand()),
    "sliced, declared": lambda: measure(sliced_by_hand(), parallelism={"tensor": 2}),
    "column": column_parallel,
    "column, declared": lambda: column_parallel(parallelism={"tensor": 2}),
    "context, declared": lambda: measure(llama(), parallelism={"context": 2}),
    "pipeline": pipeline,
    "one rank only": one_rank_only,
    "lightning": lightning_ddp,
    "context": context_parallel,  # last, since torch may keep its mesh alive
}

results = {}
for name, layout in LAYOUTS.items():
    torch.manual_seed(0)
    grown = layout()
    fields = ("model_flops", "tokens", "samples", "sync_wait_seconds")
    results[name] = {field: getattr(grown, field, None) for field in fields}
    results[name]["unavailable"] = getattr(getattr(grown, "now", grown), "unavailable", None)
    exporter.stop()
    gc.collect()
    dist.barrier()
Path(sys.argv[1], f"{RANK}.json").write_text(json.dumps(results))
dist.destroy_process_group()
