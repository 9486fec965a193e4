"""Reading parts of a file, of which a server is asked for little more."""

import io
from typing import IO, Any

from lit_data.storage.files import Storage, is_remote, open_local
from lit_data.storage.remote import RangesIgnoredError, with_retries
from lit_data.storage.shard_cache import ShardCache

_RANGE_SIZE = 2**16


def read_range(storage: Storage, path: str, start: int, stop: int) -> bytes:
    """Read the bytes from `start` up to `stop`, or up to the end of a shorter file.

    Raises:
        OSError: If the file is missing or cannot be read.
    """
    if not is_remote(path):
        return read_at(io.BufferedReader(open_local(path)[0]), start, stop)
    try:
        return storage.request(path, range(start, stop))
    except RangesIgnoredError:
        if not start:  # An image's header, which is not worth a place in the cache.
            return storage.request(path)[:stop]
        return read_at(ShardCache(storage, inflate=False).open(path), start, stop)


def read_at(file: IO[bytes], start: int, stop: int) -> bytes:
    """Read a part of an open file, and close it."""
    with file:
        file.seek(start)
        return file.read(stop - start)


def open_in_ranges(storage: Storage, path: str) -> IO[bytes]:
    """Open a file of which only parts are read."""
    if not is_remote(path):
        return storage.open(path)
    if (size := storage.info(path)["size"]) is None:
        return io.BytesIO(storage.read(path))
    return io.BufferedReader(_RangeFile(storage, path, size), _RANGE_SIZE)


class RetriedReads(io.RawIOBase):
    """An open remote file. It outlasts a dropped connection, and an outage is a `LitDataError`."""

    def __init__(self, file: Any, url: str) -> None:
        self.file = file
        self.url = url

    def readable(self) -> bool:
        """Say yes, as `io.BufferedReader` asks."""
        return True

    def readinto(self, buffer: Any) -> int:
        """Fill a buffer from the current position."""
        return int(with_retries(self.url, lambda: self.file.readinto(buffer)))

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        """Move to a position, and return it."""
        return int(self.file.seek(offset, whence))


class _RangeFile(io.RawIOBase):
    """A remote file, of which each read is one request."""

    def __init__(self, storage: Storage, url: str, size: int) -> None:
        self._storage, self._url, self._size = storage, url, size
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        start, stop = self._position, min(self._position + len(buffer), self._size)
        data = read_range(self._storage, self._url, start, stop) if start < stop else b""
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)
