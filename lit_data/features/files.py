"""The bytes of a store: safetensors files, each with a table, encoded rows and flat features.

A file's table is read whole, and its rows and features a range at a time. Its metadata has two
strings: `lit_data`, which is JSON, and `crc32`, which covers that and the table's arrays.
"""

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import deflate
import msgspec
import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lit_data.arrays import Array, ListedInteger
from lit_data.datasets.base import Sample
from lit_data.errors import LitDataError
from lit_data.storage.files import Storage
from lit_data.storage.shard_cache import read_range

_HEADER_SIZE = struct.Struct("<Q")
_LARGEST_HEADER = 10**8  # That of safetensors itself.
_TENSOR, _SCALAR, _TUPLE, _LISTED = 1, 2, 3, 4  # MessagePack's extension codes.
_SUM_BYTES = 4
_NUMPY_TYPES = {name: np.dtype(name) for name in ("bool", "int32", "int64", "float32", "float64")}

Stamps = dict[str, int]
"""The stamps of the files and values that a sample was made of, by their roles."""


class TensorTable(NamedTuple):
    """What is known of a file without reading its features.

    Attributes:
        arrays: The table.
        meta: JSON values.
        offsets: Where in the file each of the other tensors begins.
        size: The file's bytes.
    """

    arrays: dict[str, Array]
    meta: dict[str, Any]
    offsets: dict[str, int]
    size: int


def write_table(
    storage: Storage,
    path: str,
    arrays: Mapping[str, Array],
    meta: Mapping[str, Any],
    others: Mapping[str, Tensor],
) -> None:
    """Write a file that is whole or absent."""
    arrays = {name: np.require(array, requirements=["C", "W"]) for name, array in arrays.items()}
    text = json.dumps({"table": {name: a.dtype.str for name, a in arrays.items()}, **meta})
    metadata = {"lit_data": text, "crc32": _checksum(text, arrays)}
    tensors = {name: torch.from_numpy(array) for name, array in arrays.items()}
    storage.write(path, safetensors.torch.save({**tensors, **others}, metadata))


def read_table(storage: Storage, path: str) -> TensorTable:
    """Read a file's table, and check that and the file's length."""
    size = storage.info(path)["size"]
    try:
        (length,) = _HEADER_SIZE.unpack(read_range(storage, path, 0, _HEADER_SIZE.size))
        start = _HEADER_SIZE.size + min(length, _LARGEST_HEADER)
        header = json.loads(read_range(storage, path, _HEADER_SIZE.size, start))
        metadata = header.pop("__metadata__")
        spans = {name: [start + at for at in own["data_offsets"]] for name, own in header.items()}
        if size != (written := max(stop for _, stop in spans.values())):
            raise damaged(path, f"it has {size:,} of {written:,} bytes")
        meta = json.loads(metadata["lit_data"])
        arrays = {
            name: _read_array(storage, path, range(*spans.pop(name)), dtype).reshape(
                header[name]["shape"]
            )
            for name, dtype in meta.pop("table").items()
        }
        if metadata["crc32"] != _checksum(metadata["lit_data"], arrays):
            raise damaged(path, "its table has the wrong checksum")
    except (OSError, ValueError, KeyError, TypeError, struct.error) as error:
        raise damaged(path, f"{type(error).__name__}: {error}") from error
    return TensorTable(arrays, meta, {name: span[0] for name, span in spans.items()}, size)


def damaged(path: str, cause: str) -> LitDataError:
    """Return the error for a file of a store that is not as it was written."""
    return LitDataError(
        f"{path} is damaged ({cause}). Copy it again; or remove it and run the sweep again, which "
        "encodes only what the other files lack."
    )


def _read_array(storage: Storage, path: str, span: range, dtype: str) -> Array:
    return np.frombuffer(read_range(storage, path, span.start, span.stop) if span else b"", dtype)


def _checksum(text: str, arrays: Mapping[str, Array]) -> str:
    checksum = zlib.crc32(text.encode())
    for array in arrays.values():
        checksum = zlib.crc32(array.reshape(-1).data, checksum)
    return f"{checksum:08x}"


class FeatureSlice(msgspec.Struct, array_like=True, gc=False):
    """One sample's bytes within a feature's flat tensor."""

    start: int
    size: int
    shape: list[int]
    checksum: int


class StoredRow(msgspec.Struct, array_like=True, gc=False):
    """One variant of one sample, which is stored as a CRC-32 and then MessagePack.

    Attributes:
        key: What `keys_of` gave the sample.
        variant: Which draw of it this is.
        sample_id: In UTF-8.
        fields: What `encode_fields` made of the sample.
        pieces: Its features, by name.
        stamps: Those of what it was made of. Format 1 has none.
        signature: That of what the model was given. Format 1 has none.
    """

    key: int
    variant: int
    sample_id: bytes
    fields: bytes
    pieces: dict[str, FeatureSlice]
    stamps: Stamps = {}
    signature: bytes = b""

    def encode(self) -> bytes:
        """Return the stored form."""
        content = msgspec.msgpack.encode(self)
        return _sum_of(content) + content

    @staticmethod
    def decode(stored: bytes) -> "StoredRow":
        """Read the stored form, or raise `ValueError`."""
        if _sum_of(content := stored[_SUM_BYTES:]) != stored[:_SUM_BYTES]:
            raise ValueError("a row has the wrong checksum")
        return _ROW_DECODER.decode(content)


def encode_fields(fields: Sample | list[Any]) -> bytes:
    """Encode fields so that they are collated as before, or raise `TypeError`."""
    return msgspec.msgpack.encode(_tagged(fields))


def decode_fields(content: bytes | memoryview) -> Any:
    """Read what `encode_fields` wrote."""
    return _FIELD_DECODER.decode(content)


def dtype_name(tensor: Tensor) -> str:
    """Return a name such as `bfloat16`."""
    return str(tensor.dtype).removeprefix("torch.")


def bytes_of(tensor: Tensor) -> bytes:
    """Return a tensor's values, of any type and from any device."""
    if tensor.is_floating_point() and tensor.itemsize <= 2:  # NumPy lacks most of those types.
        tensor = tensor.detach().view(torch.int16 if tensor.itemsize == 2 else torch.uint8)
    return tensor.numpy(force=True).tobytes()


def is_finite(tensor: Tensor) -> bool:
    """Tell whether a tensor is free of infinities and NaN."""
    if not tensor.is_floating_point():
        return True
    return bool((tensor.float() if tensor.itemsize == 1 else tensor).isfinite().all())


def tensor_of(dtype: str, shape: list[int], content: bytearray | memoryview) -> Tensor:
    """Undo `bytes_of`, without a copy."""
    if not len(content):
        return torch.empty(shape, dtype=getattr(torch, dtype))
    return torch.frombuffer(content, dtype=getattr(torch, dtype)).view(shape)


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
        dtype, shape, values = parts
        if dtype in _NUMPY_TYPES:  # An array is made in a third of the time.
            return np.ndarray(shape, _NUMPY_TYPES[dtype], bytearray(values))
        return tensor_of(dtype, shape, bytearray(values))
    if code == _LISTED:
        return ListedInteger(*parts)
    return np.dtype(parts[0]).type(parts[1]) if code == _SCALAR else tuple(parts)


def _sum_of(content: bytes) -> bytes:
    return int(deflate.crc32(content)).to_bytes(_SUM_BYTES, "little")


_ROW_DECODER = msgspec.msgpack.Decoder(StoredRow)
_FIELD_DECODER: msgspec.msgpack.Decoder[Any] = msgspec.msgpack.Decoder(ext_hook=_untagged)
