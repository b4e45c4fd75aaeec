"""Choosing what the forwards of one module cost."""

import math
import weakref
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from torch import nn

from ..core.records import BatchInput, CallCost
from ..flops import registry
from ..flops.config import load_config
from ..flops.conventions import CONVENTIONS
from ..flops.cost import MEDIA, TEXT, ZERO_COST, Batch, CostModel, Term, merged
from ..flops.formula import Architecture, architecture_of
from ..introspection import discovery, libraries, module_info
from ..introspection.batch_inputs import InputSpec, find_streams, has_targets
from ..introspection.memo import modules_of, one_of_each_class, parameters_of
from ..runtime.errors import ErrorReporter, ignoring
from ..settings import Settings
from ..torch_compat import private_api
from .from_modules import ModuleTreeCounter
from .op_trace.scaling import InputShape, attribute, batch_as_run, runs_along_rows
from .op_trace.tracer import ForwardTracer
from .trainable_state import TrainableState

MAX_TRACES = 12  # for one module, over the whole run
MAX_TRAINABLE_STATES = 16
MAX_REMEMBERED_WIDTHS = 4096
NEW_SHAPE_RATIO = 1.1
AGREEMENT = 0.003
UNKNOWN_MODEL = (
    "the FLOPs of {} cannot be counted, so MFU is absent. Give them with start(flops_per_token=...), "
    "exporter.register_formula() or exporter.step(flops=...)."
)


Shape = tuple[tuple[int, ...], object]  # the widths of a call's streams, and the sizes of its other arguments


def drop_unused_head(call_cost: CallCost, model: weakref.ref[nn.Module]) -> None:
    """A call of the backbone is counted with the head, unless backward shows that nothing used it."""
    if (root := model()) is None:
        return
    head = module_info.output_head(root)
    weight = None if head is None else private_api.parameter_table(head).get("weight")
    if call_cost.cost is None or weight is None or not weight.requires_grad or libraries.hides_gradient(weight):
        return
    if weight.grad is None and any(other.grad is not None for other in parameters_of(root)):
        call_cost.cost = replace(
            call_cost.cost, terms=tuple(term for term in call_cost.cost.terms if term.unit != "logit")
        )


def known_architecture(module: nn.Module) -> Architecture | None:
    config = next(filter(None, map(module_info.config_of, discovery.wrapped_chain(module))), None)
    with ignoring(TypeError, ValueError):
        return None if config is None else architecture_of(load_config(config))
    return None


def given_cost(root: nn.Module | None, streams: list[str], settings: Settings) -> CostModel | None:
    """What the user has said that the model costs."""
    if (per_token := settings.flops_per_token) is not None:
        terms = [Term("token", per_token, stream=name) for name in streams if name != MEDIA]
        return CostModel(tuple(terms) or (Term("sample", per_token, stream=MEDIA),), "user")
    for module in discovery.wrapped_chain(root) if root is not None else ():
        keys = (*type(module).__mro__, getattr(module_info.config_of(module), "model_type", None))
        if cost := registry.cost_model(keys, getattr(module, "config", None)):
            return cost
    return None


def cost_without_forward(model: nn.Module | None, settings: Settings, tensor_parallel: int) -> CallCost | None:
    """What text costs, where no forward shows it. None if there is neither a model nor a figure from the user."""
    cost = given_cost(model, [TEXT], settings)
    if cost is None and model is not None:
        cost = ModuleTreeCounter(
            model, (TEXT,), known_architecture(model), tensor_parallel=tensor_parallel
        ).cost_model()
    return CallCost(cost) if cost or model is not None else None


@dataclass
class _CacheEntry:
    """One kind of call: the same inputs, to the same frozen and trained weights."""

    any_shape: CallCost | None = None  # right for every shape
    traced: list[tuple[Shape, CallCost, Batch]] = field(default_factory=list)  # each right near its shape
    fallback: CallCost | None = None
    others: object = None  # the other arguments' sizes that `any_shape` is right for; None is any


@dataclass
class PendingTrace:
    """A trace, from its forward until its step ends."""

    resolver: "CostResolver"
    tracer: ForwardTracer
    call_cost: CallCost
    entry: _CacheEntry
    others: object
    extents: dict[str, InputShape]
    embedding_weights: int
    core_parameters: int


