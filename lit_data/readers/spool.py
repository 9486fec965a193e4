"""Collecting more bytes for an index than should be held in memory."""

import os
import tempfile
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from lit_data.arrays import Array
from lit_data.readers.packed import starts_of


class Spool:
    """A ragged column of bytes that grows in a nameless file.

    Args:
        folder: Where to keep the file, if it is writable. The usual temporary folder may be RAM.
    """

    def __init__(self, folder: Path) -> None:
        writable = folder.is_dir() and os.access(folder, os.W_OK)
        self._file = tempfile.TemporaryFile(dir=folder if writable else None)  # noqa: SIM115
        self._lengths: list[Array] = [np.empty(0, np.uint32)]

    def extend(self, rows: Sequence[bytes]) -> None:
        """Add some rows."""
        self._file.write(b"".join(rows))
        self._lengths.append(np.fromiter(map(len, rows), np.uint32, len(rows)))

    def arrays(self, name: str) -> dict[str, Array]:
        """Return the column in the form that `pack_texts` gives. It outlives `close`."""
        self._file.flush()
        starts = starts_of(np.concatenate(self._lengths))
        content = np.memmap(self._file, np.uint8, "r") if starts[-1] else np.empty(0, np.uint8)
        return {name: content, f"{name}.starts": starts}

    def close(self) -> None:
        """Close the file."""
        self._file.close()
