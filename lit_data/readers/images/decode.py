"""Decoding pictures. A damaged one is a bad sample, never grey filler."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from lit_data.arrays import Array, Size, size_of
from lit_data.errors import BadSampleError
from lit_data.readers.images.jpeg_segments import (
    JPEG_END,
    JPEG_PIXELS,
    JPEG_START,
    without_stray_bytes,
)
from lit_data.readers.images.orientation import SIDEWAYS, lacks_orientation, turned_upright
from lit_data.readers.images.png import decode_plain_png
from lit_data.readers.limits import check_pixel_count
from lit_data.storage.files import DEFAULT_MAX_PIXELS

# Raster formats only: some of Pillow's other plugins hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
_JPEG_FILLER = bytes(range(0xFF))  # Anything but a marker.
_SIGNS_OF_A_CUT = ("premature end", "instead of rst")  # In libjpeg's messages.
_REDUCTIONS = (8, 4, 2)  # The others that libjpeg has are no faster than a whole decode.


def decode_image(
    data: bytes,
    source: str,
    *,
    size: Size | None = None,
    upright: bool = False,
    max_pixels: int = DEFAULT_MAX_PIXELS,
) -> Array:
    """Decode a picture of any common format and colour mode into `[H, W, 3]` uint8 RGB.

    Args:
        data: The file's content. Its name plays no part.
        source: The file's name, for messages.
        size: The annotated size, which the picture must have as stored or once upright.
        upright: Apply the EXIF orientation. Without it that is done only to match `size`,
            because boxes and masks usually refer to the stored pixels.
        max_pixels: Larger pictures are refused from their header.
    """
    if jpeg_size := _plain_jpeg_size(data, source, max_pixels):
        image = _decode_jpeg(data, source, jpeg_size)
    else:
        image = decode_plain_png(data, max_pixels)
    if image is None:
        image = _decode_with_pillow(data, source, max_pixels)
        if data.startswith(JPEG_START):
            _require_whole_jpeg(data, source, image, max_pixels)

    stored = image.shape[:2]
    if upright or size not in (None, stored):
        image = turned_upright(image, _orientation(data, source, max_pixels))
    if size is not None and size not in (stored, image.shape[:2]):
        raise size_mismatch(source, stored, size)
    return image


def decode_reduced(
    data: bytes,
    source: str,
    at_least: Size,
    *,
    size: Size | None = None,
    max_pixels: int = DEFAULT_MAX_PIXELS,
) -> Array:
    """Decode a picture upright; a large JPEG at a fraction of its size, with sides rounded up.

    Args:
        data: The file's content.
        source: The file's name, for messages.
        at_least: The height and width that must be left.
        size: The annotated size, as for `decode_image`.
        max_pixels: Larger pictures are refused from their header.
    """
    if stored := _plain_jpeg_size(data, source, max_pixels):
        orientation = _orientation(data, source, max_pixels)
        upright = stored[::-1] if orientation in SIDEWAYS else stored
        spare = min(upright[0] // at_least[0], upright[1] // at_least[1])
        reduction = next((factor for factor in _REDUCTIONS if factor <= spare), 1)
        if size in (None, stored, upright):
            image = _decode_jpeg(data, source, stored, reduction)
            if image is not None:
                return turned_upright(image, orientation)
    return decode_image(data, source, size=size, upright=True, max_pixels=max_pixels)


def size_mismatch(source: str, found: tuple[int, ...], expected: tuple[int, ...]) -> BadSampleError:
    """Make the error for a picture whose height and width are not the expected ones."""
    detail = f"it is {found[1]} x {found[0]}, but should be {expected[1]} x {expected[0]}"
    return BadSampleError(source, "wrong image size", detail)


@contextmanager
def open_image(data: bytes, source: str, max_pixels: int) -> Iterator[Image.Image]:
    """Open a picture with Pillow. Whatever fails inside the block makes the sample bad."""
    Image.init()
    formats = [name for name in _FORMATS if name in Image.OPEN]
    try:
        with pillow_settings(max_pixels), Image.open(io.BytesIO(data), formats=formats) as picture:
            check_pixel_count(picture.height, picture.width, source, max_pixels)
            yield picture
    except (BadSampleError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        detail = f"it starts with {data[:16]!r}" if data else "the file is empty"
        raise BadSampleError(source, "not an image", detail) from error
    except Image.DecompressionBombError as error:
        detail = f"it is far over `max_pixels`, {max_pixels}"
        raise BadSampleError(source, "image too large", detail) from error
    except Exception as error:  # Pillow's plugins raise nearly every built-in type on bad data.
        raise BadSampleError(source, "damaged image", str(error)) from error


@contextmanager
def pillow_settings(max_pixels: int) -> Iterator[None]:
    """Override two of Pillow's process-wide settings. Hold it round any pool that decodes."""
    before = ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS
    ImageFile.LOAD_TRUNCATED_IMAGES = False  # Other libraries set it, and Pillow invents pixels.
    # Pillow's own limit stays as a backstop, for formats that take memory while they are opened.
    Image.MAX_IMAGE_PIXELS = max(max_pixels, DEFAULT_MAX_PIXELS)
    try:
        yield
    finally:
        ImageFile.LOAD_TRUNCATED_IMAGES, Image.MAX_IMAGE_PIXELS = before


