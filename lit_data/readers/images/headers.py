"""Measuring a picture without decoding it."""

from collections.abc import Iterator, Sequence
from concurrent.futures import Executor
from contextlib import suppress
from functools import partial

from PIL import ExifTags

from lit_data.arrays import Size
from lit_data.errors import BadSampleError
from lit_data.readers.images.decode import open_image
from lit_data.readers.images.orientation import SIDEWAYS
from lit_data.storage.files import Storage, read_range

_HEAD_BYTES = 2**16


def picture_sizes(
    storage: Storage, paths: Sequence[str], pool: Executor, *, upright: bool
) -> Iterator[Size | None]:
    """Yield each picture's height and width, as stored or `upright`, or None if it is bad.

    The pool only fetches, because `open_image` changes a setting of Pillow's that threads share.
    """
    for path, head in zip(paths, pool.map(partial(_head_of, storage), paths), strict=True):
        size = None
        with suppress(BadSampleError):
            size = _measure(head, path, storage.max_pixels, upright)
        if size is None and len(head) == _HEAD_BYTES:  # Metadata or the format may need more.
            with suppress(BadSampleError):
                size = _measure(storage.read_sample(path), path, storage.max_pixels, upright)
        yield size


def _head_of(storage: Storage, path: str) -> bytes:
    try:
        return read_range(storage, path, 0, _HEAD_BYTES)
    except (OSError, ValueError):  # ValueError: a NUL in the name.
        return b""


def _measure(data: bytes, path: str, max_pixels: int, upright: bool) -> Size:
    with open_image(data, path, max_pixels) as picture:
        height, width = picture.height, picture.width
        # Without this test Pillow would decode a whole PNG to look for the tags.
        if upright and "exif" in picture.info:
            with suppress(Exception):  # As in decoding, damaged metadata is ignored.
                if picture.getexif().get(ExifTags.Base.Orientation) in SIDEWAYS:
                    return width, height
        return height, width
