"""Replaying one forward and backward of a model that has no weights."""

import inspect
import math
import warnings
from collections.abc import Mapping
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn

from ...runtime.collector import collector_paused
from ...torch_compat import private_api
from ...torch_compat.fake_tensors import AroundOperators, fake_tensors
from ..loading import loading
from . import as_on_a_gpu
from .as_on_a_gpu import AsOnAGpu
from .building import build
from .example_inputs import takes_text_alone
from .job import Job
from .source import ModelSource
from .step import ROOT, Step, Weight, are_alike, at_batch_size
from .step_log import StepLog

LEAST_REPLAYED_TOKENS = 512
LORA_DROPOUT = 0.1


def _blocks(model: nn.Module) -> dict[Tensor, int]:
    """Each weight, with the layer that FSDP would gather it with."""
    layers: dict[str, int] = {}
    blocks = {}
    for path, weight in (*model.named_parameters(), *model.named_buffers()):
        names = path.split(".")
        depth = next((index for index, name in enumerate(names) if name.isdigit()), None)
        blocks[weight] = ROOT if depth is None else layers.setdefault(".".join(names[: depth + 1]), len(layers))
    return blocks


def _make_fake(model: nn.Module, dtype: torch.dtype, has_adapter: bool, fake: AbstractContextManager[object]) -> None:
    """Peft keeps its adapters in fp32, and transformers its buffers in whatever they were made in."""
    made: dict[Tensor, Tensor] = {}
    for module in model.modules():
        for table in (private_api.parameter_table(module), private_api.buffer_table(module)):
            for name, old in table.items():
                if old is not None and old not in made:
                    is_cast = isinstance(old, nn.Parameter) and not (has_adapter and old.requires_grad)
                    with fake:
                        new = torch.empty(old.shape, dtype=dtype if is_cast else old.dtype, device="cpu")
                        made[old] = nn.Parameter(new, old.requires_grad) if isinstance(old, nn.Parameter) else new
                if old is not None:
                    table[name] = made[old]


def _built(source: ModelSource, job: Job, trust_remote_code: bool) -> nn.Module:
    if job.adapter is not None and job.adapter.get("peft_type") == "LORA":
        with suppress(ValueError):  # peft has no dropout for a stack of experts
            return build(replace(source, adapter={"lora_dropout": LORA_DROPOUT, **job.adapter}), trust_remote_code)
    return build(replace(source, adapter=job.adapter), trust_remote_code)


def _loss(model: Any, tokens: Tensor) -> Tensor:
    """The model's own, where it predicts tokens."""
    accepted = inspect.signature(model.forward).parameters
    arguments: dict[str, Any] = {"input_ids": tokens}
    if "use_cache" in accepted or hasattr(model.config, "use_cache"):
        arguments["use_cache"] = False
    if model.get_output_embeddings() is not None and "labels" in accepted:
        arguments["labels"] = tokens
    elif getattr(model.config, "is_encoder_decoder", False):
        arguments["decoder_input_ids"] = tokens
    first: Tensor = model(**arguments)[0]  # which is the loss, if there is one
    return first.float().mean() if first.ndim else first


class Replay:
    """One model, as one job sets it up."""

    def __init__(self, source: ModelSource, job: Job, trust_remote_code: bool) -> None:
        self._job, self._name, self._fake = job, source.name, fake_tensors()
        if source.config.get("quantization_config"):
            raise ValueError(
                f"{source.name} is quantised, which plan does not cover. Give the config of the plain model"
            )
        model: Any = _built(source, job, trust_remote_code)
        self._model: nn.Module = model
        if not takes_text_alone(model):
            raise ValueError(f"plan takes models of text, and {source.name} takes other input. `flops` counts it")
        if getattr(model.config, "pad_token_id", 0) is None:
            model.config.pad_token_id = 0  # a classifier takes no batch without one
        dtype = torch.bfloat16 if job.computes_as == "bf16" else torch.float32
        _make_fake(model.train(), dtype, job.adapter is not None, self._fake)
        with loading(source.name), warnings.catch_warnings(record=True):
            import transformers

            transformers.AttentionInterface.register(as_on_a_gpu.ATTENTION, as_on_a_gpu.fused_attention)
            model.set_attn_implementation(as_on_a_gpu.ATTENTION)
            if job.checkpointing:
                # Torch leaves the function mode for backward, and so for the forwards that it runs again there.
                options = {"use_reentrant": False, "context_fn": lambda: (nullcontext(), AsOnAGpu())}
                model.gradient_checkpointing_enable(gradient_checkpointing_kwargs=options)

    def step(self, batch_size: int) -> Step:
        """Raises ValueError, with the cause."""
        blocks = _blocks(self._model)
        log = StepLog(self._fake, blocks)
        as_on_a_gpu.kernels.set(log.kernels)
        try:
            with collector_paused(), warnings.catch_warnings(record=True), AroundOperators(log.run), AsOnAGpu():
                tokens = torch.ones((batch_size, self._job.seq_length), dtype=torch.long)
                with torch.autocast("cpu", torch.bfloat16, enabled=self._job.computes_as == "mixed"):
                    loss = _loss(self._model, tokens)
                loss.backward()
                del loss, tokens
        except Exception as error:
            raise ValueError(f"a step of {self._name} cannot be replayed: {self._cause_of(error)}") from error
        step = Step(batch_size, log.kernels, list(log.events), log.tensor_bytes, _weights(blocks, log))
        self._model.zero_grad()
        return step

    def _cause_of(self, error: Exception) -> str:
        if any(word in type(error).__name__ for word in ("DataDependent", "DynamicOutputShape")):
            return f"what it does depends on the values of its activations ({str(error)[:80]})"
        cause = str(error)[:200] or type(error).__name__
        longest = getattr(self._model.config, "max_position_embeddings", None)
        if isinstance(longest, int) and self._job.seq_length > longest:
            return f"{cause}. --seq-length is over {longest}, this model's longest text"
        return cause


class Steps:
    """The job's step for any batch. Most models need only two replays for that, and those that work in chunks more."""

    def __init__(self, replay: Replay, job: Job) -> None:
        self._replay = replay
        # With one row torch skips some copies, and with few tokens some experts get none.
        rows = max(job.batch_size, 2, math.ceil(LEAST_REPLAYED_TOKENS / job.seq_length))
        self._pair = replay.step(rows), replay.step(rows + 1)
        self._is_linear = are_alike(*self._pair)
        self._known = {step.batch_size: step for step in self._pair}

    def at(self, batch_size: int) -> Step:
        if batch_size in self._known:
            return self._known[batch_size]
        if self._is_linear:
            return at_batch_size(*self._pair, batch_size)
        return self._known.setdefault(batch_size, self._replay.step(batch_size))


def _weights(blocks: Mapping[Tensor, int], log: StepLog) -> list[Weight]:
    return [
        Weight(each.numel(), each.element_size(), block, None if each.grad is None else log.number_of(each.grad))
        for each, block in blocks.items()
    ]
