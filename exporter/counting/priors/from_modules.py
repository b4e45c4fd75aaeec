"""Pricing a model from its module tree, without running it.

For a family in the formula table this is exact: the table vouches for the layers and gives their attention,
and the tree says what is frozen or adapted. For any other text model it is an estimate, which is used only where
no forward can be measured.
"""

import math
import re
from collections import defaultdict
from collections.abc import Collection, Iterator
from dataclasses import dataclass, replace

from torch import nn

from ...flops.cost import ALL_PAIRS, DECODER, MEDIA, TEXT, ZERO_COST, CostModel, Matrix, Term, Unit, merged
from ...flops.formula import Architecture, terms_of
from ...flops.layers import AttentionShape
from ...introspection import module_info
from ...introspection.discovery import runs_its_model_once
from ...introspection.memo import one_of_each_class
from ...torch_compat import private_api

_TOWERS = re.compile(r"vision(_tower|_model|_encoder)?|visual|audio_tower|multi_modal_projector|vpm|resampler")
_HEADS = re.compile(r"lm_head|embed_out|score|cls|classifier|pooler|qa_outputs")
_FIRST = ("input_layernorm", "ln_1", "attention_layernorm", "attention_norm")  # registered late, but run first
_SIDE_BY_SIDE = ("up_proj", "gate_up_proj", "w3", "wi_1", "experts")  # siblings of these share one input
_LAST = ("down_proj", "w2", "wo")


@dataclass(frozen=True)
class _WalkContext:
    """Where in the model the walk is."""

    stream: str
    unit: Unit = "token"
    share: float = 1  # of the tokens that come here
    rows: float = 1  # the same, for one expert of the many that are walked at once
    recomputed: bool = False
    checkpoints_layers: bool = False
    adapter: bool = False
    in_head: bool = False
    layer: int | None = None


