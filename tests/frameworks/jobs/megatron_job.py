"""Megatron-core's GPTModel, with its own wrappers, optimizers and schedules."""

import functools
import os
import time

import torch
from megatron.core import dist_checkpointing, parallel_state
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads
from megatron.core.models.gpt import GPTModel
from megatron.core.models.gpt.gpt_layer_specs import get_gpt_decoder_block_spec, get_gpt_mtp_block_spec
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.pipeline_parallel import get_forward_backward_func
from megatron.core.tensor_parallel import random as parallel_random
from megatron.core.transformer import MLATransformerConfig, TransformerConfig, multi_latent_attention
from megatron.core.transformer.module import Float16Module
from megatron.core.transformer.moe import moe_utils

from tests.frameworks.jobs.ranks import (
    DEVICE,
    LATE_SECONDS,
    ON_CPU,
    SIMULATED,
    case,
    join,
    main,
    rank,
    simulated_figures,
    world,
)

HIDDEN, WIDE, LAYERS, VOCABULARY, WIDTH = 64, 160, 4, 256, 48
STEPS, MICRO_BATCHES = 4, 2
DOCUMENTS = [5, 30, 13]  # of a packed row


def stand_in_for_the_gpu():
    """Megatron asks for "cuda" by name."""

    def on_cpu(make):
        return lambda *args, **kwargs: make(*args, **kwargs | ({"device": "cpu"} if "device" in kwargs else {}))

    for name in ("arange", "empty", "full", "ones", "tensor", "zeros"):
        setattr(torch, name, on_cpu(getattr(torch, name)))
    torch.cuda.current_device, torch.cuda.synchronize = lambda: "cpu", lambda *_: None
    torch.Tensor.cuda = torch.nn.Module.cuda = lambda self, *_, **__: self
    torch.cuda.get_rng_state = parallel_random._get_cuda_rng_state = lambda *_, **__: torch.get_rng_state()
    parallel_random._set_cuda_rng_state = lambda *_, **__: None
    cast = torch.Tensor.type
    torch.Tensor.type = lambda self, *to: cast(self, *to) if to else cast(self).replace("torch", "torch.cuda")


class Attention(torch.nn.Module):
    """In place of Transformer Engine's, which needs a GPU. Megatron's own takes no packed rows, slices or latents."""

    def __init__(self, **_):
        super().__init__()

    def forward(self, query, key, value, *_, packed_seq_params=None, **__):
        ranks = getattr(packed_seq_params, "local_cp_size", None) or parallel_state.get_context_parallel_world_size()
        if packed_seq_params is not None:
            query, key, value = (each.unsqueeze(1) for each in (query, key, value))
        if ranks > 1:
            gather = functools.partial(
                torch.distributed.nn.all_gather, group=parallel_state.get_context_parallel_group()
            )
            key, value = torch.cat(gather(key.contiguous())), torch.cat(gather(value.contiguous()))
        query, key, value = (each.permute(1, 2, 0, 3) for each in (query, key, value))
        keeps = torch.block_diag(*(torch.ones(each, each) for each in (DOCUMENTS if packed_seq_params else [WIDTH])))
        keeps = keeps.tril().bool().chunk(ranks)[parallel_state.get_context_parallel_rank() % ranks]
        mixed = torch.nn.functional.scaled_dot_product_attention(query, key, value, keeps)
        return mixed.permute(2, 0, 1, 3).flatten(2)


def true_flops(config, lengths):
    attention, pair = 4 * HIDDEN**2, 2 * HIDDEN
    if (
        config.multi_latent_attention
    ):  # ranks of 32 and 16; 4 heads of 16 and 8 for queries and keys, and of 12 for values
        attention, pair = 64 * 32 + 32 * 96 + 64 * 24 + 16 * 112 + 48 * 64, 96 + 48
    elif config.num_query_groups == 2:
        attention = 3 * HIDDEN**2
    mlp = (3 if config.gated_linear_unit else 2) * HIDDEN * WIDE
    if config.num_moe_experts:
        mlp = 2 * mlp + config.num_moe_experts * HIDDEN
    ahead = config.mtp_num_layers or 0
    weights = (LAYERS + ahead) * (attention + mlp) + (1 + ahead) * HIDDEN * VOCABULARY + ahead * 2 * HIDDEN**2
    return sum(6 * weights * length + (LAYERS + ahead) * 3 * pair * length**2 for length in lengths)


