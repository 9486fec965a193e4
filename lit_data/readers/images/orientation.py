"""Which way up an image is, by its EXIF or XMP metadata and the user's `orientation`."""

import math
from collections.abc import Callable

import cv2
from PIL import ExifTags

from lit_data.ambiguities import note_ambiguity
from lit_data.arrays import Array, Size
from lit_data.errors import BadSampleError
from lit_data.readers.images.jpeg import lacks_jpeg_metadata
from lit_data.readers.images.pillow import open_image
from lit_data.readers.images.png import PNG_SIGNATURE, all_but_pixels
from lit_data.storage.files import Blob

Fits = Callable[[Size], bool]
"""Tells whether a size agrees with an image's annotation."""

SIDEWAYS = (5, 6, 7, 8)
"""The EXIF orientations that swap height and width."""

# By EXIF orientation, after any transposing: whether rows and whether columns are reversed.
_REVERSED = {
    2: (False, True),
    3: (True, True),
    4: (True, False),
    5: (False, False),
    6: (False, True),
    7: (True, True),
    8: (True, False),
}
_FLIP_CODES = {(True, False): 0, (False, True): 1, (True, True): -1}
_PNG_METADATA = (b"eXIf", b"exif", b"XML:com.adobe.xmp")  # A chunk, and the keys of text chunks.


def turn_for(blob: Blob, upright: bool) -> int:
    """Return the EXIF orientation to apply. `upright` is the recipe's wish, and the user's wins."""
    choice = blob.decoding.orientation
    return orientation_of(blob) if choice == "upright" or (upright and choice == "auto") else 1


def turn_under_annotations(blob: Blob, stored: Size, fits: Fits) -> int:
    """Return the EXIF orientation to apply to an image that boxes or masks go with.

    Tools differ in which pixels those refer to. Only a size that fits the upright ones alone tells.
    """
    if blob.decoding.orientation != "auto":
        return turn_for(blob, upright=False)
    orientation = orientation_of(blob)
    if orientation in SIDEWAYS and not fits(stored) and fits(stored[::-1]):
        return orientation
    if orientation != 1 and fits(stored):
        advice = (
            "Boxes and masks may have been drawn on it either way up, and it is read as stored. "
            'Look at it with `plot`, and set `LoaderOptions(orientation="upright")` or `"stored"`.'
        )
        note_ambiguity(blob.name, "turned by its metadata", advice)
    return 1


def require_upright_bucket(
    blob: Blob, shown: Size, ratios: tuple[float, float], stored: Size | None = None
) -> None:
    """Refuse a file whose bucket was chosen by its shape before it is rotated or stretched.

    Args:
        blob: The file.
        shown: Its upright height and width.
        ratios: The height / width that was recorded for it, and that of its bucket.
        stored: A video's size before that. An image's follows from its metadata.
    """
    is_wrong = all(was_misrecorded(ratio, stored or shown[::-1], shown) for ratio in ratios)
    if is_wrong and (stored or turn_for(blob, upright=True) in SIDEWAYS):
        remedy = '`LoaderOptions(orientation="upright")` measures every file in place of its table'
        raise blob.fault("size recorded before its rotation", remedy)


def was_misrecorded(ratio: float, stored: Size, shown: Size) -> bool:
    """Tell whether a height / width is nearer to a file's stored shape than to its shown one."""
    to_stored, to_shown = (
        abs(math.log(ratio * width / height)) for height, width in (stored, shown)
    )
    return to_stored < to_shown and not math.isclose(to_stored, to_shown)


def orientation_of(blob: Blob) -> int:
    """Return a file's EXIF orientation, which is 1 if it has none."""
    if _lacks_metadata(blob):
        return 1
    try:
        with open_image(blob) as image:
            if image.format == "TIFF":  # Pillow has turned it already.
                return 1
            orientation = image.getexif().get(ExifTags.Base.Orientation)
            return int(orientation) if orientation in _REVERSED else 1
    except BadSampleError:  # Damaged metadata does not spoil good pixels.
        return 1


def may_turn_png(part: bytes) -> bool:
    """Tell whether a part of a PNG may hold an orientation. To look, Pillow would decode it all."""
    return any(key in part for key in _PNG_METADATA)


def oriented(pixels: Array, orientation: int) -> Array:
    """Apply an EXIF orientation."""
    return turned(pixels, orientation in SIDEWAYS, *_REVERSED.get(orientation, (False, False)))


def turned(pixels: Array, transpose: bool, reverse_rows: bool, reverse_columns: bool) -> Array:
    """Transpose an image, then reverse it, several times as fast as NumPy would."""
    if transpose:
        pixels = cv2.transpose(pixels)
    code = _FLIP_CODES.get((reverse_rows, reverse_columns))
    return pixels if code is None else cv2.flip(pixels, code)


def _lacks_metadata(blob: Blob) -> bool:
    """Tell cheaply where that is certain."""
    if blob.data.startswith(PNG_SIGNATURE):
        return not may_turn_png(all_but_pixels(blob.data))
    return lacks_jpeg_metadata(blob.data)
