"""Running a model's operators without values, and writing down what they would do on a device.

Floating-point tensors are fake. Small tensors of integers are real, so code that looks at positions, at masks or at
the experts that were chosen runs as it would in training.
"""

import weakref
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from ...counting.op_trace.provenance import tensors_in
from ...counting.products.operator_rules import RULES, Convolution, Product, Work
from ...torch_compat.fake_tensors import is_fake, writes_in_place
from .step import Event, Kernel

MOST_REAL_VALUES = 2**24
MAX_KERNELS = 100_000  # Llama-3-70B's step has 12,000
_LAUNCH_NOTHING = ("aten::empty", "aten::new_empty")  # how their names begin
_NEEDS_VALUES = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)


def _bytes_of(tensor: Tensor) -> int:
    """A tensor that is broadcast has fewer than its shape says."""
    return min(tensor.nbytes, tensor.untyped_storage().nbytes())


def _evenly_chosen(indices: Tensor, source: Tensor, dim: int = -1) -> Tensor:
    """What a router's top-k gives: the rows take the experts in turn."""
    return (torch.arange(indices.numel()) % source.shape[dim]).view(indices.shape)


def _product(work: Work, value_bytes: int, gradients: int) -> Kernel | None:
    if isinstance(work, Product):
        sizes = work.batch * work.stack, work.rows / work.stack, work.inner, work.columns
        return Kernel("product", value_bytes, sizes)
    if isinstance(work, Convolution):
        inner, columns = torch.Size(work.weight[1:]).numel(), work.weight[0]
        return Kernel("product", value_bytes, (gradients or 1, work.macs / inner / columns, inner, columns))
    return None


class StepLog:
    """`run` stands in for the dispatcher."""

    def __init__(self, fake: AbstractContextManager[object], blocks: dict[Tensor, int]) -> None:
        """`blocks` has each weight, with the block that it is in."""
        self.kernels: list[Kernel] = []
        self.events: list[Event] = []
        self.tensor_bytes: list[float] = []
        self._fake = fake
        self._blocks = {id(weight.untyped_storage()): block for weight, block in blocks.items()}
        self._block: int | None = None
        self._numbers: dict[int, int] = {}  # of the storages that are alive, by their ids

    def number_of(self, tensor: Tensor) -> int:
        return self._numbers[id(tensor.untyped_storage())]

    def run(self, name: str, operator: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if name.startswith("prim::"):  # it asks a fake tensor for its device
            return operator(*args, **kwargs)
        if len(self.kernels) > MAX_KERNELS:
            raise ValueError(f"it is over the limit of {MAX_KERNELS:,} kernels")
        inputs = list(tensors_in([args, kwargs]))
        result = self._result(name, operator, inputs, args, kwargs)
        outputs, given = list(tensors_in([result])), [id(each.untyped_storage()) for each in inputs]
        made = [each for each in outputs if id(each.untyped_storage()) not in given]
        if not made and outputs and not writes_in_place(operator):  # a view
            return result
        self._enter_block(given)
        for tensor in made:
            self._take(tensor.untyped_storage())
        if not name.startswith(_LAUNCH_NOTHING):
            self.kernels.append(self._kernel(name, args, inputs, outputs))
        if not outputs or name == "aten::nonzero":
            self.kernels.append(Kernel("sync"))
        return result

    def _result(self, name: str, operator: Any, inputs: list[Tensor], args: tuple[Any, ...], kwargs: Any) -> Any:
        if name == "aten::embedding" and not is_fake(args[1]) and args[1].max() >= len(args[0]):
            raise ValueError(f"it looks past a table of {len(args[0])} rows")
        is_known = not any(map(is_fake, inputs))
        if is_known and inputs and (writes_in_place(operator) or any(tag in operator.tags for tag in _NEEDS_VALUES)):
            return operator(*args, **kwargs)
        with self._fake:
            if name == "aten::_grouped_mm":  # a GPU takes any precision, but the rule for its shapes only bf16
                return operator(args[0].bfloat16(), args[1].bfloat16(), *args[2:], **kwargs).to(args[0].dtype)
            result = operator(*args, **kwargs)
        if is_known and all(
            not each.is_floating_point() and each.numel() <= MOST_REAL_VALUES for each in tensors_in([result])
        ):
            return operator(*args, **kwargs)
        if name == "aten::topk":
            return result[0], _evenly_chosen(result[1], args[0], *args[2:3])
        return result

    def _enter_block(self, storages: list[int]) -> None:
        block = next((self._blocks[each] for each in storages if each in self._blocks), self._block)
        if block is not None and block != self._block:
            self._block = block
            self.events.append(Event("enter", block))

    def _take(self, storage: torch.UntypedStorage) -> None:
        if id(storage) not in self._numbers and id(storage) not in self._blocks:
            self._numbers[id(storage)] = len(self.tensor_bytes)
            self.events.append(Event("take", len(self.tensor_bytes)))
            self.tensor_bytes.append(storage.nbytes())
            weakref.finalize(storage, self._free, id(storage)).atexit = False

    def _free(self, storage: int) -> None:
        self.events.append(Event("free", self._numbers.pop(storage)))

    @staticmethod
    def _kernel(name: str, args: tuple[Any, ...], inputs: list[Tensor], outputs: list[Tensor]) -> Kernel:
        if (rule := RULES[name]) is not None:
            shapes = [tuple(each.shape) if isinstance(each, Tensor) else () for each in args]
            for work in rule.of(shapes):
                if isinstance(work, Convolution) and not work.result:
                    work = Convolution(work.signal, work.weight, tuple(outputs[0].shape))
                if (kernel := _product(work, args[rule.first].element_size(), rule.gradients)) is not None:
                    return kernel
        read, written = (sum(map(_bytes_of, each)) for each in (inputs, outputs))
        if any(each.dtype == torch.long for each in inputs) or name.endswith("_like"):  # it reads only what it picks
            read = min(read, written)
        return Kernel("streaming", sizes=(read + written,))
