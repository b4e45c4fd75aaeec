"""Choosing how a watched module's calls are priced: the user's word, the formula table, a trace or the tree."""

import math
from dataclasses import dataclass, field, replace
from typing import Any

from torch import nn

from exporter.core.records import CallCost, Input
from exporter.counting.from_modules import ModuleTreeCounter
from exporter.counting.op_trace.scaling import InputShape, attribute, batch_as_run, runs_along_rows
from exporter.counting.op_trace.tracer import ForwardTracer
from exporter.counting.trainable_state import TrainableState
from exporter.flops import registry
from exporter.flops.config import load_config
from exporter.flops.conventions import CONVENTIONS
from exporter.flops.cost import MEDIA, TEXT, ZERO_COST, Batch, CostModel, Term, merged
from exporter.flops.formula import Architecture, architecture_of
from exporter.introspection import discovery, module_info
from exporter.introspection.batch_inputs import InputSpec, find_streams
from exporter.runtime.errors import ErrorReporter
from exporter.settings import Settings
from exporter.torch_compat import private_api

MAX_TRACES = 12  # for one module, over the whole run
MAX_FREEZINGS = 16
NEW_SHAPE_RATIO = 1.1
AGREEMENT = 0.003
UNKNOWN_MODEL = (
    "the FLOPs of {} cannot be counted, so MFU is absent. Give them with start(flops_per_token=...), "
    "exporter.register_formula() or exporter.step(flops=...)."
)


Shape = tuple[tuple[int, ...], object]  # the widths of a call's streams, and the sizes of its other arguments


def drop_unused_head(price: CallCost, whole: nn.Module) -> None:
    """A call of the backbone is billed with the head, unless backward shows that nothing used it."""
    head = module_info.output_head(whole)
    weight = None if head is None else private_api.parameter_table(head).get("weight")
    if price.cost is None or weight is None or not weight.requires_grad or not private_api.keeps_own_gradient(weight):
        return
    if weight.grad is None and any(other.grad is not None for other in whole.parameters()):
        price.cost = replace(price.cost, terms=tuple(term for term in price.cost.terms if term.unit != "logit"))


def known_architecture(module: nn.Module) -> Architecture | None:
    config = next(filter(None, map(module_info.config_of, discovery.wrapped_chain(module))), None)
    try:
        return None if config is None else architecture_of(load_config(config))
    except (TypeError, ValueError):
        return None


def given_cost(whole: nn.Module | None, streams: list[str], settings: Settings) -> CostModel | None:
    """What the user has said that the model costs."""
    if (per_token := settings.flops_per_token) is not None:
        terms = [Term("token", per_token, stream=name) for name in streams if name != MEDIA]
        return CostModel(tuple(terms) or (Term("sample", per_token, stream=MEDIA),), "user")
    for module in discovery.wrapped_chain(whole) if whole is not None else ():
        keys = (*type(module).__mro__, getattr(module_info.config_of(module), "model_type", None))
        if cost := registry.cost_model(keys, getattr(module, "config", None)):
            return cost
    return None


@dataclass
class _CacheEntry:
    """One kind of call: the same inputs, to the same frozen and trained weights."""

    settled: CallCost | None = None  # right for every shape
    traced: list[tuple[Shape, CallCost, Batch]] = field(default_factory=list)  # each right near its shape
    guess: CallCost | None = None
    others: object = None  # the other arguments' sizes that `settled` is right for; None is any


@dataclass
class PendingTrace:
    """A trace, from its forward until its step ends."""

    trace: ForwardTracer
    price: CallCost
    survey: ModuleTreeCounter
    kind: _CacheEntry
    others: object
    extents: dict[str, InputShape]
    arguments: dict[str, Any]  # held only while the forward runs


