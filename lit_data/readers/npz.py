"""Decoding NumPy's `.npz` archives. Nothing is ever unpickled."""

import io
from collections.abc import Sequence

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import BadSampleError


def decode_npz(data: bytes, source: str, names: Sequence[str] | None = None) -> dict[str, Array]:
    """Return the named numeric arrays of an archive, or all of them, in their stored types."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(data), allow_pickle=False) as archive:
            present = archive.files
            arrays = {
                name: np.asarray(archive[name]) for name in names or present if name in present
            }
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own.
        raise BadSampleError(source, "damaged npz file", str(error)) from error
    for name in names or present:
        if name not in arrays:
            raise BadSampleError(source, "missing array", f"it has {present}, but no `{name}`")
        if arrays[name].dtype.kind not in "biuf":
            raise BadSampleError(source, "damaged npz file", f"`{name}` is {arrays[name].dtype}")
    return {name: a.astype(a.dtype.newbyteorder("="), copy=False) for name, a in arrays.items()}
