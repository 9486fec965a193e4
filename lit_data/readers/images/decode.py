"""Decoding images. A damaged one is a bad sample, never grey filler."""

from functools import partial

import numpy as np
from PIL import Image, ImageCms

from lit_data.arrays import Array, LazyImage, Size, SourceImage, pixels_of, size_of
from lit_data.errors import BadSampleError
from lit_data.readers.images.colors import srgb_conversion, to_rgb
from lit_data.readers.images.jpeg import JPEG_START, decode_jpeg, plain_jpeg_size
from lit_data.readers.images.orientation import (
    SIDEWAYS,
    Fits,
    oriented,
    turn_for,
    turn_under_annotations,
)
from lit_data.readers.images.pillow import open_image
from lit_data.readers.images.png import decode_png
from lit_data.storage.files import Blob, Storage

IMAGE_EXTENSIONS = tuple("png jpg jpeg webp avif bmp tif tiff gif ppm jp2 jfif pgm".split())  # noqa: SIM905
"""What makes a file an image when folders and tars are listed. Of namesakes the earlier is used."""

_JPEG_PIXELS, _JPEG_END = b"\xff\xda", b"\xff\xd9"
_JPEG_FILLER = bytes(range(0xFF))  # Anything but a marker.
_REDUCTIONS = (8, 4, 2)  # The others that libjpeg has are no faster than a whole decode.


def decode_image(blob: Blob, *, size: Size | None = None, upright: bool = False) -> Array:
    """Decode an image of any common format and colour mode into `[H, W, 3]` uint8 RGB.

    Args:
        blob: The file.
        size: The annotated size, which the image must have as stored or as it is returned.
        upright: Apply the EXIF orientation. Without it that is done only to match `size`,
            because boxes and masks usually refer to the stored pixels. The user's `orientation`
            overrules both.
    """
    return pixels_of(lazy_image(blob, size=size, upright=upright))


def lazy_image(blob: Blob, *, size: Size | None = None, upright: bool = False) -> SourceImage:
    """Do as `decode_image` does, but of a plain JPEG read only the header for now."""
    stored = _stored_colors(blob)
    if upright:
        turn = turn_for(blob, upright)
    else:
        turn = turn_under_annotations(blob, size_of(stored), lambda found: size in (None, found))
    image = _oriented(stored, turn)
    if size is not None and size not in (size_of(stored), size_of(image)):
        raise size_mismatch(blob.name, pixels_of(stored).shape, size)  # Damage is named first.
    return image


def lazy_image_to_match(blob: Blob, fits: Fits) -> SourceImage:
    """Do as `lazy_image` does, for an image whose mask may have any of several sizes."""
    stored = _stored_colors(blob)
    return _oriented(stored, turn_under_annotations(blob, size_of(stored), fits))


def decode_values(blob: Blob) -> Array:
    """Decode three channels that hold numbers and not colours, so are never blended."""
    raw = blob._replace(decoding=blob.decoding._replace(transparency="drop"))
    return oriented(_decode(raw, plain_jpeg_size(raw)), turn_for(blob, upright=False))


def decode_reduced(blob: Blob, at_least: Size, *, size: Size | None = None) -> Array:
    """Decode an image upright; a large JPEG at a fraction of its size, with sides rounded up.

    At least the given height and width are left. `size` is as for `decode_image`.
    """
    if stored := plain_jpeg_size(blob):
        turn = turn_for(blob, upright=True)
        upright = stored[::-1] if turn in SIDEWAYS else stored
        spare = min(upright[0] // at_least[0], upright[1] // at_least[1])
        reduction = next((factor for factor in _REDUCTIONS if factor <= spare), 1)
        if size in (None, stored, upright):
            image = decode_jpeg(blob, stored, reduction)
            if image is not None:
                return oriented(_converted(image, blob, srgb_conversion(blob)), turn)
    return decode_image(blob, size=size, upright=True)


def lazy_image_for(
    storage: Storage, blob: Blob, target: Size, size: Size | None = None
) -> SourceImage:
    """Open an upright image that is to be resized. With `reduced_jpeg` it may come smaller."""
    if storage.reduced_jpeg:
        return decode_reduced(blob, target, size=size)
    return lazy_image(blob, size=size, upright=True)


def measure_image(blob: Blob, *, upright: bool = False) -> Size:
    """Return an image's height and width from its header, as stored or `upright`."""
    with open_image(blob) as image:
        size = image.height, image.width
    return size[::-1] if turn_for(blob, upright) in SIDEWAYS else size


def size_mismatch(name: str, found: tuple[int, ...], expected: tuple[int, ...]) -> BadSampleError:
    """Make the error for an image whose height and width are not the expected ones."""
    detail = f"it is {found[1]} x {found[0]}, but should be {expected[1]} x {expected[0]}"
    return BadSampleError(name, "wrong image size", detail)


def _stored_colors(blob: Blob) -> SourceImage:
    to_srgb, jpeg_size = srgb_conversion(blob), plain_jpeg_size(blob)
    decode = partial(_decode, blob, jpeg_size, to_srgb)
    return LazyImage(jpeg_size, decode) if jpeg_size else decode()


def _oriented(stored: SourceImage, turn: int) -> SourceImage:
    if not isinstance(stored, LazyImage):
        return oriented(stored, turn)
    if turn == 1:
        return stored
    size = size_of(stored)[::-1] if turn in SIDEWAYS else size_of(stored)
    return LazyImage(size, lambda: oriented(stored.decode(), turn))


def _decode(
    blob: Blob, jpeg_size: Size | None, to_srgb: ImageCms.ImageCmsTransform | None = None
) -> Array:
    image = decode_jpeg(blob, jpeg_size) if jpeg_size else decode_png(blob, "RGB")
    if image is not None:
        return _converted(image, blob, to_srgb)
    image = _decode_with_pillow(blob, to_srgb)
    if jpeg_size not in (None, size_of(image)):  # Views rest on the size in the header.
        raise blob.fault("damaged image", "two decoders find two sizes")
    if blob.data.startswith(JPEG_START):
        _require_whole_jpeg(blob, image, to_srgb)
    return image


def _converted(image: Array, blob: Blob, to_srgb: ImageCms.ImageCmsTransform | None) -> Array:
    return to_rgb(Image.fromarray(image), blob, to_srgb) if to_srgb else image


def _require_whole_jpeg(
    blob: Blob, image: Array, to_srgb: ImageCms.ImageCmsTransform | None
) -> None:
    """Refuse a JPEG that was cut and then given an end mark, which Pillow fills up with grey."""
    if decode_jpeg(blob, size_of(image), max(_REDUCTIONS)) is not None:
        return
    # simplejpeg stops at a file's first oddity, which may hide a cut from it. Bytes before the end
    # mark change the pixels only if some were missing.
    body, end, trailer = blob.data.rpartition(_JPEG_END)
    if end and _JPEG_PIXELS not in trailer:  # Else that mark is a thumbnail's.
        filled = blob._replace(data=body + _JPEG_FILLER + end + trailer)
        if not np.array_equal(_decode_with_pillow(filled, to_srgb), image):
            raise blob.fault("damaged image", "the JPEG is truncated")


def _decode_with_pillow(blob: Blob, to_srgb: ImageCms.ImageCmsTransform | None) -> Array:
    with open_image(blob) as image:
        return to_rgb(image, blob, to_srgb)
