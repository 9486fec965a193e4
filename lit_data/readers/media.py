"""What holds for images and videos alike: their names, their caption files and their headers."""

import io
import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Literal, NamedTuple

from lit_data.arrays import Size
from lit_data.errors import BadSampleError, NoDataError
from lit_data.parallel import thread_map
from lit_data.readers.images.decode import (
    IMAGE_EXTENSIONS,
    SIDEWAYS,
    may_hold_png_orientation,
    measure_image,
    open_image,
    orientation_to_apply,
    pillow_settings,
)
from lit_data.readers.images.png import PNG_SIGNATURE
from lit_data.readers.video.clips import VIDEO_EXTENSIONS, measure_video
from lit_data.storage.files import Blob, Storage, Unread, is_remote
from lit_data.storage.shard_cache import open_in_ranges, read_range

MediaKind = Literal["images", "videos"]

KIND_OF_EXTENSION: dict[str, MediaKind] = dict.fromkeys(IMAGE_EXTENSIONS, "images")
KIND_OF_EXTENSION |= dict.fromkeys(VIDEO_EXTENSIONS, "videos")
ANIMATION_EXTENSIONS = frozenset({"gif", "webp", "avif"})
"""Image extensions that are also accepted as videos, where a table asks for videos."""

HEADER_THREADS = 16  # On a network file system, most of the time is spent waiting.
_STARTS_AS_IMAGE = re.compile(
    rb"\xff\xd8|\x89PNG|BM|II\*|MM\0\*|GIF8|P[1-6]\s|RIFF....WEBP|....(ftypavif|jP  )", re.DOTALL
)
_HEAD_BYTES = 2**16
_TAIL_BYTES = 2**17  # More than a chunk of pixels, as most programs write them.


class Measures(NamedTuple):
    """An upright image's size, and for a video also its `Timeline.tick_count` and `rate`."""

    height: int
    width: int
    frame_count: int = 1
    rate: float = 0.0


def extension_of(name: str) -> str:
    """Return what follows a file name's last dot, in lower case."""
    _, dot, extension = name.rpartition(".")
    return extension.lower() if dot and "/" not in extension else ""


def media_kind(name: str) -> MediaKind | None:
    """Tell by its name whether a file is an image or a video."""
    return KIND_OF_EXTENSION.get(extension_of(name))


def is_still(blob: Blob) -> bool:
    """Tell an image from a video or an animation, by its content."""
    if media_kind(blob.name) == "videos" or not _STARTS_AS_IMAGE.match(blob.read(0, 12)):
        return False
    with open_image(blob) as image:
        return image.format == "MPO" or not getattr(image, "is_animated", False)


def measure(blob: Blob, kind: MediaKind) -> Measures:
    """Measure a file from its header, or raise `BadSampleError`."""
    if kind == "images":
        return Measures(*measure_image(blob, upright=True))
    _, shown, timeline = measure_video(blob)
    return Measures(*shown, timeline.tick_count, timeline.rate)


def measure_file(storage: Storage, path: str, kind: MediaKind) -> Measures:
    """Do as `measure` does, and read no more of the file than that takes."""
    if kind == "images":
        return Measures(*measure_image_file(storage, path, upright=True))
    try:
        with open_in_ranges(storage, path) as file:

            def read(start: int, stop: int) -> bytes:
                file.seek(start)
                return file.read(stop - start)

            return measure(storage.blob(Unread(file.seek(0, io.SEEK_END), "", read), path), kind)
    except NoDataError:
        return measure(storage.read_sample(path), kind)  # This says what is wrong.


def stored_and_shown_size(blob: Blob, kind: MediaKind) -> tuple[Size, Size]:
    """Measure a file before and after its metadata rotates or stretches it."""
    if kind == "videos":
        return measure_video(blob)[:2]
    shown = measure_image(blob, upright=True)
    return shown[::-1] if orientation_to_apply(blob, upright=True) in SIDEWAYS else shown, shown


def measure_image_file(storage: Storage, path: str, *, upright: bool) -> Size:
    """Return an image's height and width, as stored or `upright`, or raise `BadSampleError`."""
    with suppress(BadSampleError, OSError, ValueError):  # ValueError: a NUL in the name.
        head = read_range(storage, path, 0, _HEAD_BYTES)
        if not _may_hide_an_orientation(storage, path, head):
            return measure_image(storage.blob(head, path), upright=upright)
    # Metadata or the format may need more. Otherwise this says what is wrong.
    return measure_image(storage.read_sample(path), upright=upright)


def read_header(storage: Storage, path: str) -> Blob:
    """Return enough of an image file to tell its size and orientation, in nearly all cases."""
    with suppress(OSError, ValueError):
        return storage.blob(read_range(storage, path, 0, 2 * _HEAD_BYTES), path)
    return storage.read_sample(path)  # This says what is wrong.


def image_sizes(storage: Storage, paths: Sequence[str], *, upright: bool) -> list[Size | None]:
    """Return each image's height and width, as stored or `upright`, or None if it is bad."""

    def size_or_none(path: str) -> Size | None:
        with suppress(BadSampleError):
            return measure_image_file(storage, path, upright=upright)
        return None

    with pillow_settings(storage.max_pixels):
        is_slow = any(map(is_remote, paths)) or None
        return list(thread_map(size_or_none, paths, HEADER_THREADS, when=is_slow))


def _may_hide_an_orientation(storage: Storage, path: str, head: bytes) -> bool:
    """Tell whether a file is a PNG that has to be read whole. Metadata may follow its pixels."""
    if len(head) < _HEAD_BYTES or not head.startswith(PNG_SIGNATURE):
        return False
    if may_hold_png_orientation(head) or (size := storage.info(path)["size"]) is None:
        return True
    tail = read_range(storage, path, max(0, size - _TAIL_BYTES), size)
    return may_hold_png_orientation(tail) or b"IDAT" not in tail