class CostResolver:
    """Chooses and caches the FLOP cost of one module's forwards. It keeps no part of the model alive.

    Its sources, in order: the user's figure, the formula table, a traced forward, an estimate from weights' shapes.
    """

    def __init__(
        self,
        root: nn.Module,
        spec: InputSpec,
        settings: Settings,
        errors: ErrorReporter,
        *,
        tensor_parallel: int,
        counts_batch: bool,
        applies_flops_per_token: bool,
    ) -> None:
        self.spec = spec
        self._tensor_parallel, self._counts_batch = tensor_parallel, counts_batch
        self._applies_flops_per_token = applies_flops_per_token  # only one model of a step does
        self._settings, self._errors = settings, errors
        self._name, self._model = type(root).__name__, id(root)
        self._trainable = TrainableState(root)
        self._by_trainable_state: dict[tuple[bool, ...], dict[object, _CacheEntry]] = {}
        self._entries: dict[object, _CacheEntry] = {}
        self.plain_text_costs: dict[int, CallCost] = {}  # of plain text, by its width, while nothing changes
        self._traces_left = MAX_TRACES if settings.trace and private_api.can_trace() else 0
        self._has_targets = False  # the latest call of a new kind did
        self.trains = False

    def follow_trainable_state(self) -> None:
        """Before each forward. The costs of a state that was seen before are still good."""
        if not self._trainable.changed():
            return
        if len(self._by_trainable_state) >= MAX_TRAINABLE_STATES:
            self._by_trainable_state.clear()
        self._entries = self._by_trainable_state.setdefault(tuple(self._trainable.state), {})
        self.plain_text_costs, self.trains = {}, self._trainable.trains

    def known_cost(
        self, inputs: tuple[BatchInput, ...], needs_gradient: bool, others: object, is_plain_text: bool
    ) -> CallCost | None:
        call_cost = self._cached(inputs, needs_gradient, others)
        if call_cost is not None and is_plain_text and len(self.plain_text_costs) < MAX_REMEMBERED_WIDTHS:
            self.plain_text_costs[inputs[0].width] = call_cost
        return call_cost

    def _cached(self, inputs: tuple[BatchInput, ...], needs_gradient: bool, others: object) -> CallCost | None:
        entry = self._entries.get(_key(inputs, needs_gradient))
        if entry is None or (entry.any_shape is not None and entry.others in (None, others)):
            return entry.any_shape if entry else None
        for (widths, traced_others), call_cost, _ in entry.traced:
            ratios = [item.width / width for item, width in zip(inputs, widths, strict=True)]
            if traced_others in (None, others) and all(
                1 / NEW_SHAPE_RATIO < ratio < NEW_SHAPE_RATIO for ratio in ratios
            ):
                return call_cost
        return None if self._traces_left else entry.fallback

    def new_cost(
        self,
        root: nn.Module,
        inputs: tuple[BatchInput, ...],
        needs_gradient: bool,
        others: object,
        arguments: dict[str, Any],
        compiled: bool,
    ) -> tuple[CallCost, PendingTrace | None]:
        """With a trace that is ready to begin, if the cost needs one."""
        self._has_targets = has_targets(arguments)
        entry = self._entries.setdefault(_key(inputs, needs_gradient), _CacheEntry())
        if any(nn.parameter.is_lazy(parameter) for parameter in parameters_of(root)):
            return self._call_cost(None), None
        entry.any_shape, entry.others = self._call_cost(None), None  # what stands if anything below fails
        if given := given_cost(root, [item.stream for item in inputs], self._settings):
            once_a_step = self._settings.flops_per_token is not None and not self._applies_flops_per_token
            entry.any_shape = self._call_cost(ZERO_COST if once_a_step else given)
            return entry.any_shape, None
        extents = {item.stream: InputShape(item.rows, item.width, item.logits_kept) for item in inputs}
        patched = any(item.is_patches for item in inputs)
        tree = ModuleTreeCounter(
            root, extents, known_architecture(root), needs_gradient, self._tensor_parallel, patched
        )
        call_cost = self._call_cost(tree.cost_model() if inputs else None)
        if tree.exact or compiled or not inputs or not self._may_trace(root):
            self._keep_untraced(entry, call_cost)
            return entry.fallback or call_cost, None
        if patched:
            grid = arguments.get("image_grid_thw")
            extents[MEDIA] = replace(extents[MEDIA], images=len(arguments["video_grid_thw"] if grid is None else grid))
        self._traces_left -= 1
        streams, on_error = find_streams(self.spec, arguments), partial(self._errors.report, "trace")
        tracer = ForwardTracer(root, extents, streams, list(arguments.values()), on_error)
        config = module_info.config_of(root)
        if any(getattr(config, name, 0) for name in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop")):
            tracer.uncertain_ops.append("layers that are dropped at random")
        entry.any_shape = None
        entry.traced.append(((tuple(item.width for item in inputs), others), call_cost, {}))
        sizes = tree.embedding_weights, round(tree.core_parameters)
        return call_cost, PendingTrace(self, tracer, call_cost, entry, others, extents, *sizes)

    def _call_cost(self, cost: CostModel | None) -> CallCost:
        return CallCost(cost, self._model, self._has_targets, self._counts_batch)

    def _may_trace(self, root: nn.Module) -> bool:
        if not self._traces_left or self._tensor_parallel > 1:
            return False
        if any(module_info.has_base_named(kind, "ScriptModule", "DataParallel") for kind in one_of_each_class(root)):
            return False
        # In evaluation mode it has a fast path, which it leaves when watched, and so would change bits.
        if any(
            isinstance(each, nn.MultiheadAttention) and not each.training
            for each in module_info.attention_layers_of(root)
        ):
            return False
        return not any(map(private_api.is_compiled, modules_of(root)))

    def _keep_untraced(self, entry: _CacheEntry, call_cost: CallCost) -> None:
        if entry.fallback is not None:  # earlier traces are better than the tree
            entry.any_shape, self._traces_left = None, 0
            return
        entry.any_shape, entry.others = call_cost, None
        if call_cost.cost is None:
            self._errors.warn("unknown_model", UNKNOWN_MODEL.format(self._name))
        elif call_cost.cost.source == "estimate":
            self._warn_of_estimate("it could not be traced, so its FLOPs come from the shapes of its weights")

    def _warn_of_estimate(self, why: str) -> None:
        self._errors.warn(f"estimate {self._name}", f'the MFU of {self._name} has flops_source="estimate": {why}')

    def swaps_dimensions(self, pending: PendingTrace) -> bool:
        """Whether the trace shows that batch and sequence were taken for each other. It corrects that."""
        extent = pending.extents.get(TEXT)
        if (
            extent is None
            or not self.spec.may_be_sequence_first
            or not runs_along_rows(pending.tracer.products, TEXT, extent)
        ):
            return False
        self.spec.sequence_first = not self.spec.sequence_first
        for name, old in pending.extents.items():
            pending.extents[name] = InputShape(old.width, old.rows)
        return True

    def finish_trace(self, pending: PendingTrace, completed: bool) -> None:
        """Fills in the cost, once the step's backward has shown which weights were used."""
        trace, call_cost, entry = pending.tracer, pending.call_cost, pending.entry
        self.plain_text_costs = {}
        entry.traced = [entry for entry in entry.traced if entry[1] is not call_cost]
        if not trace.saw_all:
            self._traces_left = 0
            self._keep_untraced(entry, call_cost)
            call_cost.cost = entry.fallback.cost if entry.fallback else call_cost.cost
            return
        if not completed:
            return
        trace.finish()
        terms = merged(attribute(trace.products, pending.extents))
        if not terms:
            call_cost.cost = None if trace.uncertain_ops else ZERO_COST
            self._keep_untraced(entry, call_cost)
            return
        if trace.uncertain_ops:
            self._warn_of_estimate(f"{trace.uncertain_ops[0]} could not be counted for sure")
        source = "estimate" if trace.uncertain_ops else "trace"
        cost = CostModel(terms, source, pending.embedding_weights, pending.core_parameters)
        batch = batch_as_run(trace.products, pending.extents)
        call_cost.cost = cost
        widths = tuple(extent.width for extent in pending.extents.values())
        scales = ignores_others = False
        for (earlier_widths, others), earlier, earlier_batch in entry.traced:
            if earlier.cost is None or not earlier_batch:
                continue
            predicts_earlier = _agree(cost, earlier.cost, earlier_batch)
            if predicts_earlier or _agree(cost, earlier.cost, batch):
                scales, ignores_others = scales or earlier_widths != widths, ignores_others or others != pending.others
                if scales:
                    entry.any_shape = call_cost if predicts_earlier else earlier
        entry.others = None if ignores_others else pending.others
        if ignores_others and not scales:
            entry.traced = []
        entry.traced.append(((widths, None if ignores_others else pending.others), call_cost, batch))
        entry.fallback = self._call_cost(replace(cost, source="estimate"))
        if not self._traces_left and (entry.any_shape is None or entry.others is not None):
            self._warn_of_estimate("its cost does not scale with its input in a way that the traces explain")


def _agree(one: CostModel, other: CostModel, batch: Batch) -> bool:
    return math.isclose(*(cost.flops_x2(batch, CONVENTIONS["full"])[0] for cost in (one, other)), rel_tol=AGREEMENT)


def _key(inputs: tuple[BatchInput, ...], needs_gradient: bool) -> object:
    if len(inputs) == 1:
        return inputs[0].stream, inputs[0].logits_kept > 0, needs_gradient
    return *(item.stream for item in inputs), any(item.logits_kept for item in inputs), needs_gradient
