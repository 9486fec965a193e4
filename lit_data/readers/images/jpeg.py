"""A fast path for the commonest JPEGs, which also tells those that are cut."""

import simplejpeg

from lit_data.arrays import Array, Size
from lit_data.storage.files import Blob

JPEG_START = b"\xff\xd8"

_PIXELS, _METADATA = 0xDA, 0xE1  # The second marker is that of both EXIF and XMP.
_PROFILE, _PROFILE_NAME = 0xE2, b"ICC_PROFILE\0"
_SIGNS_OF_A_CUT = ("premature end", "instead of rst")  # In libjpeg's messages.


def plain_jpeg_size(blob: Blob) -> Size | None:
    """Measure a JPEG that simplejpeg can decode, or return None."""
    if not blob.data.startswith(JPEG_START):
        return None
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(blob.data)
    except (ValueError, KeyError):  # KeyError: a subsampling that it has no name for.
        return None
    blob.check_pixel_count(height, width)
    return None if colorspace in ("CMYK", "YCCK") else (height, width)  # Pillow knows their inks.


def decode_jpeg(blob: Blob, size: Size, reduction: int = 1) -> Array | None:
    """Give Pillow's pixels a third faster, or None for a file that needs Pillow."""
    height, width = (-(-side // reduction) if reduction > 1 else 0 for side in size)
    try:
        image: Array = simplejpeg.decode_jpeg(blob.data, min_height=height, min_width=width)
    except ValueError as error:
        if any(sign in str(error).lower() for sign in _SIGNS_OF_A_CUT):
            raise blob.fault("damaged image", "the JPEG is truncated") from error
        return None
    return image


def lacks_jpeg_metadata(data: bytes) -> bool:
    """Tell whether a file is a JPEG whose header is sound, and has neither EXIF nor XMP."""
    return _segments(data, _METADATA) == []


def jpeg_profile(data: bytes) -> bytes | None:
    """Return a JPEG's colour profile, which may be empty, or None if its header is not sound."""
    if (segments := _segments(data, _PROFILE)) is None:
        return None
    parts = sorted(
        each[len(_PROFILE_NAME) :] for each in segments if each.startswith(_PROFILE_NAME)
    )
    return b"".join(part[2:] for part in parts)  # Each starts with its number and their count.


def _segments(data: bytes, marker: int) -> list[bytes] | None:
    """Return the contents of a header's segments of one kind, or None for any other file."""
    offset = len(JPEG_START) if data.startswith(JPEG_START) else len(data)
    found: list[bytes] = []
    while offset + 4 <= len(data) and data[offset] == 0xFF:
        if data[offset + 1] == _PIXELS:
            return found
        end = offset + 2 + int.from_bytes(data[offset + 2 : offset + 4])
        if data[offset + 1] == marker:
            found.append(data[offset + 4 : end])
        offset = end
    return None
