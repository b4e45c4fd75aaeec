"""The memory that weights, gradients and optimizer state take, from the sizes of their storages. It runs no kernel."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim import Adam, Optimizer

from ..torch_compat import private_api
from .memo import modules_of, parameters_of


class ModelMemory(NamedTuple):
    """On one device."""

    weight_bytes: int
    gradient_bytes: int
    optimizer_bytes: int
    needed_bytes: int  # by all three, once every gradient and all of Adam's state exist


def _plain_tensors(value: Any, depth: int = 6) -> Iterator[Tensor]:
    """Those in a container, or in a subclass that wraps some, as a sharded or quantised tensor does."""
    if isinstance(value, Tensor) and hasattr(value, "__tensor_flatten__"):
        value = [getattr(value, name) for name in value.__tensor_flatten__()[0]]
    elif isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, Tensor):
        if not nn.parameter.is_lazy(value) and value.layout is torch.strided:
            yield value
    elif isinstance(value, list | tuple) and depth:
        for each in value:
            yield from _plain_tensors(each, depth - 1)


class _Counter:
    """Counts each storage once, so tied weights and views of a flat buffer are not counted again."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._seen: dict[int, object] = {}

    def _stored(self, values: Iterable[Any]) -> Iterator[tuple[Tensor, torch.UntypedStorage]]:
        for tensor in _plain_tensors(list(values)):
            with suppress(RuntimeError):  # it has no storage
                storage = tensor.untyped_storage()
                if storage.device.type == self._device.type and (storage.device.index or 0) == (
                    self._device.index or 0
                ):
                    yield tensor, storage

    def new_bytes(self, values: Iterable[Any]) -> int:
        new = {id(storage): storage for _, storage in self._stored(values) if id(storage) not in self._seen}
        self._seen |= new
        return sum(storage.nbytes() for storage in new.values())

    def value_bytes(self, values: Iterable[Any]) -> int:
        """What tensors like these would take."""
        return sum(min(tensor.nbytes, storage.nbytes()) for tensor, storage in self._stored(values))


@private_api.unobserved
def model_memory(roots: Sequence[nn.Module], optimizers: Sequence[Optimizer], device: torch.device) -> ModelMemory:
    counter = _Counter(device)
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    updated = {id(each): each for group in groups for each in group["params"]}.values()
    # While FSDP has gathered a module's weights, only the optimizer has their shards.
    weights = [each for root in roots for each in parameters_of(root)]
    weights += [each for each in updated if isinstance(each, nn.Parameter)]
    buffers = [private_api.buffer_table(module) for root in roots for module in modules_of(root)]
    weight_bytes = counter.new_bytes([*weights, *buffers])
    gradient_bytes = counter.new_bytes(each.grad for each in (*weights, *updated) if each.is_leaf)
    # What an optimizer updates in place of the weights is a master copy.
    states = [state for optimizer in optimizers for state in list(getattr(optimizer, "state", {}).values())]
    optimizer_bytes = counter.new_bytes([*updated, *states])

    all_gradients = counter.value_bytes(each for each in updated if each.requires_grad)
    # An update that fails may have made only some of the state.
    adams = [optimizer for optimizer in optimizers if isinstance(optimizer, Adam)]
    of_adams = {id(each): each for adam in adams for group in adam.param_groups for each in group["params"]}
    moments = 2 * counter.value_bytes(each for each in of_adams.values() if each.requires_grad)
    state_to_come = max(0, moments - counter.value_bytes(list(adam.state.values()) for adam in adams))
    needed_bytes = weight_bytes + max(gradient_bytes, all_gradients) + optimizer_bytes + state_to_come
    return ModelMemory(weight_bytes, gradient_bytes, optimizer_bytes, needed_bytes)
