"""Viewing one buffer as a batch."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor

from lit_data.datasets.layout import Batch
from lit_data.loading.buffers import Buffer


class Subclass(NamedTuple):
    """A tv_tensor's class and attributes, by which v2 transforms tell masks and boxes."""

    kind: type[Tensor]
    attributes: dict[str, Any]

    @classmethod
    def of(cls, value: object) -> "Subclass | None":
        """Describe a tv_tensor, without importing torchvision."""
        if type(value) is Tensor or all(k.__name__ != "TVTensor" for k in type(value).__mro__):
            return None
        return cls(cast(type[Tensor], type(value)), dict(vars(value)))

    def wrap(self, tensor: Tensor) -> Tensor:
        """Return a view of a tensor that has this type."""
        wrapped = tensor.as_subclass(self.kind)
        vars(wrapped).update(self.attributes)
        return wrapped


@dataclass(frozen=True)
class Extent:
    """Where a tensor lies in a batch's buffer, and its type if that is one of torchvision's."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype
    subclass: Subclass | None = None

    @property
    def size(self) -> int:
        """The tensor's bytes."""
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Buffer) -> Tensor:
        """Return the tensor, without a copy."""
        if not self.size:
            return torch.empty(self.shape, dtype=self.dtype)
        # A storage for each field, so that saving or sending one does not take the others along.
        content = torch.from_numpy(buffer.memory[self.offset : self.offset + self.size])
        return content.view(self.dtype).view(self.shape)


@dataclass(frozen=True)
class PackedBatch:
    """A batch whose tensors lie in one buffer, which is cheap to send between processes."""

    fields: Batch
    buffer: Buffer

    def unpack(self) -> Batch:
        """Return the batch, its tensors viewing the buffer."""
        return map_fields(self.fields, Extent, self._tensor)

    def _tensor(self, extent: Extent) -> Tensor:
        tensor = extent.view(self.buffer)
        # `share_memory_` and queues give the storage other memory and let go of the buffer, though
        # what `.numpy()` returned before still points into it.
        vars(tensor.untyped_storage())["_lit_memory"] = self.buffer.memory
        return extent.subclass.wrap(tensor) if extent.subclass else tensor


def map_fields(batch: Batch, kind: type, function: Callable[[Any], Any]) -> Batch:
    """Apply a function to the values of one type in a batch and in its dictionaries and lists."""
    return {name: _map_value(value, kind, function) for name, value in batch.items()}


def _map_value(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return map_fields(value, kind, function)
    if isinstance(value, list):
        return [_map_value(item, kind, function) for item in value]
    return function(value) if isinstance(value, kind) else value
