"""Decoding foreground masks, as the many tools that make them save them."""

import numpy as np
from PIL import Image

from lit_data.arrays import Array
from lit_data.readers.images.colors import grey_levels
from lit_data.readers.images.maps import is_grey
from lit_data.readers.images.orientation import oriented, turn_for
from lit_data.readers.images.pillow import open_image
from lit_data.readers.images.png import decode_png
from lit_data.storage.files import Blob

_HALF_OF_8_BITS, _HALF_OF_16_BITS = 2**7, 2**15
_LEAST_PEAK_OF_LEVELS = 32  # A mask that is nowhere brighter holds labels.
_LEAST_BACKGROUND = 0.02  # Less black than this is a plot's frame or text.
_PLAIN_SHARE = 0.9


def decode_foreground(blob: Blob) -> Array:
    """Decode a mask into `[H, W]` uint8: 0 is background, 255 foreground, and grey edges stay.

    In a file that holds labels and not levels (small numbers, a coloured palette, 16-bit ids,
    colours on black), every label but 0 is foreground. A cut-out's shape is its alpha channel.

    Raises:
        BadSampleError: If no label is the background, as in a mask saved through a colour map.
    """
    levels = decode_png(blob, "L")
    if levels is None:
        with open_image(blob) as image:
            levels = _levels(image, blob)
    if 0 < (peak := levels.max()) < _LEAST_PEAK_OF_LEVELS:
        levels = _as_labels(levels) if peak == 1 else _on_background(levels, blob)
    return oriented(levels, turn_for(blob, upright=False))


def _levels(image: Image.Image, blob: Blob) -> Array:
    if image.mode == "L":
        return np.array(image)
    if image.mode == "F":
        return grey_levels(image, blob)
    if image.mode.startswith("I"):
        values = np.asarray(image).clip(0, 65535)
        has_levels = values.max() >= _HALF_OF_16_BITS
        return (values >> 8).astype(np.uint8) if has_levels else _as_labels(values)
    rgba = np.asarray(image.convert("RGBA"))
    colors, alpha = rgba[..., :3], rgba[..., 3]
    if alpha.min() >= _HALF_OF_8_BITS:
        return _painted_levels(image, colors, blob)
    if not alpha.any():  # An empty cut-out, or a mask whose writer left the alpha at 0.
        return colors[..., 0].copy() if _is_painted_on_black(colors) else alpha.copy()
    if _is_painted_on_black(colors[alpha > 0]):
        return _painted_levels(image, colors, blob) * (alpha > 0)
    return alpha.copy()


def _is_painted_on_black(colors: Array) -> bool:
    """Tell a mask with a transparent margin from a cut-out, by the pixels that can be seen."""
    _, counts = np.unique(colors.reshape(-1, 3) @ [2**16, 2**8, 1], return_counts=True)
    black = np.count_nonzero(~colors.any(axis=-1))
    is_plain = black + counts[1:].max(initial=0) >= _PLAIN_SHARE * counts.sum()
    return bool(is_plain and _LEAST_BACKGROUND * counts.sum() <= black < counts.sum())


def _painted_levels(image: Image.Image, colors: Array, blob: Blob) -> Array:
    if is_grey(colors) and (colors.any() or image.mode != "P"):
        return colors[..., 0].copy()
    if image.mode == "P":
        indices = np.asarray(image)
        first = np.array((image.getpalette() or [0, 0, 0])[:3])
        # A palette that an optimiser has sorted may start with any of the colours.
        if is_grey(first) or first.sum() <= colors.sum(axis=-1).min():
            return _on_background(indices, blob)
    return _on_background(colors.max(axis=-1), blob)


def _on_background(labels: Array, blob: Blob) -> Array:
    if np.count_nonzero(labels) > (1 - _LEAST_BACKGROUND) * labels.size:
        detail = "next to nothing is black or 0; save it as white on black, with no colour map"
        raise blob.fault("mask without background", detail)
    return _as_labels(labels)


def _as_labels(values: Array) -> Array:
    return np.asarray((values != 0) * np.uint8(255))
