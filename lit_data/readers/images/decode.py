"""Decoding images. A damaged one is a bad sample, never grey filler."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np
import simplejpeg
from PIL import ExifTags, Image, ImageFile, UnidentifiedImageError

from lit_data.arrays import Array, Size, size_of
from lit_data.errors import BadSampleError
from lit_data.readers.images.png import decode_png
from lit_data.storage.files import DEFAULT_MAX_PIXELS, Blob, Storage

IMAGE_EXTENSIONS = tuple("png jpg jpeg webp avif bmp tif tiff gif ppm jp2 jfif pgm".split())  # noqa: SIM905
"""What makes a file an image when folders and tars are listed. Of namesakes the earlier is used."""

# Raster formats only: some of Pillow's other plugins hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
_JPEG_START, _JPEG_PIXELS, _JPEG_END = b"\xff\xd8", b"\xff\xda", b"\xff\xd9"
_JPEG_METADATA = b"\xff\xe1"  # The marker of both EXIF and XMP.
_JPEG_FILLER = bytes(range(0xFF))  # Anything but a marker.
_SIGNS_OF_A_CUT = ("premature end", "instead of rst")  # In libjpeg's messages.
_REDUCTIONS = (8, 4, 2)  # The others that libjpeg has are no faster than a whole decode.
_SIDEWAYS = (5, 6, 7, 8)  # The EXIF orientations that swap height and width.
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


def decode_image(blob: Blob, *, size: Size | None = None, upright: bool = False) -> Array:
    """Decode an image of any common format and colour mode into `[H, W, 3]` uint8 RGB.

    Args:
        blob: The file.
        size: The annotated size, which the image must have as stored or once upright.
        upright: Apply the EXIF orientation. Without it that is done only to match `size`,
            because boxes and masks usually refer to the stored pixels.
    """
    jpeg_size = _plain_jpeg_size(blob)
    image = _decode_jpeg(blob, jpeg_size) if jpeg_size else decode_png(blob, "RGB")
    if image is None:
        image = _decode_with_pillow(blob)
        if blob.data.startswith(_JPEG_START):
            _require_whole_jpeg(blob, image)
    stored = image.shape[:2]
    if upright or size not in (None, stored):
        image = _turned_upright(image, _orientation(blob))
    if size is not None and size not in (stored, image.shape[:2]):
        raise size_mismatch(blob.name, stored, size)
    return image


def decode_reduced(blob: Blob, at_least: Size, *, size: Size | None = None) -> Array:
    """Decode an image upright; a large JPEG at a fraction of its size, with sides rounded up.

    At least the given height and width are left. `size` is as for `decode_image`.
    """
    if stored := _plain_jpeg_size(blob):
        orientation = _orientation(blob)
        upright = stored[::-1] if orientation in _SIDEWAYS else stored
        spare = min(upright[0] // at_least[0], upright[1] // at_least[1])
        reduction = next((factor for factor in _REDUCTIONS if factor <= spare), 1)
        if size in (None, stored, upright):
            image = _decode_jpeg(blob, stored, reduction)
            if image is not None:
                return _turned_upright(image, orientation)
    return decode_image(blob, size=size, upright=True)


def decode_for(storage: Storage, blob: Blob, target: Size, size: Size | None = None) -> Array:
    """Decode an upright image that is to be resized. With `reduced_jpeg` it may come smaller."""
    if storage.reduced_jpeg:
        return decode_reduced(blob, target, size=size)
    return decode_image(blob, size=size, upright=True)


def measure_image(blob: Blob, *, upright: bool = False) -> Size:
    """Return an image's height and width from its header, as stored or `upright`."""
    with open_image(blob) as image:
        size = image.height, image.width
    return size[::-1] if upright and _orientation(blob) in _SIDEWAYS else size


def turned(pixels: Array, transpose: bool, reverse_rows: bool, reverse_columns: bool) -> Array:
    """Transpose an RGB image, then reverse it, several times as fast as NumPy would."""
    if transpose:
        pixels = cv2.transpose(pixels)
    code = _FLIP_CODES.get((reverse_rows, reverse_columns))
    return pixels if code is None else cv2.flip(pixels, code)


