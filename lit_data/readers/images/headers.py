"""Measuring an image without decoding it."""

from collections.abc import Sequence
from concurrent.futures import Executor
from contextlib import suppress

from lit_data.arrays import Size
from lit_data.errors import BadSampleError
from lit_data.readers.images.decode import measure_image
from lit_data.readers.images.orientation import may_turn_png
from lit_data.readers.images.pillow import pillow_settings
from lit_data.readers.images.png import PNG_SIGNATURE
from lit_data.storage.files import Blob, Storage
from lit_data.storage.ranges import read_range

_HEAD_BYTES = 2**16
_TAIL_BYTES = 2**17  # More than a chunk of pixels, as most programs write them.


def measure_image_file(storage: Storage, path: str, *, upright: bool) -> Size:
    """Return an image's height and width, as stored or `upright`, or raise `BadSampleError`."""
    with suppress(BadSampleError, OSError, ValueError):  # ValueError: a NUL in the name.
        head = read_range(storage, path, 0, _HEAD_BYTES)
        if not _may_hide_a_turn(storage, path, head):
            return measure_image(storage.blob(head, path), upright=upright)
    # Metadata or the format may need more. Otherwise this says what is wrong.
    return measure_image(storage.read_sample(path), upright=upright)


def read_header(storage: Storage, path: str) -> Blob:
    """Return enough of an image file to tell its size and orientation, in nearly all cases."""
    with suppress(OSError, ValueError):
        return storage.blob(read_range(storage, path, 0, 2 * _HEAD_BYTES), path)
    return storage.read_sample(path)  # This says what is wrong.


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


def _may_hide_a_turn(storage: Storage, path: str, head: bytes) -> bool:
    """Tell whether a file is a PNG that has to be read whole. Metadata may follow its pixels."""
    if len(head) < _HEAD_BYTES or not head.startswith(PNG_SIGNATURE):
        return False
    if may_turn_png(head) or (size := storage.info(path)["size"]) is None:
        return True
    tail = read_range(storage, path, max(0, size - _TAIL_BYTES), size)
    return may_turn_png(tail) or b"IDAT" not in tail
