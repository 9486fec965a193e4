"""Measuring an image without decoding it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial

from lit_data.arrays import Size
from lit_data.errors import BadSampleError
from lit_data.readers.images.decode import measure_image
from lit_data.storage.files import Blob, Storage, read_range

_HEAD_BYTES = 2**16


def image_sizes(
    storage: Storage, paths: Sequence[str], pool: Executor, *, upright: bool
) -> Iterator[Size | None]:
    """Yield each image's height and width, as stored or `upright`, or None if it is bad.

    The pool only fetches, because `open_image` changes a setting of Pillow's that threads share.
    """
    for path, head in zip(paths, pool.map(partial(_head_of, storage), paths), strict=True):
        size = None
        with suppress(BadSampleError):
            size = measure_image(Blob(head, path, storage.max_pixels), upright=upright)
        if size is None and len(head) == _HEAD_BYTES:  # Metadata or the format may need more.
            with suppress(BadSampleError):
                size = measure_image(storage.read_sample(path), upright=upright)
        yield size


def _head_of(storage: Storage, path: str) -> bytes:
    try:
        return read_range(storage, path, 0, _HEAD_BYTES)
    except (OSError, ValueError):  # ValueError: a NUL in the name.
        return b""
