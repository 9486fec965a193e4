"""Reading a cached copy so that damage on the disk never passes for the user's data.

A copy has a file of sums beside it: its size (8 bytes), then a CRC-32 of each block (4 bytes). A
read checks only the blocks that it touches, so opening a shard of any size costs the same.
"""

import io
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import deflate

from lit_data.errors import LitDataError

_BLOCK_SIZE = 2**14
_SIZE_BYTES, _SUM_BYTES = 8, 4


class DamageError(LitDataError):
    """A copy no longer holds what was written."""

    def __str__(self) -> str:
        return f"The cached file {self.args[0]} is damaged. Check the disk, or set `cache_dir`."


def write_sums(path: Path, sums: Path) -> None:
    """Write a file's sums."""
    with path.open("rb") as file, sums.open("wb") as output:
        output.write(_encoded_size(path.stat().st_size))
        output.writelines(map(_sum_of, iter(partial(file.read, _BLOCK_SIZE), b"")))


class CheckedCopy:
    """An open copy with its sums. It stays readable if the files are removed.

    Raises:
        OSError: If either file cannot be opened.
    """

    def __init__(self, path: Path, sums: Path) -> None:
        self._file = io.FileIO(path)
        try:
            self._sums = io.FileIO(sums)
        except OSError:
            self._file.close()
            raise

    def size(self) -> int:
        """Return the copy's length, or raise `DamageError`."""
        size = self._file.seek(0, io.SEEK_END)
        if _read_at(self._sums, 0, _SIZE_BYTES) != _encoded_size(size):
            raise DamageError(self._file.name)
        return size

    def read(self, start: int, stop: int) -> bytes:
        """Return the bytes from `start` up to `stop` or the end, or raise `DamageError`."""
        stop = min(stop, self.size())
        if start >= stop:
            return b""
        first, skipped = divmod(start, _BLOCK_SIZE)
        count = -(-stop // _BLOCK_SIZE) - first
        data = memoryview(_read_at(self._file, first * _BLOCK_SIZE, count * _BLOCK_SIZE))
        found = b"".join(_sum_of(data[n * _BLOCK_SIZE :][:_BLOCK_SIZE]) for n in range(count))
        if found != _read_at(self._sums, _SIZE_BYTES + first * _SUM_BYTES, count * _SUM_BYTES):
            raise DamageError(self._file.name)
        return bytes(data[skipped : skipped + stop - start])

    def is_sound(self) -> bool:
        """Check the whole copy."""
        step = 256 * _BLOCK_SIZE
        try:
            for start in range(0, self.size(), step):
                self.read(start, start + step)
        except DamageError:
            return False
        return True

    def close(self) -> None:
        """Close both files."""
        self._file.close()
        self._sums.close()


class CheckedFile(io.BufferedIOBase):
    """A copy as a binary file. On meeting damage, it goes on in the one `renew` returns."""

    def __init__(self, copy: CheckedCopy, renew: Callable[[], CheckedCopy]) -> None:
        self._copy = copy
        self._renew = renew
        self._position = 0

    def readable(self) -> bool:
        """Say that it can be read."""
        return True

    def seekable(self) -> bool:
        """Say that it can be read anywhere."""
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET, /) -> int:
        """Move to a position."""
        if whence == io.SEEK_END:
            offset += self._renewing(CheckedCopy.size)
        elif whence == io.SEEK_CUR:
            offset += self._position
        if offset < 0:
            raise ValueError(f"negative position {offset}")
        self._position = offset
        return offset

    def read(self, size: int | None = -1, /) -> bytes:
        """Return so many bytes, or all that are left."""
        start = self._position
        stop = self._renewing(CheckedCopy.size) if size is None or size < 0 else start + size
        data: bytes = self._renewing(CheckedCopy.read, start, stop)
        self._position += len(data)
        return data

    read1 = read

    def close(self) -> None:
        """Close the copy."""
        self._copy.close()
        super().close()

    def _renewing(self, method: Callable[..., Any], *arguments: int) -> Any:
        try:
            return method(self._copy, *arguments)
        except DamageError:
            self._copy.close()
        self._copy = self._renew()
        return method(self._copy, *arguments)


def _read_at(file: io.FileIO, start: int, size: int) -> bytes:
    try:
        file.seek(start)
        data = file.read(size)
        while len(data) < size and (more := file.read(size - len(data))):
            data += more  # The system hands over at most 2 GiB at a time.
    except OSError as error:  # A bad sector.
        raise DamageError(file.name) from error
    return data


def _encoded_size(size: int) -> bytes:
    return size.to_bytes(_SIZE_BYTES, "little")


def _sum_of(block: bytes | memoryview) -> bytes:
    """Return zlib's CRC-32, which libdeflate computes several times as fast."""
    return int(deflate.crc32(block)).to_bytes(_SUM_BYTES, "little")