class ModuleTreeCounter:
    """Counts a model's FLOPs by walking its modules.

    Each `_visit` takes and returns whether the activations at that point need a gradient.
    """

    def __init__(
        self,
        root: nn.Module,
        streams: Collection[str],
        known: Architecture | None,
        input_needs_gradient: bool = False,
        tensor_parallel: int = 1,
    ) -> None:
        self._root = root
        self._streams = streams
        self._known = known
        self._tensor = tensor_parallel
        self._config = module_info.config_of(root)
        self._causal = module_info.predicts_next_token(root)
        self._head = module_info.output_head(root)
        self._pooled = any(
            re.search("(Sequence|Image)Class|MultipleChoice", type(m).__name__) for m in one_of_each_class(root)
        )
        self._terms: list[Term] = []
        self._layer_weights: dict[int, float] = defaultdict(float)
        self._as_in_table = known is not None and set(streams) == {TEXT} and runs_its_model_once(root)
        # The tree does not show that a part runs without gradients.
        self._as_in_table &= known is not None and not any(part.forward_only for part in known.core)
        self._frozen = self._sliced = False
        self.core_parameters = 0.0
        self.embedding_weights = math.prod(module_info.token_table(root))
        self._visit("", root, _WalkContext(TEXT if TEXT in streams else MEDIA), input_needs_gradient)

    def _layer_ratios(self) -> list[float]:
        """For each layer found, its weights over the table's."""
        layers = self._known.layers if self._known else ()
        return [
            found / sum(part.weights for part in layers[layer]) if layer < len(layers) else math.inf
            for layer, found in self._layer_weights.items()
        ]

    @property
    def exact(self) -> bool:
        ratios = self._layer_ratios()
        return self._as_in_table and bool(ratios) and all(math.isclose(ratio, 1) for ratio in ratios)

    @property
    def narrower_than_config(self) -> bool:
        return self._known is not None and any(ratio < 0.99 for ratio in self._layer_ratios())

    def cost_model(self) -> CostModel | None:
        """None with images or sound, whose cost depends on sizes that only running the model shows."""
        if MEDIA in self._streams:
            return None
        terms = merged(self._terms)
        source = "formula" if self.exact else "estimate"
        if self._tensor > 1 and self._known is not None and self.narrower_than_config:
            parts = [part for layer in self._layer_weights for part in self._known.layers[layer]]
            terms = terms_of(parts if self._head is None else [*parts, self._known.head])
            source = "estimate" if self._frozen else "formula"
        elif self._tensor > 1 and self._known is None and not self._sliced:
            # Plain weights under tensor parallelism can only be this rank's slices.
            terms = tuple(term.scaled(self._tensor) for term in terms)
        if not terms:
            return ZERO_COST
        return CostModel(terms, source, self.embedding_weights, round(self.core_parameters))

    def _count(
        self,
        place: _WalkContext,
        macs: float,
        gradients: int,
        pairs: AttentionShape | None = None,
        keys: str | None = None,
        shape: tuple[int, ...] = (),
    ) -> None:
        flops = 2 * macs * place.share
        term = Term(place.unit, flops * (1 + gradients), flops * place.recomputed, place.stream)
        if len(shape) > 1:
            term = replace(term, matrices=((Matrix.of(shape, place.rows, gradients), 1),))
        if pairs:
            term = replace(term, unit="pair", keys=keys, pattern=ALL_PAIRS if keys else pairs.pattern)
        self._terms.append(term)

    def _weight(
        self, place: _WalkContext, size: float, shape: tuple[int, ...], trained: bool, needs_grad: bool
    ) -> bool:
        self._count(place, size, trained + needs_grad, shape=shape)
        self._frozen |= not trained
        if place.stream != MEDIA and not place.adapter:
            if place.layer is not None:
                self._layer_weights[place.layer] += size * place.share
            elif not place.in_head:
                self._as_in_table = False
        if not place.in_head:
            self.core_parameters += size * place.share
        return needs_grad or trained

    def _visit(self, name: str, module: nn.Module, place: _WalkContext, needs_grad: bool) -> bool:
        if place.stream != MEDIA and _TOWERS.fullmatch(name):
            if MEDIA not in self._streams:
                return needs_grad
            return self._visit(name, module, replace(place, stream=MEDIA), False) or needs_grad
        place = self._place_of(name, module, place)
        if module_info.is_embedding(module):
            return needs_grad or module_info.is_trained(module)
        if isinstance(module, nn.ModuleList | nn.ModuleDict) and name != "experts":
            return self._visit_list(module, place, needs_grad)
        if "base_layer" in dict(private_api.children(module)):
            return self._visit_adapted(module, place, needs_grad)
        after = self._visit_own(module, place, needs_grad)
        if (
            pairs := module_info.attention_pairs(module, self._config, self._causal or place.stream == DECODER)
        ) is not None:
            return self._visit_attention(name, module, place, needs_grad, pairs) or after
        if macs := module_info.recurrence_macs(module):
            self._count(place, macs, 2 * (after or any(parameter.requires_grad for parameter in module.parameters())))
        if not private_api.has_children(module):
            return after
        if name == "experts" and isinstance(module, nn.ModuleList):
            return self._visit_experts(module, place, needs_grad) or after
        children = sorted(module_info.used_children(module), key=lambda item: item[0] not in _FIRST)
        side_by_side = name == "experts" or any(child in _SIDE_BY_SIDE for child, _ in children)
        for child_name, child in sorted(children, key=lambda item: side_by_side and item[0] in _LAST):
            after |= self._visit(
                child_name, child, place, needs_grad if side_by_side and child_name not in _LAST else after
            )
        return after

    def _visit_experts(self, experts: nn.ModuleList, place: _WalkContext, needs_grad: bool) -> bool:
        """A model can have tens of thousands, so those that are built alike are walked once."""
        alike: dict[object, list[tuple[str, nn.Module]]] = defaultdict(list)
        for name, expert in private_api.children(experts):
            alike[module_info.build_of(expert)].append((name, expert))
        results = [
            self._visit(*group[0], replace(place, share=place.share * len(group)), needs_grad)
            for group in alike.values()
        ]
        return any(results)

    def _place_of(self, name: str, module: nn.Module, place: _WalkContext) -> _WalkContext:
        if name == "prompt_encoder":
            self._as_in_table = False
        if name == "decoder" and DECODER in self._streams:
            place = replace(place, stream=DECODER)
        if place.layer is None and (_HEADS.fullmatch(name) or module is self._head):
            once = name == "pooler" or (name == "classifier" and self._pooled)
            unit: Unit = "sample" if once else "logit" if module is self._head else place.unit
            stream = DECODER if DECODER in self._streams else place.stream
            place = replace(place, in_head=True, unit=unit, stream=stream)
        if name == "experts":
            count = module_info.expert_count(module)
            chosen = module_info.experts_per_token_in(self._root)
            share = chosen / count if chosen and count else 1
            place = replace(place, share=share, rows=share)
        if module_info.has_base_named(module, "CheckpointWrapper"):
            return replace(place, recomputed=True)
        if vars(module).get("gradient_checkpointing") is True and module.training:
            return replace(place, checkpoints_layers=True, recomputed=place.layer is not None)
        return place

    def _visit_list(self, module: nn.Module, place: _WalkContext, needs_grad: bool) -> bool:
        for name, child in private_api.children(module):
            inner = place
            if place.layer is None and not place.in_head and name.isdigit():
                indices = (vars(part).get("layer_idx") for part in _within_layer(child))
                inner = replace(
                    place,
                    layer=next((index for index in indices if type(index) is int), int(name)),
                    recomputed=place.recomputed
                    or (vars(child).get("gradient_checkpointing", place.checkpoints_layers) is True and child.training),
                )
            needs_grad = self._visit(name, child, inner, needs_grad)
        return needs_grad

    def _visit_own(self, module: nn.Module, place: _WalkContext, needs_grad: bool) -> bool:
        own = [parameter for parameter in private_api.parameter_table(module).values() if parameter is not None]
        weights = dict(module_info.matrices(module))
        slices = self._tensor if module_info.is_shard(module) else 1
        self._sliced |= slices > 1 or any(hasattr(parameter, "placements") for parameter in own)
        if shape := module_info.linear_shape(module):
            self._weight(place, slices * shape[0] * shape[1], shape, module_info.is_trained(module), needs_grad)
            weights["weight"] = private_api.parameter_table(module).get("weight")
            return self._count_vectors(own, weights, place) or needs_grad or module_info.is_trained(module)
        after = needs_grad
        for name, weight in weights.items():
            sides = tuple(module_info.logical_shape(weight))
            one = sides if module_info.is_convolution(module) else sides[-2:]
            flows = after if name in _LAST else needs_grad
            after |= self._weight(place, slices * math.prod(sides), one, weight.requires_grad, flows)
        return self._count_vectors(own, weights, place) or after

    def _count_vectors(self, own: list[nn.Parameter], weights: dict[str, object], place: _WalkContext) -> bool:
        """Adds the biases and norms to the parameter count, and says whether any is trained."""
        vectors = [parameter for parameter in own if not any(parameter is weight for weight in weights.values())]
        if not place.in_head:
            self.core_parameters += place.share * sum(
                math.prod(module_info.logical_shape(vector)) for vector in vectors
            )
        return any(vector.requires_grad for vector in vectors)

    def _visit_adapted(self, module: nn.Module, place: _WalkContext, needs_grad: bool) -> bool:
        parts = dict(private_api.children(module))
        base = parts["base_layer"]
        after = self._visit("base_layer", base, place, needs_grad)
        if (
            not isinstance(parts.get("lora_A"), nn.ModuleDict)
            or len(getattr(module, "lora_magnitude_vector", ()))
            or not module_info.linear_shape(base)
        ):
            self._as_in_table = False
        for adapter in getattr(module, "active_adapters", ()):
            through = needs_grad
            for table in ("lora_A", "lora_B"):
                if table in parts and (half := dict(private_api.children(parts[table])).get(adapter)) is not None:
                    through = self._visit(table, half, replace(place, adapter=True), through)
            after |= through
        return after or any(parameter.requires_grad for parameter in module.parameters())

    def _visit_attention(
        self, name: str, module: nn.Module, place: _WalkContext, needs_grad: bool, pairs: AttentionShape
    ) -> bool:
        cross = DECODER in self._streams and module_info.is_cross_attention(name, module)
        keys = TEXT if cross else None
        own = any(parameter.requires_grad for parameter in module.parameters(recurse=False))
        needs = dict.fromkeys("qkv", needs_grad or (own and isinstance(module, nn.MultiheadAttention)))
        later = []
        for child_name, child in module_info.used_children(module):
            branches = _branches(child_name.lower())
            if not branches:
                later.append((child_name, child))
                continue
            inner = replace(place, stream=keys) if keys and "q" not in branches else place
            after = self._visit(child_name, child, inner, needs[branches[0]])
            needs.update({branch: needs[branch] or after for branch in branches})

        if self._known is not None and place.stream == TEXT and place.layer is not None:
            layers = self._known.layers[place.layer : place.layer + 1]
            pairs = next((part.pairs for layer in layers for part in layer if part.pairs), pairs)
        elif any(map(module_info.is_shard, module.modules())):
            pairs = replace(pairs, qk=pairs.qk * self._tensor, v=pairs.v * self._tensor)
        scores = needs["q"] or needs["k"] or own
        self._count(place, pairs.qk, needs["q"] + needs["k"], pairs, keys)
        self._count(place, pairs.v, scores + needs["v"], pairs, keys)
        needs_grad = scores or needs["v"]
        for child_name, child in later:
            needs_grad = self._visit(child_name, child, place, needs_grad)
        return needs_grad


def _within_layer(module: nn.Module) -> Iterator[nn.Module]:
    """The module and its parts, less its experts."""
    yield module
    for name, child in private_api.children(module):
        if name != "experts":
            yield from _within_layer(child)


def _branches(name: str) -> str:
    """Which of queries, keys and values pass through an attention layer's child."""
    stem = re.sub(r"_?(layer)?norm$", "", name)
    for pattern, branches in (
        (module_info.FUSED_NAMES, "qkv"),
        (module_info.QUERY_NAMES, "q"),
        (module_info.KEY_NAMES, "k"),
        (module_info.VALUE_NAMES, "v"),
        (module_info.KEY_VALUE_NAMES, "kv"),
    ):
        if pattern.fullmatch(stem):
            return branches
    return ""
