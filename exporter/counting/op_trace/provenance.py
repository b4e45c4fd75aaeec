"""What each tensor of a watched forward was made from."""

import weakref
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from torch import Tensor, nn

from ...flops.cost import DECODER, MEDIA, TEXT
from ...introspection import module_info
from ...introspection.memo import modules_of, named_modules_of
from ...torch_compat import private_api
from ..products.terms import WeightRef

STREAM_BITS = {DECODER: 1, TEXT: 2, MEDIA: 4}  # a tensor made from several belongs to the first
ACTIVATION = 8  # made from some other input, or by a product
_SELECTS = frozenset(("__getitem__", "index_select"))
_FROM_FIRST = frozenset(("to", "type_as", "expand_as", "view_as", "reshape_as"))
_CUTS_GRADIENT = frozenset(("detach", "data", "zeros_like", "ones_like", "empty_like", "new_zeros", "new_ones"))


class TensorSource(NamedTuple):
    """The inputs and weights that a tensor was made from, and whether a gradient flows back through it."""

    streams: int = 0
    weights: frozenset[WeightRef | None] = frozenset()  # None stands for any other parameter
    gradient: bool = False

    @property
    def is_weight(self) -> bool:
        return bool(self.weights) and not self.streams

    @property
    def matrices(self) -> list[WeightRef]:
        return [matrix for matrix in self.weights if matrix is not None]

    @property
    def stream(self) -> str | None:
        return next((name for name, bit in STREAM_BITS.items() if self.streams & bit), None)


def tensors_in(values: Iterable[Any]) -> Iterator[Tensor]:
    for value in values:
        if isinstance(value, Tensor):
            yield value
        elif isinstance(value, list | tuple):
            yield from tensors_in(value)
        elif isinstance(value, dict):
            yield from tensors_in(value.values())


class TensorProvenance:
    """Follows each tensor of one forward back to the inputs and weights that it was made from."""

    def __init__(self, root: nn.Module) -> None:
        self.paths = {id(module): path for path, module in named_modules_of(root)}
        self.references = list(map(weakref.ref, modules_of(root)))
        self._matrices: dict[int, list[WeightRef]] = {}  # by the id of their module, once it has been asked about
        self._modules = modules_of(root)
        self._holders: dict[int, tuple[nn.Module, ...]] = {}  # of each parameter, by its id
        for module in self._modules:
            for parameter in private_api.parameter_table(module).values():
                self._holders[id(parameter)] = (
                    (*self._holders.get(id(parameter), ()), module) if parameter is not None else ()
                )
        # Parameters are held strongly: torch refuses to swap a tensor that has a weak reference.
        self._parameters: dict[int, tuple[Tensor, TensorSource]] = {}
        self._others: dict[int, tuple[weakref.ref[Tensor], TensorSource]] = {}

    def release(self) -> None:
        """Lets go of the model and its tensors. Only `matrices_of` and `references` are of use afterwards."""
        self._modules, self._holders, self._parameters, self._others = [], {}, {}, {}

    def matrices_of(self, module: nn.Module) -> list[WeightRef]:
        if (key := id(module)) not in self._matrices:
            if key not in self.paths:
                return []
            names = (
                ["weight"] if module_info.linear_shape(module) else [name for name, _ in module_info.matrices(module)]
            )
            self._matrices[key] = [
                WeightRef(weakref.ref(module), name, f"{self.paths[key]}.{name}".lstrip(".")) for name in names
            ]
        return self._matrices[key]

    def learn_weights(self, module: nn.Module) -> None:
        """As each module is called, since sharding swaps its tensors just before."""
        for matrix in self.matrices_of(module):
            tensor = private_api.parameter_table(module).get(matrix.name, vars(module).get(matrix.name))
            if isinstance(tensor, Tensor):
                known = self._parameters.get(id(tensor))
                sharing = known[1].weights if known else frozenset()
                self._parameters[id(tensor)] = tensor, TensorSource(0, sharing | {matrix}, tensor.requires_grad)
                for other in () if known else self._holders.get(id(tensor), ()):
                    if other is not module:  # the weight is tied
                        self.learn_weights(other)

    def of(self, tensor: Tensor) -> TensorSource:
        if id(tensor) in self._parameters:
            return self._parameters[id(tensor)][1]
        held = self._others.get(id(tensor))
        if held is not None and held[0]() is tensor:
            return held[1] if held[1].gradient or not tensor.requires_grad else held[1]._replace(gradient=True)
        if isinstance(tensor, nn.Parameter):
            for module in self._holders.get(id(tensor), self._modules if tensor.ndim > 1 else ()):
                if any(own is tensor for own in private_api.parameter_table(module).values()):
                    self.learn_weights(module)
            origin = TensorSource(0, frozenset((None,)), tensor.requires_grad)
            return self._parameters.setdefault(id(tensor), (tensor, origin))[1]
        return TensorSource(gradient=tensor.requires_grad)

    def of_all(self, values: Iterable[Any]) -> TensorSource:
        streams, weights, gradient = 0, frozenset[WeightRef | None](), False
        for tensor in tensors_in(values):
            origin = self.of(tensor)
            streams, weights, gradient = streams | origin.streams, weights | origin.weights, gradient or origin.gradient
        return TensorSource(streams, weights, gradient)

    def tag(self, tensor: Tensor, origin: TensorSource) -> None:
        if id(tensor) not in self._parameters and not isinstance(tensor, nn.Parameter):
            self._others[id(tensor)] = weakref.ref(tensor), origin

    def follow(self, name: str, inputs: tuple[Any, ...], result: Any, tracks_gradient: bool, product: bool) -> None:
        """Tags what an operation made. With `tracks_gradient`, autograd is off only until a later replay."""
        made = [inputs[0]] if name == "__setitem__" else list(tensors_in((result,)))
        if not made:
            return
        origin = self.of_all(inputs[:1] if name in _FROM_FIRST else inputs)
        if name in _SELECTS and (table := self.of(inputs[0])).matrices and inputs[0].ndim > 2 and table.is_weight:
            origin = table  # choosing experts
        elif origin.streams or product:
            for matrix in origin.matrices:
                matrix.used_plainly = True
            origin = TensorSource(origin.streams | ACTIVATION, gradient=origin.gradient)
        flows = tracks_gradient and origin.gradient and name not in _CUTS_GRADIENT
        for tensor in made:
            self.tag(tensor, origin._replace(gradient=flows and tensor.is_floating_point()))
        if (name == "__setitem__" or name.endswith("_")) and inputs and made[0] is inputs[0]:
            base = private_api.base_of(made[0])
            if base is not None and origin.streams:
                self.tag(base, TensorSource(self.of(base).streams | origin.streams, gradient=flows))
