"""Writing samples into one buffer, and viewing it as a batch."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lit_data.arrays import Array
from lit_data.datasets.base import Sample
from lit_data.datasets.layout import Batch, BatchLayout
from lit_data.errors import LitDataError
from lit_data.loading.buffers import ALIGNMENT, Buffer
from lit_data.transforms.pixels import Normalization, planes_of, write_normalized


def as_tensors(layout: BatchLayout, sample: Sample) -> Sample:
    """View a loaded sample's arrays as tensors, images with their channels first."""
    tensors = {name: _as_tensor(value) for name, value in sample.items()}
    for name in layout.pixels.keys() & tensors.keys():
        if not isinstance(tensors[name], Tensor) or tensors[name].ndim < 3:
            form = getattr(sample[name], "shape", type(sample[name]).__name__)
            raise LitDataError(
                f"`{name}` of {sample.get('sample_id')!r} is {form}. "
                "`load` must return images as `[..., H, W, C]` arrays."
            )
        tensors[name] = tensors[name].movedim(-1, -3)
    return tensors


def contiguous_copy(layout: BatchLayout, sample: Sample) -> Sample:
    """Give a sample's tensors memory of their own, in torch's usual order, for a user's transform.

    As loaded they may view the dataset or each other, with strides that differ from one image to
    the next. Those would decide whether `view` works, and what `rand_like` draws.
    """
    copy = dict(sample)
    for name, value in sample.items():
        if isinstance(value, Tensor):
            copy[name] = torch.empty_like(value, memory_format=torch.contiguous_format)
            if name in layout.pixels and _holds_bytes(value):
                _write_images(list(_used_images(value, None)), None, copy[name][None])
            else:
                copy[name].copy_(value)
    return copy


def collate(
    layout: BatchLayout, samples: Sequence[Sample], allocate: Callable[[int], Buffer], uint8: bool
) -> "PackedBatch":
    """Write samples into one buffer, normalising images on the way unless `uint8` is set."""
    packer = _Packer([sample["sample_id"] for sample in samples])
    fields = {}
    for name in sorted(packer.common_keys("the sample", samples), key=_field_order):
        values = [sample[name] for sample in samples]
        if name in layout.shared:
            fields[name] = values[0]
        elif name in layout.ragged:
            fields[name] = [packer.add_single(value) for value in values]
        elif name in layout.pixels and _holds_bytes(values[0]):
            values = [_as_tensor(value) for value in values]  # A transform may return arrays.
            _require_channels(name, values[0], layout.pixels[name])
            valid = [sample.get(layout.valid.get(name, "")) for sample in samples]
            normalization = None if uint8 else layout.pixels[name]
            fields[name] = packer.add_images(name, values, valid, normalization)
        else:
            fields[name] = packer.add(name, values)
    return PackedBatch(fields, packer.write(allocate))


