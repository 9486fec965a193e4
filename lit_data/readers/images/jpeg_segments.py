"""Stepping through a JPEG's header."""

import re
from collections.abc import Iterator

JPEG_START, JPEG_PIXELS, JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"

_MARKER = re.compile(rb"\xff[\xc0-\xcf\xda-\xfe]")  # Those that a length follows.


def has_exif(data: bytes) -> bool:
    """Tell whether a JPEG has an EXIF segment."""
    return any(data.startswith(b"Exif\0", segment.start + 4) for segment in _segments(data))


def without_stray_bytes(data: bytes) -> bytes:
    """Drop what lies between the segments of a JPEG's header."""
    return b"".join([JPEG_START, *(data[segment] for segment in _segments(data))])


def _segments(data: bytes) -> Iterator[slice]:
    """Yield each segment of the header, and last all that follows it."""
    stop = len(JPEG_START)
    while marker := _MARKER.search(data, stop):
        length = int.from_bytes(data[marker.end() : marker.end() + 2], "big")
        stop = len(data) if marker[0] == JPEG_PIXELS else marker.end() + length
        yield slice(marker.start(), stop)
