"""A store's row: one variant of one sample, with its plain fields and where its features lie."""

from collections.abc import Mapping
from typing import Any

import deflate
import msgspec
import numpy as np
import torch
from torch import Tensor

from lit_data.arrays import ListedInteger
from lit_data.datasets.base import Sample

_TENSOR, _SCALAR, _TUPLE, _LISTED = 1, 2, 3, 4  # MessagePack's extension codes.
_SUM_BYTES = 4


class Piece(msgspec.Struct, array_like=True, gc=False):
    """One sample's bytes within a feature's flat tensor."""

    start: int
    size: int
    shape: list[int]
    checksum: int


class Row(msgspec.Struct, array_like=True, gc=False):
    """It is stored as a CRC-32 and then MessagePack.

    Attributes:
        key: What `keys_of` gave the sample.
        variant: Which draw of it this is.
        sample_id: In UTF-8.
        fields: What `encode_fields` made of the sample.
        pieces: Its features, by name.
    """

    key: int
    variant: int
    sample_id: bytes
    fields: bytes
    pieces: dict[str, Piece]

    def encode(self) -> bytes:
        """Return the stored form."""
        content = msgspec.msgpack.encode(self)
        return _sum_of(content) + content

    @staticmethod
    def decode(stored: bytes) -> "Row":
        """Read the stored form, or raise `ValueError`."""
        if _sum_of(content := stored[_SUM_BYTES:]) != stored[:_SUM_BYTES]:
            raise ValueError("a row has the wrong checksum")
        return _ROW_DECODER.decode(content)


def encode_fields(fields: Sample) -> bytes:
    """Encode fields so that they are collated as before, or raise `TypeError`."""
    return msgspec.msgpack.encode(_tagged(fields))


def decode_fields(content: bytes) -> Sample:
    """Read what `encode_fields` wrote."""
    fields: Sample = _FIELD_DECODER.decode(content)
    return fields


def dtype_name(tensor: Tensor) -> str:
    """Return a name such as `bfloat16`."""
    return str(tensor.dtype).removeprefix("torch.")


def bytes_of(tensor: Tensor) -> bytes:
    """Return a tensor's values, of any type and from any device."""
    packed = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor.detach())
    return packed.view(-1).view(torch.uint8).numpy().tobytes() if packed.numel() else b""


def tensor_of(dtype: str, shape: list[int], content: bytes | bytearray) -> Tensor:
    """Undo `bytes_of`. The tensor views a `bytearray`."""
    if not content:
        return torch.empty(shape, dtype=getattr(torch, dtype))
    writable = content if isinstance(content, bytearray) else bytearray(content)
    return torch.frombuffer(writable, dtype=getattr(torch, dtype)).view(shape)


def _tagged(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {name: _tagged(item) for name, item in value.items()}
    if isinstance(value, list):
        return list(map(_tagged, value))
    if isinstance(value, tuple):
        return _extension(_TUPLE, list(map(_tagged, value)))
    if isinstance(value, ListedInteger):
        return _extension(_LISTED, [int(value)])
    if isinstance(value, np.generic):
        return _extension(_SCALAR, [value.dtype.str, value.item()])
    if isinstance(value, np.ndarray):
        value = torch.from_numpy(value.copy())
    if isinstance(value, Tensor):
        return _extension(_TENSOR, [dtype_name(value), list(value.shape), bytes_of(value)])
    if not isinstance(value, str | bytes | int | float | None):
        raise TypeError(f"a {type(value).__name__} cannot be stored")
    return value


def _extension(code: int, parts: list[Any]) -> msgspec.msgpack.Ext:
    return msgspec.msgpack.Ext(code, msgspec.msgpack.encode(parts))


def _untagged(code: int, content: memoryview) -> Any:
    parts = _FIELD_DECODER.decode(content)
    if code == _TENSOR:
        return tensor_of(*parts)
    if code == _LISTED:
        return ListedInteger(*parts)
    return np.dtype(parts[0]).type(parts[1]) if code == _SCALAR else tuple(parts)


def _sum_of(content: bytes) -> bytes:
    return int(deflate.crc32(content)).to_bytes(_SUM_BYTES, "little")


_ROW_DECODER = msgspec.msgpack.Decoder(Row)
_FIELD_DECODER: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(ext_hook=_untagged)
