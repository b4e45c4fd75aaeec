"""`plan`'s memory against torch's own allocator, and the attainable MFU of a job on the device."""

import json

import pytest
import torch

import exporter
from exporter.devices.speeds import card_named
from exporter.tools.planning import allocator
from exporter.tools.planning.forecast import Forecast
from exporter.tools.planning.job import Job
from exporter.tools.planning.source import find_model, lora
from tests.support import gpu
from tests.support.trained_on_device import peak_of_training

pytestmark = gpu.needs_cuda

SIZES = {"hidden_size": 1024, "intermediate_size": 2816, "num_hidden_layers": 4, "vocab_size": 32_000}
LLAMA = {"model_type": "llama", **SIZES, "num_attention_heads": 8, "num_key_value_heads": 4}


@pytest.mark.parametrize(
    ("config", "job"),
    [
        (LLAMA, Job(8, 1024)),
        (LLAMA, Job(8, 1024, precision="bf16", checkpointing=True, accumulation=2)),
        (LLAMA, Job(8, 1024, precision="bf16", adapter=lora(16, None))),
        ({"model_type": "gpt2", "n_layer": 4}, Job(8, 1024)),
    ],
)
def test_the_peak_is_that_of_a_real_training(tmp_path, config, job):
    (tmp_path / "config.json").write_text(json.dumps(config))
    figures = Forecast(find_model(str(tmp_path), job.adapter), job, card_named("H100-SXM"), False).figures()
    assert figures["peak_memory_bytes"] == pytest.approx(peak_of_training(config, job, job.batch_size), rel=0.04)


def test_the_allocator_reserves_what_torchs_does():
    torch.cuda.empty_cache()
    with torch.cuda.stream(torch.cuda.Stream()):  # which has no blocks yet
        before, chance = torch.cuda.memory_reserved(), torch.Generator().manual_seed(0)
        own, alive = allocator.Allocator(2**40), []
        for exponent, freed in torch.rand(300, 2, generator=chance).tolist():
            size = int(2 ** (8 + 19 * exponent))
            alive.append((torch.empty(size, dtype=torch.uint8, device="cuda"), own.take(size)))
            if freed < 0.7:
                own.free(alive.pop(int(freed * len(alive)))[1])
        assert own.reserved_bytes == pytest.approx(torch.cuda.memory_reserved() - before, rel=0.02)


@gpu.needs_simulator
def test_a_job_on_the_device_has_an_attainable_mfu():
    job = gpu.Job(0.001)
    agent = exporter.start(job.model)
    job.train(5)
    torch.cuda.synchronize()
    job.train()
    now = agent.snapshot()
    assert (now.attainable["source"], now.attainable["limit"]) == ("table", "small_batch")
    assert now.mfu < now.attainable_mfu < 0.01
