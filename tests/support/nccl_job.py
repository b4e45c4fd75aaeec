"""Jobs for tests/gpu/test_nccl.py. Each prints its figures as JSON."""

import json
import os
import sys

import torch
from torch.distributed.fsdp import FSDPModule, fully_shard

import exporter
from exporter.recording import sampling
from tests.support.cuda_sim import controls
from tests.support.gpu import Job, settled
from tests.support.models import llama, mask_of, tokens

COLLECTIVE_SECONDS = 0.03
STEPS = 20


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


def waits(wrapper):
    """The model takes no time on the device, so every collective is waited for in full."""
    job = Job()
    job.model = fully_shard(job.model) if wrapper == "fsdp2" else torch.nn.parallel.DistributedDataParallel(job.model)
    job.optimizer = torch.optim.SGD(job.model.parameters(), lr=0.1)
    job.train(3)
    controls.set_collective_seconds(COLLECTIVE_SECONDS)

    def grown(name, work):
        before = controls.count(name)
        work()
        return controls.count(name) - before

    def measure(budget_share):
        torch.cuda.synchronize()
        sampling.BUDGET_SHARE, sampling.ALWAYS_TIMED_STEPS = budget_share, 3
        agent, events = exporter.start(job.model), controls.count("cudaEventElapsedTime")
        collectives = grown("collectives", lambda: job.train(STEPS))
        return {
            "wait_seconds": settled(agent).sync_wait_seconds,
            "collective_seconds": collectives * COLLECTIVE_SECONDS,
            "collectives": collectives,
            "events": controls.count("cudaEventElapsedTime") - events,
        }

    bare = grown("collectives", lambda: job.train(STEPS))
    return {"bare collectives": bare, "every step": measure(1e9), "sampled": measure(1e-9)}


if __name__ == "__main__":
    controls.join_job(2)
    print(json.dumps({"trainer": trainer, "waits": waits}[sys.argv[1]](*sys.argv[2:])), flush=True)
    os._exit(0)  # the process group would wait for the rank that is not there
