"""Reading named arrays from HDF5 files and NumPy's `.npz` archives. Nothing is unpickled."""

import io
import os
import zipfile
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import BadSampleError, LitDataError
from lit_data.storage.files import Storage, is_remote

# h5py maps HDF5's errors onto these, and RuntimeError is its default.
_H5PY_ERRORS = (KeyError, OSError, RuntimeError, TypeError, ValueError)

_NUMPYS_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)


class Hdf5Arrays:
    """The top-level arrays of an HDF5 file, which each process opens for itself."""

    def __init__(self, storage: Storage, path: str) -> None:
        self.storage = storage
        self.path = path
        self._files: dict[int, Any] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Hdf5Arrays, (self.storage, self.path)

    def names(self) -> set[str]:
        """List the arrays, leaving no handle open for a forked worker to inherit."""
        with self._open() as file:
            try:
                return set(file)
            except _H5PY_ERRORS as error:
                raise self._unreadable(error) from error

    def read(self, name: str) -> Array:
        """Read one array whole, in its stored type."""
        if os.getpid() not in self._files:
            self._files[os.getpid()] = self._open()
        where = f"{self.path}:{name}"
        try:
            entry = self._files[os.getpid()][name]
            if fault := _fault_of(entry):
                raise BadSampleError(where, "unreadable HDF5 entry", fault)
            self.storage.check_member_size(entry.nbytes, where)
            array = np.asarray(entry[()])
        except _H5PY_ERRORS as error:
            raise BadSampleError(where, "unreadable HDF5 entry", str(error)) from error
        return array.astype(array.dtype.newbyteorder("="), copy=False)

    def _open(self) -> Any:
        import h5py  # Slow to import, and few runs need it.

        try:
            if is_remote(self.path):
                return h5py.File(self.storage.open(self.path), "r")
            with suppress(OSError):
                return h5py.File(self.path, "r")
            # Some network file systems cannot lock.
            return h5py.File(self.path, "r", locking=False)
        except _H5PY_ERRORS as error:
            raise self._unreadable(error) from error

    def _unreadable(self, error: Exception) -> LitDataError:
        return LitDataError(
            f"Cannot open {self.path} as HDF5: {error}. Check the path, and that the program that "
            "wrote it has closed it."
        )


def _fault_of(entry: Any) -> str | None:
    if getattr(entry, "shape", None) is None:  # A group, a named type or `h5py.Empty`.
        return "it is not an array"
    if entry.dtype.kind not in "biuf":
        return f"it holds {entry.dtype}"
    # HDF5 would give the fill value, as after a writer that was stopped.
    if entry.size and not entry.is_virtual and not entry.id.get_storage_size():
        return "it was created but never written"
    return None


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