def size_mismatch(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> BadSampleError:
    """Make the error for an image whose height and width are not the expected ones."""
    detail = f"it is {found[1]} x {found[0]}, but should be {expected[1]} x {expected[0]}"
    return BadSampleError(name, "wrong image size", detail)


@contextmanager
def open_image(blob: Blob) -> Iterator[Image.Image]:
    """Open an image with Pillow. Whatever fails inside the block makes the sample bad."""
    Image.init()
    file, formats = io.BytesIO(blob.data), [name for name in _FORMATS if name in Image.OPEN]
    try:
        with pillow_settings(blob.max_pixels), Image.open(file, formats=formats) as image:
            blob.check_pixel_count(image.height, image.width)
            yield image
    except (BadSampleError, MemoryError):
        raise
    except UnidentifiedImageError as error:
        detail = f"it starts with {blob.data[:16]!r}" if blob.data else "the file is empty"
        raise blob.fault("not an image", detail) from error
    except Image.DecompressionBombError as error:
        detail = f"it is far over `max_pixels`, {blob.max_pixels}"
        raise blob.fault("image too large", detail) from error
    except Exception as error:  # Pillow's plugins raise nearly every built-in type on bad data.
        raise blob.fault("damaged image", str(error)) from error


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


def _plain_jpeg_size(blob: Blob) -> Size | None:
    """Measure a JPEG that simplejpeg can decode, or return None."""
    if not blob.data.startswith(_JPEG_START):
        return None
    try:
        height, width, colorspace, _ = simplejpeg.decode_jpeg_header(blob.data)
    except (ValueError, KeyError):  # KeyError: a subsampling that it has no name for.
        return None
    blob.check_pixel_count(height, width)
    return None if colorspace in ("CMYK", "YCCK") else (height, width)  # Pillow knows their inks.


def _decode_jpeg(blob: Blob, size: Size, reduction: int = 1) -> Array | None:
    """Give Pillow's pixels a third faster, or None for a file that needs Pillow."""
    height, width = (-(-side // reduction) if reduction > 1 else 0 for side in size)
    try:
        image: Array = simplejpeg.decode_jpeg(blob.data, min_height=height, min_width=width)
    except ValueError as error:
        if any(sign in str(error).lower() for sign in _SIGNS_OF_A_CUT):
            raise blob.fault("damaged image", "the JPEG is truncated") from error
        return None
    return image


def _require_whole_jpeg(blob: Blob, image: Array) -> None:
    """Refuse a JPEG that was cut and then given an end mark, which Pillow fills up with grey."""
    if _decode_jpeg(blob, size_of(image), max(_REDUCTIONS)) is not None:
        return
    # simplejpeg stops at a file's first oddity, which may hide a cut from it. Bytes before the end
    # mark change the pixels only if some were missing.
    body, end, trailer = blob.data.rpartition(_JPEG_END)
    if end and _JPEG_PIXELS not in trailer:  # Else that mark is a thumbnail's.
        filled = _decode_with_pillow(blob._replace(data=body + _JPEG_FILLER + end + trailer))
        if not np.array_equal(filled, image):
            raise blob.fault("damaged image", "the JPEG is truncated")


def _decode_with_pillow(blob: Blob) -> Array:
    with open_image(blob) as image:
        return _to_rgb(image)


def _to_rgb(image: Image.Image) -> Array:
    if image.mode.startswith("I"):  # Pillow would clip 16-bit grey to white.
        grey = (np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8)
        return np.repeat(grey[..., None], 3, axis=2)
    if image.mode == "P":
        image = image.convert("RGBA")  # Straight to RGB, a palette's transparency warns.
    return np.array(image if image.mode == "RGB" else image.convert("RGB"))


def _orientation(blob: Blob) -> int:
    if _lacks_metadata(blob):
        return 1
    try:
        with open_image(blob) as image:
            if image.format == "TIFF":  # Pillow has turned it already.
                return 1
            return int(image.getexif().get(ExifTags.Base.Orientation, 1))
    except BadSampleError:  # Damaged metadata does not spoil good pixels.
        return 1


def _lacks_metadata(blob: Blob) -> bool:
    """Tell cheaply where that is certain. To look, Pillow would decode all of a PNG."""
    if blob.data.startswith(_PNG_START):
        return not any(key in blob.data for key in _PNG_METADATA)
    head = blob._replace(data=blob.data[:8192])  # It has a size only if it holds the whole header.
    return _JPEG_METADATA not in head.data and _plain_jpeg_size(head) is not None


def _turned_upright(pixels: Array, orientation: int) -> Array:
    return turned(pixels, orientation in _SIDEWAYS, *_REVERSED.get(orientation, (False, False)))
