"""Opening a file with Pillow, on our terms and not on the process's."""

import io
from collections.abc import Iterator
from contextlib import contextmanager

from PIL import Image, ImageFile, PngImagePlugin, UnidentifiedImageError

from lit_data.errors import BadSampleError
from lit_data.storage.files import DEFAULT_MAX_PIXELS, Blob

# Raster formats only: some of Pillow's other plugins hand the file to an outside program.
_FORMATS = ("JPEG", "PNG", "WEBP", "BMP", "TIFF", "GIF", "PPM", "JPEG2000", "AVIF")
_MAX_PNG_METADATA = 2**27  # Photoshop's history and generators' workflows pass Pillow's 1 MiB.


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
    """Override some of Pillow's process-wide settings. Hold it round any pool that decodes."""
    ours = {
        # Other libraries set it, and Pillow then invents pixels.
        (ImageFile, "LOAD_TRUNCATED_IMAGES"): False,
        # It stays as a backstop, for formats that take memory while they are opened.
        (Image, "MAX_IMAGE_PIXELS"): max(max_pixels, DEFAULT_MAX_PIXELS),
        (PngImagePlugin, "MAX_TEXT_CHUNK"): _MAX_PNG_METADATA,
        (PngImagePlugin, "MAX_TEXT_MEMORY"): _MAX_PNG_METADATA,
    }
    before = {setting: getattr(*setting) for setting in ours}
    for setting, value in ours.items():
        setattr(*setting, value)
    try:
        yield
    finally:
        for setting, value in before.items():
            setattr(*setting, value)
