"""The safetensors files of a store: a table that is read whole, and features that are not.

The metadata has two strings: `lit_data`, which is JSON, and `crc32`, which covers that and the
table's arrays.
"""

import json
import struct
import zlib
from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
import safetensors.torch
import torch
from torch import Tensor

from lit_data.arrays import Array
from lit_data.errors import LitDataError
from lit_data.storage.files import Storage
from lit_data.storage.publishing import publish
from lit_data.storage.ranges import read_range

_HEADER_SIZE = struct.Struct("<Q")
_LARGEST_HEADER = 10**8  # That of safetensors itself.


class Table(NamedTuple):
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
    publish(storage, path, safetensors.torch.save({**tensors, **others}, metadata))


def read_table(storage: Storage, path: str) -> Table:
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
    return Table(arrays, meta, {name: span[0] for name, span in spans.items()}, size)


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
