"""torchtitan's own trainer, on its debug models cut to a layer or two."""

import json
import os
import random
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import MagicMock

import torch
from torch.distributed.fsdp._fully_shard import _fsdp_collectives
from torch.nn.attention import flex_attention
from torchtitan.tools import utils

from examples import toy
from tests.frameworks.jobs.ranks import ON_CPU, SIMULATED, case, join, main
from tests.support.cuda_sim import controls

STEPS, ROWS = 4, 2


def stand_in_for_the_gpu():
    """It has no CPU backend. Dynamo still captures what it compiles, but no C++ is built."""
    card = SimpleNamespace(total_memory=2**30)
    utils.device_type, utils.get_local_device = "cpu", lambda: torch.device("cpu")
    utils.device_module = MagicMock(
        current_device=int, get_device_name=str, get_device_properties=lambda _: card, memory_stats=lambda _: {}
    )
    sys.modules["torchtitan.distributed.minimal_async_ep.kernels"] = MagicMock()  # which needs Triton
    flex_attention._validate_device = lambda *_: None
    compile_ = torch.compile
    torch.compile = lambda *args, **kwargs: compile_(*args, backend="eager", fullgraph=kwargs.get("fullgraph", False))
    factors = _fsdp_collectives._get_gradient_divide_factors  # gloo can only add
    _fsdp_collectives._get_gradient_divide_factors = lambda *args, **_: factors(*args[:5], True)


if ON_CPU:
    stand_in_for_the_gpu()
torch.distributed.set_timeout = lambda *_, **__: None  # which it expects of a later torch

from torchtitan.models.common import attention  # noqa: E402
from torchtitan.models.deepseek_v3.config_registry import deepseek_v3_debugmodel  # noqa: E402
from torchtitan.models.llama3.config_registry import llama3_debugmodel  # noqa: E402
from torchtitan.models.qwen3.config_registry import qwen3_moe_debug  # noqa: E402

attention._compiled_create_block_mask = flex_attention.create_block_mask


def write_text():
    folder, chooser = Path(f"text-{os.getpid()}"), random.Random(0)
    toy.tokenizer().save_pretrained(folder / "tokenizer")
    (folder / "data").mkdir()
    texts = (" ".join(chooser.choices(toy.WORDS[3:], k=chooser.randint(10, 90))) for _ in range(300))
    (folder / "data/train.json").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    return str(folder / "tokenizer"), str(folder / "data")


def train(model, layers, pair, width=128, compiled=False, saves=False, accumulated=1, **parallelism):
    """`pair` is the multiply-adds of one pair in one layer's attention."""
    config = model()
    config.model_spec.model.layers = config.model_spec.model.layers[:layers]
    config.hf_assets_path, config.dataloader.dataset_path = write_text()
    config.dump_folder, config.debug.seed = f"titan-{os.environ['MASTER_PORT']}", 0
    config.compile.enable, config.checkpoint.enable, config.checkpoint.interval = compiled, saves, 2
    training = {"steps": STEPS, "seq_len": width, "local_batch_size": ROWS, "disable_cuda_graphs": ON_CPU}
    for name, value in (training | ({"mixed_precision_param": "float32"} if ON_CPU else {})).items():
        setattr(config.training, name, value)
    if accumulated > 1:
        config.training.global_batch_size = accumulated * ROWS * int(os.environ["WORLD_SIZE"])
    for name, value in {"spmd_backend": "partial_dtensor", **parallelism}.items():
        setattr(config.parallelism, name, value)
    join()
    trainer, documents, losses = config.build(), [], []
    batches, log = trainer.batch_generator, trainer.metrics_processor.log

    def note_documents(loader):
        for inputs, labels in batches(loader):
            for row in inputs["positions"].tolist():
                starts = [at for at, position in enumerate(row) if not (at and position)]
                documents.extend(end - start for start, end in zip(starts, [*starts[1:], width], strict=True))
            yield inputs, labels

    trainer.batch_generator = note_documents
    trainer.metrics_processor.log = lambda step, loss, *args, **kwargs: (
        losses.append(loss),
        log(step, loss, *args, **kwargs),
    )
    trainer.train()
    # Its own figure bills every pair of a whole row. Each rank's documents are shared with these many others.
    dims, per_token = trainer.parallel_dims, trainer.metrics_processor.num_flops_per_token
    weights = (per_token - 6 * layers * pair * width) * sum(documents)
    flops = weights + 3 * layers * pair * sum(length**2 for length in documents)
    figures = {"tokens": sum(documents), "samples": len(documents), "flops": flops}
    shares = {name: figure / STEPS / (dims.tp * dims.cp) for name, figure in figures.items()}
    replays = {"replays": controls.count("cudaGraphLaunch")} if SIMULATED else {}
    return {"updates": STEPS, "own_share": shares, "mean_loss": losses[-1], "losses": losses, **replays}


LLAMA = {"model": llama3_debugmodel, "layers": 2, "pair": 2 * 256}
QWEN = {"model": qwen3_moe_debug, "layers": 1, "pair": 2 * 16 * 128}
case("dense", train, agent="run", **LLAMA, saves=True, accumulated=2)
case("dense unwatched", train, agent="off", **LLAMA, saves=True, accumulated=2)
case("compiled", train, **LLAMA, compiled=True)
case("experts", train, model=deepseek_v3_debugmodel, layers=2, pair=16 * (192 + 128))
case("fsdp", train, 2, **LLAMA)
case("tensor", train, 2, **LLAMA, tensor_parallel_degree=2, spmd_backend="full_dtensor")
case("dtensor batches", train, 2, **LLAMA, spmd_backend="full_dtensor")
case("tensor compiled", train, 2, **LLAMA, compiled=True, tensor_parallel_degree=2)
case("context", train, 2, **LLAMA, width=256, context_parallel_degree=2)
case("experts and tensor", train, 2, **QWEN, tensor_parallel_degree=2, expert_parallel_degree=2)
case("graphs", train, place="simulator", **LLAMA | {"layers": 1}, accumulated=2)
case("graphs", train, place="gpu", **LLAMA, accumulated=2)
case("compiled", train, place="gpu", **LLAMA, compiled=True)
if __name__ == "__main__":
    main()
