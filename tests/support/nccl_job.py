"""Jobs for tests/gpu/test_nccl.py. Each prints its figures as JSON."""

import json
import os
import sys
from functools import cache, partial

import torch
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FSDPModule, FullyShardedDataParallel, fully_shard
from torch.distributed.fsdp.wrap import ModuleWrapPolicy
from torch.distributed.tensor import Replicate
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module

import exporter
from exporter.recording.timing import sampling
from tests.support.cuda_sim import controls
from tests.support.gpu import Job, Layer, Timed, occupy, settled, timed
from tests.support.models import llama, mask_of, tokens

COLLECTIVE_SECONDS = 0.08
STEPS = 3


def trainer(folder):
    from transformers import Trainer, TrainingArguments

    def collate(_):
        ids = tokens(2, 16)
        return {"input_ids": ids, "attention_mask": mask_of([16, 5], 16), "labels": ids}

    agent, model = exporter.start(convention="full"), llama()
    model.set_attn_implementation("eager")  # whose products go through cuBLAS
    arguments = TrainingArguments(
        folder,
        max_steps=6,
        per_device_train_batch_size=2,
        gradient_accumulation_steps=2,
        bf16=True,
        fsdp=True,
        fsdp_config={"version": 2},
        report_to="none",
        save_strategy="no",
        disable_tqdm=True,
    )
    Trainer(model, arguments, data_collator=collate, train_dataset=list(range(100))).train()
    counts = {"product_flops": controls.count("product flops"), "collectives": controls.count("collectives")}
    return vars(settled(agent)) | counts | {"sharded": isinstance(model.model.layers[0], FSDPModule)}


def _ddp(model):
    return torch.nn.parallel.DistributedDataParallel(model)


def _fsdp2(model):
    for layer in model.layers:
        fully_shard(layer)
    return fully_shard(model)


def _tensor_parallel(model):
    plan = {f"layers.{index}": ColwiseParallel(output_layouts=Replicate()) for index in range(len(model.layers))}
    return parallelize_module(model, init_device_mesh("cuda", (2,), mesh_dim_names=("tp",)), plan)


def _gather():
    torch.distributed.all_gather_single(torch.empty(2, device="cuda"), torch.empty(1, device="cuda"))


def _gather_on_one_rank():
    """Torch 2.16 has a new method for it."""
    torch.distributed.gather(torch.empty(1, device="cuda"), list(torch.empty(2, 1, device="cuda")))


def _overlapped(side=cache(torch.cuda.Stream)):  # noqa: B008
    side().wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side()):
        torch.distributed.all_reduce(torch.empty(1, device="cuda"), async_op=True).wait()


def _after_a_copy(side=cache(torch.cuda.Stream)):  # noqa: B008
    with torch.cuda.stream(side()):
        occupy(COLLECTIVE_SECONDS)
    torch.cuda.current_stream().wait_stream(side())


# How the model is wrapped, and what comes before each step.
WAYS = {
    "ddp": (_ddp, int),
    "ddp after a blocking gather": (_ddp, _gather),
    "a gather on one rank": (lambda model: model, _gather_on_one_rank),
    "fsdp1": (partial(FullyShardedDataParallel, auto_wrap_policy=ModuleWrapPolicy({Layer})), int),
    "fsdp2": (_fsdp2, int),
    "tensor": (_tensor_parallel, int),
    "overlapped": (lambda model: model, _overlapped),
    "after a copy": (lambda model: model, _after_a_copy),
}


def _waits_of(wrap, before_step, compute_seconds):
    job = Job()
    job.model = wrap(Timed(compute_seconds / 3, layers=4).cuda())
    job.optimizer = torch.optim.SGD(job.model.parameters(), lr=0.1, foreach=False)  # only some may be DTensors

    def train(steps):
        for _ in range(steps):
            before_step()
            job.train()

    def collectives(steps):
        before = controls.count("collectives")
        seconds = timed(lambda: train(steps))
        return (controls.count("collectives") - before) / steps, seconds / steps

    train(2)
    bare, _ = collectives(1)
    agent = exporter.start(job.model)
    collectives(3)
    before, (watched, seconds) = agent.snapshot().sync_wait_seconds or 0, collectives(STEPS)
    shown = ((settled(agent).sync_wait_seconds or 0) - before) / STEPS
    return {"shown": shown, "idle": seconds - compute_seconds, "added collectives": watched - bare}


def waits():
    """For each way, the seconds of a step in which the agent saw a wait, and in which the model did not run."""
    controls.set_collective_seconds(COLLECTIVE_SECONDS)
    return {name: _waits_of(*way, compute_seconds=0.15) for name, way in WAYS.items()}


def sampled():
    """The host is what limits this job, so timing its many quick collectives would slow it."""
    job = Job()
    agent = exporter.start(job.model)
    controls.set_collective_seconds(0)
    for _ in range(sampling.ALWAYS_TIMED_STEPS + 60):
        for _ in range(20):
            _gather()
        job.train()
    return vars(settled(agent))


def sampled_fsdp2():
    """Whether torch's events are wrapped in each step of a job that the host limits, and after `stop()`."""
    job, plain, wrapped = Job(), torch.cuda.Event.record, []
    job.model = _fsdp2(Timed(layers=8).cuda())
    job.optimizer = torch.optim.SGD(job.model.parameters(), lr=0.1)
    agent = exporter.start(job.model)
    controls.set_collective_seconds(0)
    for _ in range(sampling.ALWAYS_TIMED_STEPS + 27):
        job.train()
        wrapped.append(torch.cuda.Event.record is not plain)
    return vars(settled(agent)) | {"wrapped": wrapped, "left wrapped": torch.cuda.Event.record is not plain}


if __name__ == "__main__":
    controls.join_job(2)
    jobs = {job.__name__: job for job in (trainer, waits, sampled, sampled_fsdp2)}
    print(json.dumps(jobs[sys.argv[1]](*sys.argv[2:])), flush=True)
    os._exit(0)  # the process group would wait for the rank that is not there
