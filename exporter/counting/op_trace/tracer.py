"""Watching one live forward. It only looks: each function runs as it would have, on the same tensors."""

import re
import sys
import threading
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from types import FrameType
from typing import Any

from torch import Tensor, is_grad_enabled, nn
from torch.overrides import TorchFunctionMode

from ...flops.cost import DECODER, MEDIA, TEXT
from ...introspection import module_info
from ...introspection.memo import modules_of, one_of_each_class
from ...torch_compat import autograd_graph, compiled_code, counters, private_api
from ...torch_compat.as_caller import as_caller
from ...torch_compat.autograd_functions import FunctionFinder, RunningFunction, in_plain_checkpoint
from ...torch_compat.patcher import Patcher
from ..products.attention_masks import AttentionClue, MaskReader
from ..products.custom_operators import may_hide_products
from ..products.terms import InputShape, TracedMatmul, WeightRef
from . import fused_kernels
from .matmul_rules import UNPRICED, Matmul, attention_products, products_of
from .provenance import (
    ACTIVATION,
    STREAM_BITS,
    TensorProvenance,
    TensorSource,
    tensors_in,
)

# A trace may take a few seconds: this many calls of modules, less one for every few modules that it has to list.
MAX_MODULE_CALLS = 12_000
MODULES_PER_CALL = 6
UNSEEN_WEIGHT = "the weight "
_METADATA = frozenset(
    ("shape", "dtype", "device", "ndim", "dim", "size", "numel", "requires_grad", "is_floating_point")
)


@dataclass
class _Scope:
    """A module that is being called."""

    module: nn.Module
    path: str
    source: Tensor | None  # its first input
    layer: int  # see TracedMatmul.layer
    recurrent: bool
    products_before: int
    uncertain_before: int
    first_node: int


