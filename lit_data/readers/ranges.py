"""Reading part of a sample's file."""

from pathlib import Path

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
