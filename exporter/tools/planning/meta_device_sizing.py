"""Sizing a model that the formula table lacks, or one with an adapter, by watching a forward with no weights."""

import math
import re
from collections import defaultdict
from contextlib import AbstractContextManager
from dataclasses import replace

import torch
from torch import nn

from ...core.records import ParallelLayout
from ...counting.op_trace.tracer import ForwardTracer
from ...counting.priors.from_modules import ModuleTreeCounter
from ...counting.priors.prior_costs import known_architecture
from ...counting.products.model_facts import facts_of
from ...counting.products.terms import InputShape, TracedMatmul, attribute
from ...flops.cost import InputLengths, Term
from ...introspection import module_info
from ...torch_compat import private_api
from ...torch_compat.fake_tensors import fake_tensors
from .building import build
from .example_inputs import ROWS, Example, examples, takes_text_alone
from .plan import SCORES, UNSPLIT, ModelSize
from .sizes import Sizes
from .source import COUNTED_LIVE, ModelSource

_GROUPS = (
    ("experts", r"expert"),
    ("attention", r"att(n|ention)"),
    ("norm", r"norm|(^|\.)ln"),
    ("mlp", r"mlp|ffn|fc\d|feed|dense|\.ff\b"),
)

Terms = dict[str, list[Term]]  # by group


def _groups_by_module(model: nn.Module) -> dict[int, str]:
    head, groups = module_info.output_head(model), {}
    for path, module in model.named_modules():
        named = next((group for group, pattern in _GROUPS if re.search(pattern, path.lower())), "other")
        if ".lora_" in path:
            named = "adapter"
        elif named == "other" and module_info.is_convolution(module):
            named = "convolution"
        groups[id(module)] = "embedding" if module_info.is_embedding(module) else "head" if module is head else named
    return groups


def _trace(model: nn.Module, example: Example) -> tuple[list[TracedMatmul], dict[str, InputShape]]:
    """Raises what the forward raises, as where it needs the values that a model with no weights lacks."""
    tensors = {stream: example.arguments[name] for stream, name in example.streams.items()}
    extents = {stream: InputShape(ROWS, tensor.numel() // ROWS) for stream, tensor in tensors.items()}
    others = [value for name, value in example.arguments.items() if name not in example.streams.values()]
    trace = ForwardTracer(model, extents, tensors, others, on_error=lambda _: None)
    trace.begin()
    try:
        model(**example.arguments)
    finally:
        trace.end()
    trace.finish()
    if not trace.saw_all or trace.uncertain_ops:
        raise ValueError(f"{', '.join(trace.uncertain_ops[:1]) or 'a part of it'} cannot be counted")
    return trace.products, extents


def _traced_terms(model: nn.Module, example: Example, groups: dict[int, str]) -> tuple[Terms, list[Term]]:
    """Those of a training step, and those of the forward alone."""
    (products, extents), facts, terms = _trace(model, example), facts_of(model, ParallelLayout()), Terms()
    for seen, term in zip(products, attribute(products, extents, facts), strict=True):
        own = groups[id(seen.matrices[-1].module)] if seen.matrices else "other"
        is_score = term.unit == "pair" or (seen.kind == "activations" and seen.layer)
        terms.setdefault(SCORES if is_score else own, []).append(term)
    return terms, attribute([replace(seen, gradients=0) for seen in products], extents, facts)


def _terms_from_modules(model: nn.Module, example: Example) -> tuple[Terms, list[Term], str]:
    training = ModuleTreeCounter(model, example.streams, known_architecture(model)).cost_model()
    forward = ModuleTreeCounter(model.requires_grad_(False), example.streams, known_architecture(model)).cost_model()
    assert training is not None and forward is not None
    return {UNSPLIT: list(training.terms)}, list(forward.terms), training.source


def _count(
    model: nn.Module, candidates: list[Example], groups: dict[int, str], fake: AbstractContextManager[object]
) -> tuple[Terms, list[Term], str]:
    """The table knows patterns of attention that a short trace cannot show, so it comes first where it applies."""
    is_text, problems = takes_text_alone(model), []
    if not (is_text and ModuleTreeCounter(model, candidates[0].streams, known_architecture(model)).exact):
        for example in candidates:
            try:
                with fake:
                    return *_traced_terms(model, example, groups), "trace"
            except Exception as error:
                problems.append(str(error)[:120] or type(error).__name__)
    if not is_text:
        raise ValueError(
            f"its forward does not run without weights at these sizes ({'; or '.join(problems)}); {COUNTED_LIVE}"
        )
    return _terms_from_modules(model, candidates[0])


def _idle_parameters(model: nn.Module) -> int:
    chosen, idle = module_info.experts_per_token_in(model), 0
    for path, module in model.named_modules():
        if chosen and path.endswith(".experts") and (count := module_info.expert_count(module)):
            idle += sum(parameter.numel() for parameter in module.parameters()) // count * (count - chosen)
    return idle


def sizing_by_building(source: ModelSource, sizes: Sizes, trust_remote_code: bool) -> ModelSize:
    model = build(source, trust_remote_code)
    if takes_text_alone(model):
        model.train().to(torch.bfloat16)  # the only precision that grouped experts take
    else:  # in training, some mask their input or skip layers at random
        for module in model.eval().float().modules():
            module.training = isinstance(module, private_api.FAST_PATH_CLASSES)
    groups, parameters = _groups_by_module(model), defaultdict[str, int](int)
    owners = {
        id(own): groups[id(module)] for module in reversed(list(model.modules())) for own in module.parameters(False)
    }
    for parameter in model.parameters():
        parameters[owners[id(parameter)]] += parameter.numel()
    trained = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)

    with (fake := fake_tensors()):  # transformers skips its checks of values for such tensors
        candidates = examples(model, sizes, source.is_diffusers)
    sizes.check_all_used()
    try:
        terms, forward, how = _count(model, candidates, groups, fake)
    except ValueError as error:
        raise ValueError(f"{source.name}: {error}") from error
    example = candidates[0]
    sample = {
        stream: InputLengths([example.lengths.get(stream) or example.arguments[name].numel() // ROWS], 1)
        for stream, name in example.streams.items()
    }
    table = module_info.token_table(model)
    return ModelSize(parameters, terms, forward, sample, how, _idle_parameters(model), math.prod(table), trained)
