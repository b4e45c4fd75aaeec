"""Megatron-core, whose optimizers update copies of the weights, and whose models are one rank's part of a job's."""

import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from ..core.records import ParallelLayout
from ..flops.cost import ALL_PAIRS, CostModel, Matrix, Pattern, Term, Unit, merged
from .interface import (
    Adapter,
    Args,
    FoundLoss,
    InPhase,
    Kwargs,
    Patch,
    ReturnsLoss,
    Role,
    Updates,
    argument,
    with_gradients,
)

_GPT = "megatron.core.models.gpt.gpt_model"
_SCHEDULES = "megatron.core.pipeline_parallel.schedules"
# A model with any of these has layers that the formula does not describe.
_OTHER_LAYERS = ("experimental_attention_variant", "heterogeneous_block_specs", "moe_latent_size", "is_hybrid_model")
_WEIGHT_LISTS = ("float16_groups", "fp32_from_fp32_groups")


def _parameters(optimizer: Any) -> Iterator[Any]:
    own = vars(optimizer)
    for part in own.get("chained_optimizers", ()):
        yield from _parameters(part)
    for chunk in own.get("model_chunks") or ():
        yield from chunk.parameters()
    yield from (weight for name in _WEIGHT_LISTS for group in own.get(name, ()) for weight in group)
    if own.get("optimizer") is not None:
        yield from optimizer.get_parameters()


def _loss(args: Args, kwargs: Kwargs, result: Any) -> FoundLoss | None:
    """Only the last stage has one. Unless it is a sum over tokens, it has been divided among the micro-batches."""
    loss, tokens = result
    if getattr(loss, "ndim", None) != 0 or not with_gradients(args):
        return None
    config = argument(args, kwargs, 3, "config")
    if tokens.is_cpu and not tokens:  # a loss function that gives no count has its loss multiplied instead
        return FoundLoss(loss, 1 / config.context_parallel_size)
    return FoundLoss(loss, None, tokens) if config.calculate_per_token_loss else FoundLoss(loss)


def _layout(modules: Sequence[Any]) -> ParallelLayout | None:
    state: Any = sys.modules.get("megatron.core.parallel_state")
    if state is None or not state.model_parallel_is_initialized():
        return None
    return ParallelLayout(
        tensor=state.get_tensor_model_parallel_world_size(),
        context=state.get_context_parallel_world_size(),
        first_stage=state.get_pipeline_model_parallel_rank() == 0,
        pipelined=state.get_pipeline_model_parallel_world_size() > 1,
        expert=state.get_expert_model_parallel_world_size(),
    )


def _restated(model: Any, given: Kwargs) -> Kwargs:
    """Its attention keeps documents apart by their bounds or by its mask, and never by their positions."""
    ids, hidden, shards = given.get("input_ids"), given.get("decoder_input"), 1
    if not model.pre_process:
        ids, hidden = None, model.decoder.input_tensor
        shards = model.config.tensor_model_parallel_size if model.config.sequence_parallel else 1
    usual = {"input_ids": ids, "attention_mask": given.get("attention_mask")}
    if hidden is not None and ids is None:
        shape = hidden.shape[1], shards * hidden.shape[0], 1
        usual["inputs_embeds"] = hidden.new_empty(shape, device="meta", requires_grad=hidden.requires_grad)
    packing = given.get("packed_seq_params")
    if type(ranks := getattr(packing, "local_cp_size", None)) is int:
        usual["cu_seq_ranks"] = ranks
    return usual | {"cu_seq_lens_q": getattr(packing, "cu_seqlens_q", None)}