def build(config, chunk, sharded_optimizer, own_attention):
    chunks = config.virtual_pipeline_model_parallel_size
    place = {"ignore_virtual": False, "vp_stage": chunk} if chunks else {}
    first, last = parallel_state.is_pipeline_first_stage(**place), parallel_state.is_pipeline_last_stage(**place)
    stage = chunk if chunks else None
    spec = get_gpt_decoder_block_spec(config, use_transformer_engine=False, vp_stage=stage)
    for layer in spec.layer_specs if own_attention else ():
        layer.submodules.self_attention.submodules.core_attention = Attention
    ahead = get_gpt_mtp_block_spec(config, spec, use_transformer_engine=False) if config.mtp_num_layers else None
    model = GPTModel(config, spec, VOCABULARY, WIDTH, first, last, mtp_block_spec=ahead, vp_stage=stage).to(DEVICE)
    wrapped = Float16Module(config, model) if config.bf16 or config.fp16 else model
    reduction = DistributedDataParallelConfig(
        use_distributed_optimizer=sharded_optimizer, grad_reduce_in_fp32=config.bf16
    )
    return DistributedDataParallel(config, reduction, wrapped)


def train(
    tensor=1, stages=1, chunks=None, context=1, experts=1, precision="fp32", rows=2, sharded_optimizer=False,
    packed=False, masked=False, slow=False, saves=False, evaluates=False, own_slices=None, kind=TransformerConfig,
    **options,
):  # fmt: skip
    if ON_CPU:
        stand_in_for_the_gpu()
    moe_utils.te_general_gemm = None  # this version uses both without Transformer Engine, which defines them
    multi_latent_attention.TELinear = type(None)
    torch.compiler.set_stance("force_eager" if ON_CPU or SIMULATED else "default")
    join()
    sizes = {
        "tensor_model_parallel_size": tensor,
        "pipeline_model_parallel_size": stages,
        "virtual_pipeline_model_parallel_size": chunks,
        "context_parallel_size": context,
        "expert_model_parallel_size": experts,
    }
    parallel_state.initialize_model_parallel(**sizes, create_gloo_process_groups=ON_CPU)
    parallel_random.model_parallel_cuda_manual_seed(0)
    dtype = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}[precision]
    formats = {"params_dtype": dtype, "bf16": precision == "bf16", "fp16": precision == "fp16"}
    shape = {"num_layers": LAYERS, "hidden_size": HIDDEN, "ffn_hidden_size": WIDE, "num_attention_heads": 4}
    config = kind(
        **shape, **sizes, **formats, **options, pipeline_dtype=dtype, use_cpu_initialization=True,
        add_bias_linear=False, finalize_model_grads_func=finalize_model_grads, deallocate_pipeline_outputs=True,
    )  # fmt: skip
    own_attention = packed or context > 1 or config.multi_latent_attention
    models = [build(config, chunk, sharded_optimizer, own_attention) for chunk in range(chunks or 1)]
    updating = OptimizerConfig(lr=1e-3, use_distributed_optimizer=sharded_optimizer, initial_loss_scale=16, **formats)
    optimizer = get_megatron_optimizer(updating, models, use_gloo_process_groups=ON_CPU)
    config.grad_scale_func = optimizer.scale_loss
    torch.manual_seed(parallel_state.get_data_parallel_rank())
    slices = own_slices or context
    width, losses, updated = WIDTH // slices, [], []

    def loss_of(each_token):
        losses.append(each_token.float().mean().item())
        return each_token.float().sum(), torch.tensor(each_token.numel(), dtype=torch.int, device=DEVICE), {}

    def forward(_, model):
        time.sleep(LATE_SECONDS * slow * rank())
        ids, inner = torch.randint(VOCABULARY, (rows, width)).to(DEVICE), model.module
        inner = getattr(inner, "module", inner)
        given = (ids, torch.arange(width, device=DEVICE).expand(rows, -1)) if inner.pre_process else (None, None)
        hidden_pairs = torch.ones(rows, 1, width, width, dtype=torch.bool, device=DEVICE).triu(1) if masked else None
        bounds = torch.tensor([0, *DOCUMENTS]).cumsum(0).int()
        more = {"packed_seq_params": PackedSeqParams("thd", bounds, bounds, local_cp_size=own_slices)} if packed else {}
        return model(*given, hidden_pairs, labels=ids if inner.post_process else None, **more), loss_of

    schedule = functools.partial(
        get_forward_backward_func(), forward_step_func=forward, data_iterator=[None] * len(models), model=models,
        num_microbatches=MICRO_BATCHES, seq_length=WIDTH, micro_batch_size=rows,
    )  # fmt: skip

    def step():
        if evaluates:
            with torch.no_grad():
                schedule(forward_only=True)
        for model in models:
            model.zero_grad_buffer()
        optimizer.zero_grad()
        schedule()
        updated.append(optimizer.step()[0])

    for index in range(STEPS):
        step()
        if saves and index == 1:
            os.makedirs(folder := f"checkpoint-{os.environ['MASTER_PORT']}", exist_ok=True)
            dist_checkpointing.save(models[0].sharded_state_dict(), folder)
    simulated = simulated_figures(step) if SIMULATED else {}
    lengths = (DOCUMENTS if packed else [WIDTH] * rows) * MICRO_BATCHES * (world() // (tensor * stages * slices))
    return {
        "updates": sum(updated),
        "tokens": sum(lengths),
        "samples": len(lengths),
        "flops": true_flops(config, lengths),
        "masked_flops": MICRO_BATCHES * rows * LAYERS * 6 * HIDDEN * WIDTH**2 / tensor,
        "layers_forward": (true_flops(config, lengths) - 6 * HIDDEN * VOCABULARY * sum(lengths)) / 3,
        "losses": losses,
        "loss": sum(losses[-MICRO_BATCHES:]) / MICRO_BATCHES if losses else None,
        **simulated,
    }


EXPERTS = {"num_moe_experts": 4, "moe_router_topk": 2}
LATENT = {"q_lora_rank": 32, "kv_lora_rank": 16, "qk_head_dim": 16, "qk_pos_emb_head_dim": 8, "v_head_dim": 12}
RECOMPUTED = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}
case("one row, masked", train, rows=1, masked=True, gated_linear_unit=True, num_query_groups=2)
case("recomputed", train, precision="bf16", **RECOMPUTED)
case("fp16", train, precision="fp16", calculate_per_token_loss=True)
case("latent attention", train, kind=MLATransformerConfig, rope_type="rope", **LATENT)
case("evaluated", train, evaluates=True)
case("packed", train, rows=1, packed=True)
case("data", train, 2, agent="run", precision="bf16", sharded_optimizer=True, saves=True)
case("data unwatched", train, 2, agent="off", precision="bf16", sharded_optimizer=True)
case("data slow", train, 2, precision="bf16", slow=True)
case("tensor", train, 2, tensor=2, precision="bf16", masked=True)
case("tensor slow", train, 2, tensor=2, slow=True)
case("pipeline", train, 2, stages=2, precision="bf16")
case("interleaved", train, 2, stages=2, chunks=2, overlap_p2p_comm=True, batch_p2p_comm=False)
case("tensor and pipeline", train, 4, tensor=2, stages=2)
case("context", train, 2, context=2)
case("context, packed", train, 2, context=2, rows=1, packed=True)
case("context, by batch", train, 2, context=2, rows=1, packed=True, own_slices=1)
case("experts", train, 2, experts=2, precision="bf16", **EXPERTS)
case("tokens ahead", train, mtp_num_layers=1)
case("tensor", train, 2, place="simulator", tensor=2, precision="bf16")
case("data", train, 2, place="simulator", precision="bf16", sharded_optimizer=True)
case("data", train, agent="run", place="gpu", precision="bf16", sharded_optimizer=True)
case("recomputed", train, place="gpu", precision="bf16", masked=True, **RECOMPUTED)
case("experts", train, place="gpu", precision="bf16", **EXPERTS)
if __name__ == "__main__":
    main()