@dataclass(frozen=True)
class _Extent:
    """Where a tensor lies in a batch's buffer."""

    offset: int
    shape: tuple[int, ...]
    dtype: torch.dtype

    @property
    def size(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def view(self, buffer: Buffer) -> Tensor:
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
        return map_fields(self.fields, _Extent, self._tensor)

    def _tensor(self, extent: _Extent) -> Tensor:
        tensor = extent.view(self.buffer)
        # `share_memory_` and queues give the storage other memory and let go of the buffer, though
        # what `.numpy()` returned before still points into it.
        vars(tensor.untyped_storage())["_lit_memory"] = self.buffer.memory
        return tensor


def map_fields(batch: Batch, kind: type, function: Callable[[Any], Any]) -> Batch:
    """Apply a function to the values of one type in a batch and in its dictionaries and lists."""
    return {name: _map_value(value, kind, function) for name, value in batch.items()}


def _map_value(value: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(value, dict):
        return map_fields(value, kind, function)
    if isinstance(value, list):
        return [_map_value(item, kind, function) for item in value]
    return function(value) if isinstance(value, kind) else value


class _Packer:
    """Reserves room for each tensor of a batch, then fills one buffer of the total size."""

    def __init__(self, sample_ids: list[str]) -> None:
        self.sample_ids = sample_ids
        self.size = 0
        self.stacks: list[tuple[_Extent, list[Tensor]]] = []
        self.singles: list[tuple[_Extent, Tensor]] = []
        self.images: list[tuple[_Extent, list[Array | None], Normalization | None]] = []

    def common_keys(self, name: str, values: Sequence[Mapping[str, Any]]) -> list[str]:
        self._require_equal(f"The fields of {name}", [sorted(value) for value in values])
        return list(values[0])

    def add(self, name: str, values: list[Any]) -> Any:
        if isinstance(values[0], Mapping):
            keys = self.common_keys(f"`{name}`", values)
            return {key: self.add(f"{name}.{key}", [v[key] for v in values]) for key in keys}
        if _is_tuple_of_arrays(values[0]):
            self._require_equal(f"The length of `{name}`", [len(value) for value in values])
            columns = enumerate(zip(*values, strict=True))
            return [self.add(f"{name}[{i}]", list(column)) for i, column in columns]
        if all(isinstance(value, int | float | np.number | np.bool) for value in values):
            as_arrays = isinstance(values[0], np.generic)
            values = list(torch.tensor(np.array(values) if as_arrays else values))
        tensors = [_as_tensor(value) for value in values]
        if not all(isinstance(tensor, Tensor) for tensor in tensors):
            return values
        extent = self._reserve(name, tensors, tensors[0].dtype)
        self.stacks.append((extent, tensors))
        return extent

    def add_single(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: self.add_single(item) for key, item in value.items()}
        if not isinstance(tensor := _as_tensor(value), Tensor):
            return value
        extent = self._extent(tuple(tensor.shape), tensor.dtype)
        self.singles.append((extent, tensor))
        return extent

    def add_images(
        self,
        name: str,
        values: list[Tensor],
        valid: list[Tensor | None],
        normalization: Normalization | None,
    ) -> _Extent:
        extent = self._reserve(name, values, torch.float32 if normalization else torch.uint8)
        images = [p for pair in zip(values, valid, strict=True) for p in _used_images(*pair)]
        self.images.append((extent, images, normalization))
        return extent

    def write(self, allocate: Callable[[int], Buffer]) -> Buffer:
        buffer = allocate(self.size)
        for extent, tensors in self.stacks:
            torch.stack([tensor.detach() for tensor in tensors], out=extent.view(buffer))
        for extent, tensor in self.singles:
            extent.view(buffer).copy_(tensor.detach())
        for extent, images, normalization in self.images:
            _write_images(images, normalization, extent.view(buffer))
        return buffer

    def _reserve(self, name: str, tensors: list[Tensor], dtype: torch.dtype) -> _Extent:
        forms = [(tuple(tensor.shape), tensor.dtype) for tensor in tensors]
        self._require_equal(f"The shape and type of `{name}`", forms)
        return self._extent((len(tensors), *tensors[0].shape), dtype)

    def _extent(self, shape: tuple[int, ...], dtype: torch.dtype) -> _Extent:
        extent = _Extent(self.size, shape, dtype)
        self.size += extent.size + -extent.size % ALIGNMENT
        return extent

    def _require_equal(self, what: str, values: list[Any]) -> None:
        for sample_id, value in zip(self.sample_ids, values, strict=True):
            if value != values[0]:
                raise LitDataError(
                    f"{what} must be the same throughout a batch, but {self.sample_ids[0]!r} has "
                    f"{values[0]} and {sample_id!r} has {value}. Check the files and `transform`."
                )


def _write_images(
    images: list[Array | None], normalization: Normalization | None, out: Tensor
) -> None:
    for slot, image in zip(out.flatten(0, -4).numpy(), images, strict=True):
        if image is None:
            slot.view(np.uint8).fill(0)
        elif normalization:
            write_normalized(normalization, image, slot)
        else:
            np.stack(planes_of(image), out=slot)


def _field_order(name: str) -> int:
    """Put `image` first, as Lightning takes the batch size from the first tensor."""
    return {"image": 0, "sample_id": 2}.get(name, 1)


def _require_channels(name: str, images: Tensor, normalization: Normalization) -> None:
    if images.ndim < 3 or len(normalization.mean) not in (1, images.shape[-3]):
        raise LitDataError(
            f"`{name}` has shape {tuple(images.shape)} and {len(normalization.mean)} means. "
            "Give one mean for each channel, and let `transform` return `[..., C, H, W]`."
        )


def _holds_bytes(value: Any) -> bool:
    return getattr(value, "dtype", None) in (torch.uint8, np.uint8)


def _is_tuple_of_arrays(value: Any) -> bool:
    return isinstance(value, tuple) and any(isinstance(v, np.ndarray | Tensor) for v in value)


def _as_tensor(value: Any) -> Any:
    if not isinstance(value, np.ndarray):
        return value
    viewable = value.flags.writeable and min(value.strides, default=0) >= 0
    return torch.from_numpy(value if viewable else value.copy())


def _used_images(levels: Tensor, valid: Tensor | None) -> Iterator[Array | None]:
    """Yield each `[C, H, W]` image of a sample's field, or None for an unused slot."""
    images = levels.numpy()
    used = None if valid is None else np.asarray(valid)
    for slot in np.ndindex(images.shape[:-3]):
        yield images[slot] if used is None or used[slot] else None
