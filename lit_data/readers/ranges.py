"""Reading part of a file."""

import io
from pathlib import Path
from typing import Any

from lit_data.readers.storage import Storage, is_remote, with_retries


def read_range(storage: Storage, path: str, start: int, stop: int) -> bytes:
    """Read the bytes from `start` up to `stop`, or up to the end of a shorter file.

    Raises:
        OSError: If the file is missing or cannot be read.
    """
    if not is_remote(path):
        with Path(path).open("rb") as file:
            file.seek(start)
            return file.read(stop - start)
    filesystem, inner = storage.filesystem(path)
    data = with_retries(path, lambda: bytes(filesystem.cat_file(inner, start=start, end=stop)))
    # A plain web server ignores the range and sends the whole file.
    return data[start:stop] if len(data) > stop - start else data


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
