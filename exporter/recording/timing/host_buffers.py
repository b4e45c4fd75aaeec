"""Pinned memory for the copies that bring small tensors from a device to the host."""

from dataclasses import dataclass
from typing import Any

import torch

MAX_SPARE_BYTES = 3 * 2**20
_LEAST_BYTES = 4096  # that a buffer counts as, which bounds their number too


@dataclass(slots=True)
class HostBuffer:
    """A tensor on the host, which holds a copy's values once that has arrived."""

    tensor: torch.Tensor
    kind: object = None  # its shape and dtype, if it can be used again
    array: Any = None  # the same memory, once it has been read

    def values(self) -> Any:
        """A number, or an array that is good until the buffer is given back."""
        if self.array is not None:
            return self.array
        if not self.tensor.ndim:
            return self.tensor.tolist()
        if self.tensor.is_floating_point():  # numpy lacks some of their types
            return self.tensor.double().numpy()
        self.array = self.tensor.numpy()
        return self.array


def copy_on_host(tensor: torch.Tensor) -> HostBuffer:
    """The user's own tensor will not do: it may change, and numpy() forbids resizing the storage that it shares."""
    return HostBuffer(tensor.detach().clone())


class PinnedBuffers:
    """Buffers that are used again, since getting and freeing pinned memory takes longer than the copy does."""

    def __init__(self) -> None:
        self._spare: dict[object, list[HostBuffer]] = {}
        self._spare_bytes = 0

    def begin_copy(self, tensor: torch.Tensor) -> HostBuffer:
        """It is queued on the current stream, and does not wait."""
        source = tensor.detach() if tensor.requires_grad else tensor
        if spare := self._spare.get(kind := (source.shape, source.dtype)):
            buffer = spare.pop()
            self._spare_bytes -= source.nbytes + _LEAST_BYTES
            buffer.tensor.copy_(source, True)
            return buffer
        copy = source.to("cpu", non_blocking=True)
        return HostBuffer(copy, None if copy.is_inference() else kind)

    def give_back(self, buffer: HostBuffer) -> None:
        if buffer.kind is not None:
            self._spare.setdefault(buffer.kind, []).append(buffer)
            self._spare_bytes += buffer.tensor.nbytes + _LEAST_BYTES
            if self._spare_bytes > MAX_SPARE_BYTES:  # as when every batch has another width
                self.clear()

    def clear(self) -> None:
        self._spare = {}
        self._spare_bytes = 0
