"""Training what `plan` is asked about, on a GPU or the simulator, for the memory that torch's allocator reports."""

import gc
import time

import torch
import transformers as hf
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

from tests.support.cuda_sim import controls
from tests.support.gpu import SIMULATED


def _model(config, job):
    dtype = torch.bfloat16 if job.precision == "bf16" else torch.float32
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**config), dtype=dtype)
        if job.adapter:
            import peft

            model = peft.get_peft_model(model, peft.PeftConfig.from_peft_type(**job.adapter, lora_dropout=0.1))
    if job.checkpointing:
        model.gradient_checkpointing_enable()
    if job.is_sharded:
        policy = MixedPrecisionPolicy(torch.bfloat16 if job.precision == "mixed" else None)
        for part in (*model.model.layers, model):
            fully_shard(part, mp_policy=policy)
    model.to_empty(device="cuda").train().tie_weights()
    if job.devices > 1 and not job.is_sharded:
        return torch.nn.parallel.DistributedDataParallel(model, init_sync=False)
    return model


def peak_of_training(config, job, rows):
    """Over two steps. Raises torch's error if memory runs out."""
    if job.devices > 1:  # the process group keeps the tensors of its last collectives for a moment
        torch.distributed.barrier()
        time.sleep(0.5)
        torch.distributed.barrier()
    gc.collect()
    torch.cuda.empty_cache()
    before = torch.cuda.memory_allocated()
    model = _model(config, job)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    optimizer = torch.optim.AdamW(each for each in model.parameters() if each.requires_grad)
    tokens = torch.ones(rows, job.seq_length, dtype=torch.long).cuda()
    for _ in range(2):
        for _ in range(min(2, job.accumulation)):
            with torch.autocast("cuda", torch.bfloat16, enabled=job.computes_as == "mixed"):
                loss = model(input_ids=tokens, labels=tokens, use_cache=False).loss
            loss.backward()
            if SIMULATED:
                controls.skip_ahead()
        optimizer.step()
        optimizer.zero_grad()
    return torch.cuda.max_memory_allocated() - before
