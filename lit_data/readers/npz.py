"""Reading NumPy's `.npz` archives. Nothing is ever unpickled."""

import io
import zipfile
from collections.abc import Sequence

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import BadSampleError
from lit_data.storage.files import Storage

_NUMPYS_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


def read_npz(storage: Storage, path: str, names: Sequence[str] | None = None) -> dict[str, Array]:
    """Return the named numeric arrays of an archive, or all of them, in their stored types."""
    blob = storage.read_sample(path)
    try:
        with np.lib.npyio.NpzFile(io.BytesIO(blob.data), allow_pickle=False) as archive:
            entries, present = archive.zip.infolist() if archive.zip else [], archive.files
            storage.check_member_size(sum(entry.file_size for entry in entries), path)
            # With the other methods `zipfile` does not stop at the declared size.
            if any(entry.compress_type not in _NUMPYS_METHODS for entry in entries):
                raise blob.fault("damaged npz file", "NumPy did not compress it; save it again")
            arrays = {n: np.asarray(archive[n]) for n in names or present if n in present}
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
