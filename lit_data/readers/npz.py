"""Decoding NumPy's `.npz` archives. Nothing is ever unpickled."""

import io
import zipfile
from collections.abc import Sequence

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import BadSampleError
from lit_data.readers.limits import check_member_size
from lit_data.storage.files import Blob

_NUMPYS_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def decode_npz(blob: Blob, max_size: int, names: Sequence[str] | None = None) -> dict[str, Array]:
    """Return the named numeric arrays of an archive, or all of them, in their stored types."""
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(blob.data), allow_pickle=False) as archive:
            _check_entries(archive.zip, blob, max_size)
            present = archive.files
            arrays = {
                name: np.asarray(archive[name]) for name in names or present if name in present
            }
    except BadSampleError:
        raise
    except Exception as error:  # zipfile, zlib and NumPy's header parser each have their own.
        raise blob.fault("damaged npz file", str(error)) from error
    for name in names or present:
        if name not in arrays:
            raise blob.fault("missing array", f"it has {present}, but no `{name}`")
        if arrays[name].dtype.kind not in "biuf":
            raise blob.fault("damaged npz file", f"`{name}` is {arrays[name].dtype}")
    return {name: a.astype(a.dtype.newbyteorder("="), copy=False) for name, a in arrays.items()}


def _check_entries(archive: zipfile.ZipFile | None, blob: Blob, max_size: int) -> None:
    entries = archive.infolist() if archive else []
    check_member_size(sum(entry.file_size for entry in entries), blob.name, max_size)
    # With the other methods `zipfile` does not stop at the declared size.
    if any(entry.compress_type not in _NUMPYS_METHODS for entry in entries):
        raise blob.fault("damaged npz file", "NumPy did not compress it; save it again")
