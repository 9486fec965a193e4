"""Decoding pictures. A damaged one is a bad sample, never grey filler."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from lit_data.arrays import Array, Size
from lit_data.errors import BadSampleError
from lit_data.readers.limits import check_pixel_count
from lit_data.readers.png import decode_plain_png
from lit_data.readers.storage import DEFAULT_MAX_PIXELS

# Raster formats only: some of Pillow's other plugins hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
_JPEG_START, _JPEG_PIXELS = b"\xff\xd8", b"\xff\xda"
_JPEG_SEGMENTS = {bytes([0xFF, kind]) for kind in (*range(0xC0, 0xD0), *range(0xDB, 0xFF))}
_REDUCTIONS = (8, 4, 2)  # The others that libjpeg has are no faster than a whole decode.
# EXIF orientation: whether to transpose, then the steps through rows and columns.
_UPRIGHT = {
    2: (False, 1, -1),
    3: (False, -1, -1),
    4: (False, -1, 1),
    5: (True, 1, 1),
    6: (True, 1, -1),
    7: (True, -1, -1),
    8: (True, -1, 1),
}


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
        with open_image(data, source, max_pixels) as picture:
            image = _to_rgb(picture)

    stored = image.shape[:2]
    if upright or size not in (None, stored):
        image = _turn_upright(image, _orientation(data, source, max_pixels))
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
        transposed = orientation in _UPRIGHT and _UPRIGHT[orientation][0]
        upright = stored[::-1] if transposed else stored
        spare = min(upright[0] // at_least[0], upright[1] // at_least[1])
        reduction = next((factor for factor in _REDUCTIONS if factor <= spare), 1)
        if size in (None, stored, upright):
            image = _decode_jpeg(data, source, stored, reduction)
            if image is not None:
                return _turn_upright(image, orientation)
    return decode_image(data, source, size=size, upright=True, max_pixels=max_pixels)


def decode_panoptic_ids(data: bytes, source: str, max_pixels: int = DEFAULT_MAX_PIXELS) -> Array:
    """Decode a COCO panoptic PNG into `[H, W]` int32 segment ids, `R + 256 G + 256² B`."""
    padded = cv2.cvtColor(decode_image(data, source, max_pixels=max_pixels), cv2.COLOR_RGB2RGBA)
    ids: Array = padded.view("<i4")[..., 0] & 0xFFFFFF
    return ids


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
    if not data.startswith(_JPEG_START):
        return None
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(data)
    except (ValueError, KeyError):  # KeyError: a subsampling that it has no name for.
        return None
    check_pixel_count(height, width, source, max_pixels)
    if colorspace in ("CMYK", "YCCK"):  # Pillow knows their inks, but fills in what is missing.
        _decode_jpeg(data, source, (height, width), max(_REDUCTIONS), "CMYK")
        return None
    return height, width


def _decode_jpeg(
    data: bytes, source: str, size: Size, reduction: int = 1, colors: str = "RGB"
) -> Array | None:
    """Give Pillow's pixels a third faster, or None for a file that needs Pillow."""
    height, width = (-(-side // reduction) if reduction > 1 else 0 for side in size)
    try:
        image: Array = simplejpeg.decode_jpeg(data, colors, min_height=height, min_width=width)
    except ValueError as error:
        if "premature end" in str(error).lower():
            raise BadSampleError(source, "damaged image", "the JPEG is truncated") from error
        return None
    return image


def _to_rgb(picture: Image.Image) -> Array:
    if picture.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        grey = (np.asarray(picture).clip(0, 65535) >> 8).astype(np.uint8)
        return np.repeat(grey[..., None], 3, axis=2)
    if picture.mode == "P":
        picture = picture.convert("RGBA")  # Straight to RGB, a palette's transparency warns.
    return np.array(picture if picture.mode == "RGB" else picture.convert("RGB"))


def _orientation(data: bytes, source: str, max_pixels: int) -> int:
    if data.startswith(_JPEG_START) and _jpeg_lacks_exif(data):
        return 1
    try:
        with open_image(data, source, max_pixels) as picture:
            if picture.format == "TIFF":  # Pillow has turned it already.
                return 1
            return int(picture.getexif().get(ExifTags.Base.Orientation, 1))
    except BadSampleError:  # Damaged metadata does not spoil good pixels.
        return 1


def _jpeg_lacks_exif(data: bytes) -> bool:
    """Step through the segments before the pixels. Any doubt is left to Pillow."""
    start = len(_JPEG_START)
    while (marker := data[start : start + 2]) in _JPEG_SEGMENTS:
        if data.startswith(b"Exif\0", start + 4):
            return False
        start += len(marker) + int.from_bytes(data[start + 2 : start + 4], "big")
    return marker == _JPEG_PIXELS


def _turn_upright(image: Array, orientation: int) -> Array:
    if orientation not in _UPRIGHT:
        return image
    transpose, row_step, column_step = _UPRIGHT[orientation]
    turned = image.swapaxes(0, 1) if transpose else image
    return np.ascontiguousarray(turned[::row_step, ::column_step])