class CostResolver:
    """It holds no module, so that a model which the user drops is freed."""

    def __init__(self, whole: nn.Module, signature: InputSpec, settings: Settings, errors: ErrorReporter) -> None:
        self.signature = signature
        self.tensor_parallel = 1
        self.counts_batch = self.applies_flops_per_token = True
        self._settings, self._errors = settings, errors
        self._name, self._model = type(whole).__name__, id(whole)
        self.freezing = TrainableState(whole)
        self._by_freezing: dict[tuple[bool, ...], dict[object, _CacheEntry]] = {}
        self._kinds: dict[object, _CacheEntry] = {}
        self.plain_prices: dict[int, CallCost] = {}  # of plain text, by its width, while nothing changes
        self._traces_left = MAX_TRACES if settings.trace and private_api.can_trace() else 0
        self.trains = False

    def follow_freezing(self) -> None:
        """For when `freezing` has changed. The prices of a state that was seen before are still good."""
        if len(self._by_freezing) >= MAX_FREEZINGS:
            self._by_freezing.clear()
        self._kinds = self._by_freezing.setdefault(tuple(self.freezing.state), {})
        self.plain_prices, self.trains = {}, self.freezing.trains

    def known_price(self, inputs: tuple[Input, ...], needs_gradient: bool, others: object) -> CallCost | None:
        kind = self._kinds.get(_key(inputs, needs_gradient))
        if kind is None or (kind.settled is not None and kind.others in (None, others)):
            return kind.settled if kind else None
        for (widths, traced_others), price, _ in kind.traced:
            ratios = [item[2] / width for item, width in zip(inputs, widths, strict=True)]
            if traced_others in (None, others) and all(
                1 / NEW_SHAPE_RATIO < ratio < NEW_SHAPE_RATIO for ratio in ratios
            ):
                return price
        return None if self._traces_left else kind.guess

    def new_price(
        self,
        whole: nn.Module,
        inputs: tuple[Input, ...],
        needs_gradient: bool,
        others: object,
        arguments: dict[str, Any] | None,
    ) -> tuple[CallCost, PendingTrace | None]:
        """`arguments` is None where the call must not be traced. A trace is returned ready to begin."""
        kind = self._kinds.setdefault(_key(inputs, needs_gradient), _CacheEntry())
        if any(nn.parameter.is_lazy(parameter) for parameter in whole.parameters()):
            return self._price(None), None
        kind.settled, kind.others = self._price(None), None  # what stands if anything below fails
        if given := given_cost(whole, [item[0] for item in inputs], self._settings):
            once_a_step = self._settings.flops_per_token is not None and not self.applies_flops_per_token
            kind.settled = self._price(ZERO_COST if once_a_step else given)
            return kind.settled, None
        extents = {name: InputShape(rows, width, logits) for name, rows, width, _, _, _, logits in inputs}
        patched = any(item[0] == MEDIA and item[5] is not None for item in inputs)
        survey = ModuleTreeCounter(
            whole, extents, known_architecture(whole), needs_gradient, self.tensor_parallel, patched
        )
        price = self._price(survey.cost_model() if inputs else None)
        if survey.exact or arguments is None or not inputs or not self._may_trace(whole):
            self._settle_without_trace(kind, price)
            return kind.guess or price, None
        if patched:
            grid = arguments.get("image_grid_thw")
            extents[MEDIA] = replace(extents[MEDIA], images=len(arguments["video_grid_thw"] if grid is None else grid))
        self._traces_left -= 1
        trace = ForwardTracer(whole, extents, find_streams(self.signature, arguments), list(arguments.values()))
        kind.settled = None
        kind.traced.append(((tuple(item[2] for item in inputs), others), price, {}))
        return price, PendingTrace(trace, price, survey, kind, others, extents, arguments)

    def _price(self, cost: CostModel | None) -> CallCost:
        return CallCost(cost, self._model, counts_batch=self.counts_batch)

    def _may_trace(self, whole: nn.Module) -> bool:
        if not self._traces_left or self.tensor_parallel > 1:
            return False
        return not any(
            private_api.is_compiled(module)
            or module_info.has_base_named(module, "ScriptModule", "DataParallel")
            # In evaluation mode it has a fast path, which it leaves when watched, and so would change bits.
            or (isinstance(module, nn.MultiheadAttention) and not module.training)
            for module in whole.modules()
        )

    def _settle_without_trace(self, kind: _CacheEntry, price: CallCost) -> None:
        if kind.guess is not None:  # earlier traces are better than the tree
            kind.settled, self._traces_left = None, 0
            return
        kind.settled, kind.others = price, None
        if price.cost is None:
            self._errors.warn("unknown_model", UNKNOWN_MODEL.format(self._name))
        elif price.cost.source == "estimate":
            self._doubt("it could not be traced, so its FLOPs come from the shapes of its weights")

    def _doubt(self, why: str) -> None:
        self._errors.warn(f"estimate {self._name}", f'the MFU of {self._name} has flops_source="estimate": {why}')

    def swaps_dimensions(self, watching: PendingTrace) -> bool:
        """Whether the trace shows that batch and sequence were taken for each other. It corrects that."""
        extent = watching.extents.get(TEXT)
        if (
            extent is None
            or not self.signature.may_be_sequence_first
            or not runs_along_rows(watching.trace.products, TEXT, extent)
        ):
            return False
        self.signature.sequence_first = not self.signature.sequence_first
        for name, old in watching.extents.items():
            watching.extents[name] = InputShape(old.width, old.rows)
        return True

    def conclude(self, watching: PendingTrace, whole: nn.Module | None, completed: bool) -> None:
        """Fills in the price, once the step's backward has shown which weights were used."""
        trace, price, kind = watching.trace, watching.price, watching.kind
        self.plain_prices = {}
        kind.traced = [entry for entry in kind.traced if entry[1] is not price]
        if trace.error is not None:
            self._errors.report("trace", trace.error)
        if trace.met_compiled_code or trace.error is not None:
            self._traces_left = 0
            self._settle_without_trace(kind, price)
            price.cost = kind.guess.cost if kind.guess else price.cost
            return
        if not completed:
            return
        trace.finish()
        config = module_info.config_of(whole) if whole is not None else None
        if any(getattr(config, name, 0) for name in ("layerdrop", "encoder_layerdrop", "decoder_layerdrop")):
            trace.uncertain_ops.append("layers that are dropped at random")
        terms = merged(attribute(trace.products, watching.extents))
        if not terms:
            price.cost = None if trace.uncertain_ops else ZERO_COST
            self._settle_without_trace(kind, price)
            return
        if trace.uncertain_ops:
            self._doubt(f"{trace.uncertain_ops[0]} could not be priced for sure")
        survey = watching.survey
        cost = CostModel(
            terms,
            "estimate" if trace.uncertain_ops else "trace",
            survey.embedding_weights,
            round(survey.core_parameters),
        )
        batch = batch_as_run(trace.products, watching.extents)
        price.cost = cost
        widths = tuple(extent.width for extent in watching.extents.values())
        scales = ignores_others = False
        for (earlier_widths, others), earlier, earlier_batch in kind.traced:
            if earlier.cost is None or not earlier_batch:
                continue
            predicts_earlier = _agree(cost, earlier.cost, earlier_batch)
            if predicts_earlier or _agree(cost, earlier.cost, batch):
                scales, ignores_others = scales or earlier_widths != widths, ignores_others or others != watching.others
                if scales:
                    kind.settled = price if predicts_earlier else earlier
        kind.others = None if ignores_others else watching.others
        if ignores_others and not scales:
            kind.traced = []
        kind.traced.append(((widths, None if ignores_others else watching.others), price, batch))
        kind.guess = self._price(replace(cost, source="estimate"))
        if not self._traces_left and (kind.settled is None or kind.others is not None):
            self._doubt("its cost does not scale with its input in a way that the traces explain")


def _agree(one: CostModel, other: CostModel, batch: Batch) -> bool:
    return math.isclose(*(cost.flops_x2(batch, CONVENTIONS["full"])[0] for cost in (one, other)), rel_tol=AGREEMENT)


def _key(inputs: tuple[Input, ...], needs_gradient: bool) -> object:
    if len(inputs) == 1:
        return inputs[0][0], inputs[0][6] > 0, needs_gradient
    return *(item[0] for item in inputs), any(item[6] for item in inputs), needs_gradient
