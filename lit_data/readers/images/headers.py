"""Measuring an image without decoding it."""

from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress

from lit_data.arrays import Size
from lit_data.errors import BadSampleError
from lit_data.readers.images.decode import measure_image, pillow_settings
from lit_data.storage.files import Blob, Storage
from lit_data.storage.ranges import read_range

_HEAD_BYTES = 2**16


def measure_image_file(storage: Storage, path: str, *, upright: bool) -> Size:
    """Return an image's height and width, as stored or `upright`, or raise `BadSampleError`."""
    with suppress(BadSampleError, OSError, ValueError):  # ValueError: a NUL in the name.
        head = read_range(storage, path, 0, _HEAD_BYTES)
        return measure_image(Blob(head, path, storage.max_pixels), upright=upright)
    # Metadata or the format may need more. Otherwise this says what is wrong.
    return measure_image(storage.read_sample(path), upright=upright)


def image_sizes(
    storage: Storage, paths: Sequence[str], pool: Executor, *, upright: bool
) -> list[Size | None]:
    """Return each image's height and width, as stored or `upright`, or None if it is bad."""

    def size_or_none(path: str) -> Size | None:
        with suppress(BadSampleError):
            return measure_image_file(storage, path, upright=upright)
        return None

    with pillow_settings(storage.max_pixels):
        return list(pool.map(size_or_none, paths))