def _plain_jpeg_size(data: bytes, source: str, max_pixels: int) -> Size | None:
    """Measure a JPEG that simplejpeg can decode, or return None."""
    if not data.startswith(JPEG_START):
        return None
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # KeyError: a subsampling that it has no name for.
        return None
    check_pixel_count(height, width, source, max_pixels)
    return None if colorspace in ("CMYK", "YCCK") else (height, width)  # Pillow knows their inks.


def _decode_jpeg(data: bytes, source: str, size: Size, reduction: int = 1) -> Array | None:
    """Give Pillow's pixels a third faster, or None for a file that needs Pillow."""
    height, width = (-(-side // reduction) if reduction > 1 else 0 for side in size)
    try:
        image: Array = simplejpeg.decode_jpeg(data, min_height=height, min_width=width)
    except ValueError as error:
        if any(sign in str(error).lower() for sign in _SIGNS_OF_A_CUT):
            raise _truncated_jpeg(source) from error
        return None
    return image


def _require_whole_jpeg(data: bytes, source: str, image: Array, max_pixels: int) -> None:
    """Refuse a JPEG that was cut and then given an end mark, which Pillow fills up with grey."""
    # simplejpeg stops at a file's first oddity, so stray bytes would hide a cut from it.
    cleaned = without_stray_bytes(data)
    if _decode_jpeg(cleaned, source, size_of(image), max(_REDUCTIONS)) is not None:
        return
    # Some other oddity. Bytes before the end mark change the pixels only if some were missing.
    body, end, trailer = data.rpartition(JPEG_END)
    if end and JPEG_PIXELS not in trailer:  # Else that mark is a thumbnail's.
        filled = _decode_with_pillow(body + _JPEG_FILLER + end + trailer, source, max_pixels)
        if not np.array_equal(filled, image):
            raise _truncated_jpeg(source)


def _truncated_jpeg(source: str) -> BadSampleError:
    return BadSampleError(source, "damaged image", "the JPEG is truncated")


def _decode_with_pillow(data: bytes, source: str, max_pixels: int) -> Array:
    with open_image(data, source, max_pixels) as picture:
        return _to_rgb(picture)


def _to_rgb(picture: Image.Image) -> Array:
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        grey = (np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8)
        return np.repeat(grey[..., None], 3, axis=2)
    if picture.mode == "P":
        picture = picture.convert("RGBA")  # Straight to RGB, a palette's transparency warns.
    return np.array(picture if picture.mode == "RGB" else picture.convert("RGB"))


def _orientation(data: bytes, source: str, max_pixels: int) -> int:
    if lacks_orientation(data):
        return 1
    try:
        with open_image(data, source, max_pixels) as picture:
            if picture.format == "TIFF":  # Pillow has turned it already.
                return 1
            return int(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except BadSampleError:  # Damaged metadata does not spoil good pixels.
        return 1
