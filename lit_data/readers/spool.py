"""Collecting more bytes for an index than should be held in memory."""

import io
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO

import numpy as np

from lit_data.arrays import Array
from lit_data.readers.packed import starts_of


class Spool:
    """A ragged column of bytes that grows in a nameless file, or failing that in memory.

    Args:
        folder: Where to keep the file. The usual temporary folder may be RAM.
    """

    def __init__(self, folder: Path) -> None:
        self._file: IO[bytes]
        try:
            self._file = tempfile.TemporaryFile(dir=folder, buffering=0)  # noqa: SIM115
        except OSError:  # Nor can the index be kept there, and that is warned of.
            self._file = io.BytesIO()
        self._lengths: list[Array] = [np.empty(0, np.uint32)]

    def extend(self, rows: Sequence[bytes]) -> None:
        """Add some rows."""
        unwritten = memoryview(b"".join(rows))
        while unwritten:
            try:
                unwritten = unwritten[self._file.write(unwritten) :]
            except OSError:
                self._move_to_memory()
        self._lengths.append(np.fromiter(map(len, rows), np.uint32, len(rows)))

    def arrays(self, name: str) -> dict[str, Array]:
        """Return the column in the form that `pack_texts` gives. It outlives `close`."""
        starts = starts_of(np.concatenate(self._lengths))
        content: Array
        if isinstance(self._file, io.BytesIO):
            content = np.frombuffer(self._file.getvalue(), np.uint8)
        else:
            content = np.memmap(self._file, np.uint8, "r") if starts[-1] else np.empty(0, np.uint8)
        return {name: content, f"{name}.starts": starts}

    def close(self) -> None:
        """Close the file."""
        self._file.close()

    def _move_to_memory(self) -> None:
        with self._file as file:
            file.seek(0)
            self._file = io.BytesIO(file.read())
        self._file.seek(0, io.SEEK_END)
