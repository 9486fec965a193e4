"""Turning pictures and video frames upright."""

import cv2

from lit_data.arrays import Array
from lit_data.readers.images.jpeg_segments import JPEG_START, has_exif

SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""

# By EXIF orientation, after any transposing: whether rows and whether columns are reversed.
_REVERSED = {
    2: (False, True),
    3: (True, True),
    4: (True, False),
    6: (False, True),
    7: (True, True),
    8: (True, False),
}
_FLIP_CODES = {(True, False): 0, (False, True): 1, (True, True): -1}
_PNG_START = b"\x89PNG"
_PNG_METADATA = (b"eXIf", b"exif", b"XML:com.adobe.xmp")  # A chunk, and the keys of text chunks.


def turned(pixels: Array, transpose: bool, reverse_rows: bool, reverse_columns: bool) -> Array:
    """Transpose an RGB picture, then reverse it, several times as fast as NumPy would."""
    if transpose:
        pixels = cv2.transpose(pixels)
    code = _FLIP_CODES.get((reverse_rows, reverse_columns))
    return pixels if code is None else cv2.flip(pixels, code)


def turned_upright(pixels: Array, orientation: int) -> Array:
    """Apply an EXIF orientation. An unknown one changes nothing."""
    return turned(pixels, orientation in SIDEWAYS, *_REVERSED.get(orientation, (False, False)))


def lacks_orientation(data: bytes) -> bool:
    """Tell cheaply that a JPEG or a PNG has no EXIF, where that is certain."""
    if data.startswith(_PNG_START):  # Pillow would decode all of it to look.
        return not any(name in data for name in _PNG_METADATA)
    return data.startswith(JPEG_START) and not has_exif(data)
