"""Sets `plan`'s largest batch and peak memory beside what torch's own allocator gives on the simulated H100.

python -m tests.support.cuda_sim -m benchmarks.largest_batch [FIRST LAST]
"""

import json
import sys
import tempfile
from pathlib import Path
from statistics import median, quantiles

import torch

from exporter.devices.speeds import card_named
from exporter.tools.planning.forecast import Forecast
from exporter.tools.planning.job import Job
from exporter.tools.planning.source import find_model, lora
from tests.support.cuda_sim import controls
from tests.support.trained_on_device import peak_of_training


def decoder(model_type, hidden, layers, **more):
    sizes = {"hidden_size": hidden, "num_hidden_layers": layers, "num_attention_heads": hidden // 128}
    return {"model_type": model_type, "intermediate_size": 4 * hidden, "num_key_value_heads": 4, **sizes, **more}


JOBS = [
    (decoder("llama", 2048, 16, vocab_size=128_256), Job(1, 2048)),
    (decoder("llama", 4096, 16, vocab_size=32_000), Job(1, 2048, precision="bf16")),
    (decoder("qwen3", 2048, 20, vocab_size=151_936), Job(1, 1024, precision="bf16", checkpointing=True)),
    (decoder("qwen2", 1536, 24, vocab_size=151_936), Job(1, 1024, accumulation=4)),
    (decoder("llama", 4096, 24), Job(1, 1024, precision="bf16", adapter=lora(16, "q_proj,v_proj"))),
    (decoder("llama", 3072, 20), Job(1, 4096, checkpointing=True, adapter=lora(16, None))),
    ({"model_type": "gpt2", "n_embd": 1024, "n_layer": 24, "n_head": 16}, Job(1, 1024)),
    (decoder("gpt_neox", 2048, 16), Job(1, 2048, devices=8)),
    (decoder("llama", 4096, 24), Job(1, 2048, devices=8, sharding="full")),
    (decoder("olmoe", 1024, 8, intermediate_size=512, num_experts=32), Job(1, 2048, precision="bf16")),
]


def tried(config, job, rows):
    """The peak, or None if it runs out of memory."""
    try:
        return peak_of_training(config, job, rows)
    except torch.OutOfMemoryError:
        return None


def largest(config, job, guess):
    rows = max(1, guess)
    while tried(config, job, rows) is None:
        if (rows := rows - 1) == 0:
            return 0
    while rows >= guess and tried(config, job, rows + 1) is not None:
        rows += 1
    return rows


def main(jobs):
    controls.join_job(8)
    batch_errors, memory_errors, right = [], [], 0
    for config, job in jobs:
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "config.json").write_text(json.dumps(config))
            figures = Forecast(find_model(folder, job.adapter), job, card_named("H100-SXM"), False).figures()
        planned = figures["largest_batch_size"]
        true = largest(config, job, planned)
        right += abs(planned - true) <= max(1, 0.05 * true)
        batch_errors.append(abs(planned / true - 1))
        memory_errors.append(figures["peak_memory_bytes"] / tried(config, job, job.batch_size) - 1)
        print(f"{config['model_type']} {job}: {planned} for {true}, memory {memory_errors[-1]:+.1%}", flush=True)
    print(f"{right} of {len(jobs)} are right to within one, or 5%")
    for title, errors in (("batch", batch_errors), ("memory", list(map(abs, memory_errors)))):
        most = quantiles(errors, n=10, method="inclusive")[-1]
        print(f"{title}: {median(errors):.1%} at the median, {most:.1%} for 9 in 10")
    return right >= 0.9 * len(jobs)


if __name__ == "__main__":
    sys.exit(not main(JOBS[slice(*map(int, sys.argv[1:]))] if sys.argv[1:] else JOBS))