class ForwardTracer(TorchFunctionMode):
    """Lists the matrix products of one forward. Once that has ended, it keeps no part of the model alive."""

    def __init__(
        self,
        root: nn.Module,
        extents: dict[str, InputShape],
        streams: dict[str, Tensor],
        others: list[Any],
        on_error: Callable[[Exception], None],
        masks: MaskReader | None = None,
    ) -> None:
        super().__init__()
        self.products: list[TracedMatmul] = []
        self.uncertain_ops: list[str] = []  # work that was seen, but could not be counted for sure
        self.saw_all = False  # since it began, it has neither given up nor met an error
        self.is_too_long = False
        self._on_too_long: Callable[[], object] = bool
        self.assumed_attention = False  # from a layer's projections, since its kernel showed nothing
        self._extents, self._on_error, self._masks = extents, on_error, masks
        self._clue: AttentionClue | None = None  # of the latest softmax, for the product that takes its result
        self._config = module_info.config_of(root)
        self._provenance = TensorProvenance(root)
        self._attends = set(map(id, module_info.attention_layers_of(root)))
        self._attention_sizes = set(
            filter(None, map(module_info.attention_size, module_info.attention_layers_of(root)))
        )
        self._lengths = {size for name, each in extents.items() if name != MEDIA for size in (each.width, each.tokens)}
        self._head_id = id(module_info.output_head(root))
        self._chosen_experts = module_info.experts_per_token_in(root)
        if any(module_info.is_library_model(module) for module in one_of_each_class(root)):
            self._causal, self._masks_tell = module_info.predicts_next_token(root), False
        else:
            self._causal, self._masks_tell = any(map(module_info.says_causal, modules_of(root))), True
        for tensor in tensors_in(others):
            self._provenance.tag(tensor, TensorSource(ACTIVATION))
            if self._masks_tell and TEXT in extents and tensor.shape[-2:] == (extents[TEXT].width,) * 2:
                self._causal |= not any(tensor is stream for stream in streams.values())
        for name, tensor in streams.items():
            self._provenance.tag(tensor, TensorSource(STREAM_BITS[name]))
        self._stream = next(iter(extents))  # of the latest product, for tensors whose source was lost
        self._scopes: list[_Scope] = []
        self._layers = 0
        self._calls_left = MAX_MODULE_CALLS - len(modules_of(root)) // MODULES_PER_CALL
        self._kernel: tuple[FrameType, bool] | None = None  # the running custom Function, and whether it took weights
        self._functions = FunctionFinder()
        self._patches = Patcher()
        self._thread = threading.get_ident()
        self._watching = False
        self._nodes_made = counters.node_counter()
        self._first_node = self._next_node = 0  # the second is the first that the running operation may have made
        self._reached: set[int] = set()  # the numbers of the nodes that a backward has run

    def begin(self, on_too_long: Callable[[], object] = bool) -> None:
        self._on_too_long = on_too_long
        self._first_node = self._next_node = self._nodes_made()
        compiled_code.watch_dynamo(self._patches, self._give_up, self._on_error)
        private_api.watch_module_calls(self._patches, self._wrap_call)
        self._watching = self.saw_all = True
        self.__enter__()  # type: ignore[no-untyped-call]

    def end(self) -> None:
        """It may be called more than once."""
        self._watching = False
        private_api.remove_mode(self)
        self._patches.undo()
        self._provenance.release()
        self._kernel, self._config, self._scopes = None, None, []

    def note_backward(self, roots: list[autograd_graph.Node]) -> None:
        self._reached.update(map(autograd_graph.number_of, autograd_graph.walk(roots, self._first_node)))

    def _give_up(self, must: bool) -> None:
        """When it is taking too long, or before code that would be recompiled or run otherwise under this mode."""
        if must and threading.get_ident() == self._thread:
            self.saw_all = False
            self.end()

    def __torch_function__(self, func: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = as_caller(sys._getframe())(func, args, kwargs or {})
        self._safely(self._see, func, args, kwargs or {}, result)
        return result

    def _safely(self, look: Callable[..., None], *args: Any) -> None:
        if self._watching and self.saw_all:
            try:
                with private_api.without_function_modes():  # or the tracer would trace its own questions
                    look(*args)
            except Exception as error:
                self.saw_all = False
                self._on_error(error)

    def _wrap_call(self, original: Callable[..., Any]) -> Callable[..., Any]:
        @private_api.dynamo_skip_frame
        def call(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if private_api.is_compiling() or threading.get_ident() != self._thread:
                return original(module, *args, **kwargs)
            self._calls_left -= 1
            if self._calls_left == -1:
                self.is_too_long = True
                self._on_too_long()
            self._give_up(
                self.is_too_long or (not module.training and isinstance(module, private_api.FAST_PATH_CLASSES))
            )
            self._safely(self._enter, module, (*args, *kwargs.values()))
            output = None
            try:
                output = original(module, *args, **kwargs)
                return output
            finally:
                if self._watching:
                    self._safely(self._leave, output)

        return call

    def _enter(self, module: nn.Module, inputs: tuple[Any, ...]) -> None:
        self._provenance.learn_weights(module)
        outer = self._scopes[-1] if self._scopes else None
        layer = outer.layer if outer else 0
        if re.search("Attention|Attn|Indexer", type(module).__name__) or id(module) in self._attends:
            self._layers = layer = self._layers + 1
        source = next((tensor for tensor in tensors_in(inputs) if tensor.is_floating_point()), None)
        recurrent = bool(outer and outer.recurrent) or bool(module_info.recurrence_macs(module))
        path = self._provenance.paths.get(id(module), "")
        self._scopes.append(
            _Scope(module, path, source, layer, recurrent, len(self.products), len(self.uncertain_ops), self._next_node)
        )

    def _leave(self, output: Any) -> None:
        """Counts what the module must have computed, but did not show."""
        scope, module = self._scopes[-1], self._scopes[-1].module
        source = self._provenance.of_all((scope.source,))
        stream = source.stream or self._stream
        covered = False
        self._next_node = min(self._next_node, scope.first_node)
        if scope.source is not None and scope.source.ndim:
            rows = scope.source.numel() // max(scope.source.shape[-1], 1)
            own = list(filter(fused_kernels.is_once_per_row, self._provenance.matrices_of(module)))
            shown = bool(own) and any(seen.kind == "weight" for seen in self.products[scope.products_before :])
            for matrix in own:
                if not shown:
                    covered = self._count_hidden(matrix, stream, source.gradient, rows)
                matrix.counted = True
        if macs := module_info.recurrence_macs(module):
            covered = True
            flows = source.gradient or any(parameter.requires_grad for parameter in module.parameters())
            self.products.append(
                TracedMatmul("weight", macs * self._tokens(stream), 2 * flows, self._recomputed(), stream)
            )
            for part in module.modules():
                for matrix in self._provenance.matrices_of(part):
                    if not matrix.counted:
                        self._count_hidden(matrix, stream, flows)
        elif id(module) in self._attends and not any(
            seen.kind == "activations" for seen in self.products[scope.products_before :]
        ):
            covered |= self._count_hidden_attention(scope, stream)
        if covered:
            del self.uncertain_ops[scope.uncertain_before :]
        for tensor in tensors_in((output,)):
            if source.streams and not self._provenance.of(tensor).streams:  # a custom kernel wrote it
                self._provenance.tag(tensor, source)
        self._scopes.pop()
        if self._functions.enclosing() is None:
            self._next_node = self._nodes_made()

    def _tokens(self, stream: str) -> int:
        return self._extents[stream].rows * self._extents[stream].width

    def _own_nodes(self) -> range:
        """Those of the running operation, and of any autograd function that it is inside."""
        return range(self._next_node, self._nodes_made())

    def _recomputed(self) -> bool:
        function = self._functions.enclosing()
        return (function is not None and function.is_checkpoint) or in_plain_checkpoint()

    def _count_hidden(self, matrix: WeightRef, stream: str, flows: bool, rows: int | None = None) -> bool:
        size, trained = fused_kernels.size_and_training(matrix, self._chosen_experts)
        if rows is None or fused_kernels.is_expert_stack(matrix):
            rows = self._tokens(stream) if stream != MEDIA else rows or self._extents[stream].rows
        gradients = trained + flows if is_grad_enabled() or self._functions.enclosing() else 0
        hidden = TracedMatmul(
            "weight", size * rows, gradients, self._recomputed(), stream, rows, nodes=self._own_nodes()
        )
        is_hidden = id(matrix.module) != self._head_id
        self.products.append(replace(hidden, is_hidden=is_hidden, weight_shape=fused_kernels.sides_of(matrix)))
        matrix.counted = True
        return True

    def _count_hidden_attention(self, scope: _Scope, stream: str) -> bool:
        """FlashAttention and its kin show the projections, and nothing between them."""
        size = module_info.attention_size(scope.module)
        if size is None or scope.source is None or scope.source.ndim < 2:
            return False
        extent, keys = self._extents[stream], stream
        if stream == DECODER and module_info.is_cross_attention(scope.path, scope.module):
            keys = TEXT if TEXT in self._extents else MEDIA
        dims = (extent.rows, extent.width, self._extents[keys].width)
        if stream == MEDIA:
            dims = (scope.source.shape[:-2].numel(), scope.source.shape[-2], scope.source.shape[-2])
        if keys != MEDIA or (stream == MEDIA and not extent.is_patches):
            self.assumed_attention = True
            made = (scope.source, *(p for p in scope.module.parameters() if p.requires_grad))
            for product in attention_products(dims, *size, [made, made, made, ()], None):
                self._count(product, False)
                self.products[-1] = replace(self.products[-1], keys=keys if keys != stream else None)
            if stream != MEDIA:  # an image's patches may attend in windows, or to a prompt
                return True
        self.uncertain_ops.append(f"the attention of {scope.path}")
        return False

    def _see(self, func: Any, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        name = getattr(func, "__name__", "")
        name = (
            getattr(getattr(func, "__self__", None), "__name__", name) if name == "__get__" else name.partition(".")[0]
        )
        if name in _METADATA and is_grad_enabled():
            return
        inputs = (*args, *kwargs.values())
        function = self._functions.enclosing()
        opaque = function is not None and not function.is_checkpoint and self._kernel_took_weights(function)
        multiplied, clue = False, self._masks.clue(func, name, args, kwargs) if self._masks else None
        operator = private_api.custom_operator_name(func)
        products = (
            [] if opaque else products_of(name, operator, args, kwargs, result, self._lengths, self._attention_sizes)
        )
        if products:
            for product in products:
                multiplied |= self._count(product, function is not None, clue)
        elif clue is not None and clue.shape is not None:
            self._note_softmax(clue, clue.shape)
        elif (
            not opaque
            and (name in UNPRICED or name.startswith("linear_") or may_hide_products(operator))
            and not self._count_fused_kernel(inputs)
        ):
            self.uncertain_ops.append(f"the operation {operator or name}")
        if self._masks_tell and isinstance(result, Tensor) and result.ndim > 1:
            compares = name.strip("_") in ("lt", "le", "gt", "ge") and len(list(tensors_in(inputs))) == 2
            self._causal |= name.rstrip("_") in ("tril", "triu") or (
                compares and result.shape[-1] == result.shape[-2] > 1
            )
        self._provenance.follow(name, inputs, result, function is not None, multiplied)
        if function is None:
            self._next_node = self._nodes_made()

    def _note_softmax(self, clue: AttentionClue, shape: tuple[int, int]) -> None:
        """Its scores come from the products just before it."""
        for index in reversed(range(len(self.products))):
            seen = self.products[index]
            if seen.kind != "activations" or seen.clue is not None or Counter(shape) - Counter(seen.dims):
                return
            self.products[index], self._clue = replace(seen, clue=clue), clue

    def _kernel_took_weights(self, function: RunningFunction) -> bool:
        """A fused kernel may compute its gradients in its forward, so it is counted by its arguments instead."""
        if self._kernel is None or self._kernel[0] is not function.frame:
            self._kernel = function.frame, self._count_fused_kernel(function.arguments())
        return self._kernel[1]

    def _count_fused_kernel(self, inputs: tuple[Any, ...]) -> bool:
        origins = [(tensor, self._provenance.of(tensor)) for tensor in tensors_in(inputs)]
        weights = [origin.matrices[-1] for _, origin in origins if origin.is_weight and origin.matrices]
        sources = [
            (t, origin) for t, origin in origins if not origin.is_weight and t.is_floating_point() and t.ndim > 1
        ]
        if not weights or not sources:
            return False
        source, origin = max(sources, key=lambda item: item[0].numel())
        stream = origin.stream or self._stream
        for matrix in dict.fromkeys(weights):
            if not fused_kernels.is_once_per_row(matrix) and not (self._scopes and self._scopes[-1].recurrent):
                self.uncertain_ops.append(UNSEEN_WEIGHT + matrix.path)
            per_token = id(matrix.module) == self._head_id or (self._scopes and self._scopes[-1].recurrent)
            self._count_hidden(matrix, stream, origin.gradient, None if per_token else source.shape[:-1].numel())
        return True

    def _count(self, product: Matmul, replayed: bool, clue: AttentionClue | None = None) -> bool:
        """Returns whether the result is an activation."""
        left, right = self._provenance.of_all(product.left), self._provenance.of_all(product.right)
        scope = self._scopes[-1] if self._scopes else None
        weighted = left.is_weight or right.is_weight
        if not (left.streams or right.streams or weighted or left.gradient or right.gradient):
            return False  # tables of positions, and the like
        if scope and scope.recurrent and (product.convolution or not weighted):
            return True  # the fallback's way of doing what `recurrence_macs` counts
        gradients = left.gradient + right.gradient if replayed or is_grad_enabled() else 0
        self._stream = TensorSource(left.streams | right.streams).stream or self._stream
        seen = TracedMatmul(
            "constants", product.macs, gradients, self._recomputed(), self._stream, nodes=self._own_nodes()
        )
        if weighted:
            for origin in (left, right):
                for matrix in origin.matrices if origin.is_weight else ():
                    matrix.counted = True
        if left.is_weight != right.is_weight:
            weight, origin = (product.left[0], left) if left.is_weight else (product.right[0], right)
            stacked = weight.ndim == 3 and not product.convolution
            seen = replace(
                seen,
                kind="weight",
                matrices=tuple(origin.matrices),
                weight=origin.weights,
                uses=product.macs / max(weight.numel(), 1) if product.uses is None else product.uses,
                outputs=product.dims[-1] if product.dims else 0,
                stack=len(weight) if stacked else 1,
                weight_shape=tuple(weight.shape if product.convolution else weight.shape[-2:]),
                experts=len(weight) if stacked else 1,
                layer=scope.layer if scope else 0,
                in_experts=any(re.search("expert|moe", outer.path.lower()) for outer in self._scopes[-2:]),
            )
        elif not weighted:
            seen = replace(self._as_activations(seen, product, left, right), clue=clue or self._clue)
            self._clue = None
        self.products.append(seen)
        return seen.kind != "constants"

    def _as_activations(
        self, seen: TracedMatmul, product: Matmul, left: TensorSource, right: TensorSource
    ) -> TracedMatmul:
        layer = self._scopes[-1].layer if self._scopes else 0
        modules = [scope.module for scope in reversed(self._scopes) if scope.layer == layer][: 3 if layer else 1]
        said = (product.causal, *map(module_info.says_causal, modules))
        default = {MEDIA: False, DECODER: True}.get(seen.stream)
        other = {left.stream, right.stream} - {seen.stream, None}
        return replace(
            seen,
            kind="activations",
            keys=other.pop() if other and (layer or product.fused_attention) else None,
            dims=product.dims,
            layer=layer or (-len(self.products) // 2 if product.fused_attention else 0),
            fused_attention=product.fused_attention,
            causal=next((flag for flag in said if flag is not None), default),
            window=module_info.attention_window(modules[-1], self._config) if modules else None,
        )

    def finish(self, lent: frozenset[int] = frozenset()) -> None:
        """After backward. It counts the weights that were used outside the forward, as a head is by a fused loss.

        `lent` are the ids of those that another model is billed for.
        """
        decided = [replace(seen, causal=self._causal) if seen.causal is None else seen for seen in self.products]
        own = range(self._first_node, self._next_node)
        if not self._reached.isdisjoint(own):  # a branch that the loss does not depend on runs forward only
            missed = [bool(seen.nodes) and self._reached.isdisjoint(seen.nodes) for seen in decided]
            decided = [
                replace(seen, gradients=0, recomputed=0) if is_missed else seen
                for seen, is_missed in zip(decided, missed, strict=True)
            ]
        self.products = decided
        modules = [module for reference in self._provenance.references if (module := reference()) is not None]
        if len(modules) < len(self._provenance.references):  # the user has dropped the model, or a part of it
            return
        stream = next(name for name in STREAM_BITS if name in self._extents)
        for module in modules:
            is_head = id(module) == self._head_id
            for matrix in (
                self._provenance.matrices_of(module) if is_head or fused_kernels.holds_gradient(module) else ()
            ):
                is_lent = id(private_api.parameter_table(module).get(matrix.name)) in lent
                if (
                    matrix.counted
                    or is_lent
                    or not (
                        fused_kernels.got_gradient(matrix) or (is_head and not module_info.is_trained(matrix.module))
                    )
                ):
                    continue
                if not is_head:
                    self.uncertain_ops.append(UNSEEN_WEIGHT + matrix.path)
                size, trained = fused_kernels.size_and_training(matrix, self._chosen_experts)
                rows = self._tokens(stream) if stream != MEDIA else self._extents[stream].rows
                outside = TracedMatmul("weight", size * rows, 1 + trained, False, stream, rows)
                self.products.append(replace(outside, weight_shape=fused_kernels.sides_of(matrix)))
