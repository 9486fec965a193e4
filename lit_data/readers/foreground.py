"""Decoding foreground masks, however they were saved."""

import numpy as np
from PIL import Image

from lit_data.arrays import Array
from lit_data.readers.images import open_image
from lit_data.readers.png import decode_grey_png
from lit_data.storage.files import DEFAULT_MAX_PIXELS

_HALF_OF_16_BITS = 2**15


def decode_foreground(data: bytes, source: str, max_pixels: int = DEFAULT_MAX_PIXELS) -> Array:
    """Decode a mask into `[H, W]` uint8: 0 is background, 255 foreground, and grey edges stay.

    In a file that holds labels and not levels (0 and 1, a coloured palette, 16-bit ids), every
    label but 0 is foreground. In a picture of one colour, the shape is in the alpha channel.
    """
    levels = decode_grey_png(data, max_pixels)
    if levels is None:
        with open_image(data, source, max_pixels) as picture:
            levels = _levels(picture)
    return _as_labels(levels) if levels.max() == 1 else levels


def _levels(picture: Image.Image) -> Array:
    if picture.mode == "L":
        return np.array(picture)
    if picture.mode.startswith("I"):
        values = np.asarray(picture).clip(0, 65535)
        is_grey = values.max() >= _HALF_OF_16_BITS
        return (values >> 8).astype(np.uint8) if is_grey else _as_labels(values)
    colors = np.asarray(picture.convert("RGBA"))
    red, green, blue, alpha = np.moveaxis(colors, 2, 0)
    if np.ptp(alpha) and not any(map(np.ptp, (red, green, blue))) and picture.mode != "P":
        return np.array(alpha)
    is_grey = np.array_equal(red, green) and np.array_equal(red, blue)
    if picture.mode == "P" and not (is_grey and red.any()):
        return _as_labels(np.asarray(picture))
    return red.copy() if is_grey else _as_labels(red | green | blue)


def _as_labels(values: Array) -> Array:
    return np.asarray((values != 0) * np.uint8(255))