def _attention(config: Any) -> tuple[int, int, int]:
    """The weights, those of them that widen latent vectors, and the multiply-adds of one pair."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    if not config.multi_latent_attention:
        queries, keys = heads * config.kv_channels, config.num_query_groups * config.kv_channels
        gates = queries * getattr(config, "attention_output_gate", False)
        return hidden * (2 * queries + gates + 2 * keys), 0, 2 * queries
    queries, values = heads * (config.qk_head_dim + config.qk_pos_emb_head_dim), heads * config.v_head_dim
    up = (config.q_lora_rank or hidden) * queries + config.kv_lora_rank * (heads * config.qk_head_dim + values)
    down = hidden * ((config.q_lora_rank or 0) + config.kv_lora_rank + config.qk_pos_emb_head_dim)
    return down + up + values * hidden, up, queries + values


def _pattern(config: Any, layer: Any) -> Pattern:
    skips, number = getattr(config, "window_attn_skip_freq", None), layer.layer_number
    slides = config.window_size and (not skips or (number % skips if isinstance(skips, int) else skips[number - 1]))
    causal = "causal" in layer.self_attention.attn_mask_type.name
    return Pattern(causal, config.window_size[0] + 1 if slides else None)


def _by_hidden(config: Any, columns: int, rows: float = 1) -> tuple[tuple[Matrix, float], ...]:
    """Megatron joins the weights that share an input, so those of a block are taken for one matrix."""
    return ((Matrix(config.hidden_size, max(1, columns), rows), 1),)


def _layer_terms(config: Any, layer: Any, place: int) -> Iterator[Term]:
    """`place` counts from the first layer of this part of the model."""
    is_whole = config.recompute_granularity == "full" and (
        config.recompute_method != "block" or place < config.recompute_num_layers
    )
    chosen = config.recompute_modules if config.recompute_granularity == "selective" else ()

    def term(macs: int, *names: str, unit: Unit = "token", pattern: Pattern = ALL_PAIRS) -> Term:
        recomputed = 2 * macs * (is_whole or any(name in chosen for name in names))
        matrices = _by_hidden(config, macs // config.hidden_size) if unit == "token" else ()
        return Term(unit, 6 * macs, recomputed, pattern=pattern, matrices=matrices)

    weights, up, pair = _attention(config)
    yield from (term(weights - up), term(up, "mla_up_proj"))
    yield term(pair, "core_attn", unit="pair", pattern=_pattern(config, layer))
    per_unit = config.hidden_size * (2 + config.gated_linear_unit)
    if hasattr(layer.mlp, "router"):
        router = config.hidden_size * config.num_moe_experts
        expert = per_unit * config.moe_ffn_hidden_size
        each = _by_hidden(config, expert // config.hidden_size, config.moe_router_topk / config.num_moe_experts)
        yield replace(term(router + expert * config.moe_router_topk, "moe"), matrices=each)
        yield term(per_unit * (config.moe_shared_expert_intermediate_size or 0), "moe", "shared_experts")
    else:
        yield term(per_unit * config.ffn_hidden_size, "mlp")


def _formula(model: Any) -> CostModel | None:
    """For a GPTModel in which every weight is trained."""
    if not any(base.__module__ == _GPT for base in type(model).__mro__):
        return None
    config = model.config
    if any(getattr(config, name, None) for name in _OTHER_LAYERS) or not all(
        parameter.requires_grad for parameter in model.parameters()
    ):
        return None
    # Each further token that is predicted has one more layer, on two joined vectors, and one more use of the head.
    ahead = [each.transformer_layer for each in getattr(getattr(model, "mtp", None), "layers", ())]
    layers = (*enumerate(model.decoder.layers), *enumerate(ahead))
    terms = [term for place, layer in layers for term in _layer_terms(config, layer, place)]
    terms.append(Term("token", 6 * len(ahead) * 2 * config.hidden_size**2))
    core = sum(term.flops for term in terms if term.unit == "token") // 6
    if model.post_process:
        head = model.output_layer  # a critic's is a plain linear layer
        outputs = getattr(head, "output_size", None) or head.out_features
        flops = 6 * config.hidden_size * outputs * (1 + (config.mtp_num_layers or 0))
        terms.append(Term("logit", flops, matrices=_by_hidden(config, outputs)))
    return CostModel(merged(terms), "formula", model.pre_process * model.vocab_size * config.hidden_size, int(core))


_UPDATE = Updates(_parameters, lambda _, result: not result[0])
ADAPTER = Adapter(
    "Megatron-core",
    patches=(
        *(
            Patch("megatron.core.optimizer.optimizer", f"{kind}Optimizer.step", _UPDATE)
            for kind in ("Chained", "MixedPrecision", "FP32")
        ),
        Patch(_SCHEDULES, "forward_step_calc_loss", ReturnsLoss(_loss)),
        Patch(_SCHEDULES, "custom_backward", Role.BACKWARD),
        Patch("megatron.core.dist_checkpointing", "save", InPhase("checkpoint")),
        Patch("megatron.core.dist_checkpointing.serialization", "save", InPhase("checkpoint")),
    ),
    tested_with="0.16.1",
    transparent_wrappers={"_BaseDataParallel": "module", "Float16Module": "module"},
    formula=_formula,
    restated_arguments={f"{_GPT}.GPTModel": _restated},
    layout=_layout,
)
