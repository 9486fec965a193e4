"""Reading named arrays from an HDF5 file."""

import os
from contextlib import suppress
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import BadSampleError, LitDataError
from lit_data.readers.storage import Storage, is_remote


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
            return set(file)

    def read(self, name: str) -> Array:
        """Read one array whole, in its stored type."""
        if os.getpid() not in self._files:
            self._files[os.getpid()] = self._open()
        source = f"{self.path}:{name}"
        try:
            array = np.asarray(self._files[os.getpid()][name][()])
        except (KeyError, OSError, TypeError) as error:
            raise BadSampleError(source, "unreadable HDF5 entry", str(error)) from error
        if array.dtype.kind not in "biuf":
            raise BadSampleError(source, "unreadable HDF5 entry", f"it holds {array.dtype}")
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
        except OSError as error:
            raise LitDataError(f"Cannot open {self.path} as HDF5: {error}") from error
