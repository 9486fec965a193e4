"""Decoding foreground masks, as the many tools that make them save them."""

import numpy as np
from PIL import Image

from lit_data.arrays import Array
from lit_data.errors import BadSampleError
from lit_data.readers.images.colors import grey_levels
from lit_data.readers.images.maps import is_grey
from lit_data.readers.images.orientation import oriented, turn_for
from lit_data.readers.images.pillow import open_image
from lit_data.readers.images.png import decode_png
from lit_data.storage.files import Blob

_HALF_OF_8_BITS, _HALF_OF_16_BITS = 2**7, 2**15
_LEAST_PEAK_OF_LEVELS = 32  # A mask that is nowhere brighter holds labels.
_NEARLY_ALL = 0.9
_CORNERS = np.ix_([0, -1], [0, -1])


def decode_foreground(blob: Blob) -> Array:
    """Decode a mask into `[H, W]` uint8: 0 is background, 255 foreground, and grey edges stay.

    In a file that holds labels and not levels (small numbers, a coloured palette, 16-bit ids,
    colours on black), every label but 0 is foreground. A cut-out's shape is its alpha channel.

    Raises:
        BadSampleError: If it has no background, as when it was saved through a colour map.
    """
    levels = decode_png(blob, "L")
    if levels is None:
        with open_image(blob) as image:
            levels = _levels(image, blob)
    if 0 < (peak := levels.max()) < _LEAST_PEAK_OF_LEVELS:
        levels = _as_labels(levels) if peak == 1 else _on_background(levels, blob)
    elif levels[_CORNERS].all() and _LEAST_PEAK_OF_LEVELS / 2 <= levels.min() < peak:
        raise _no_background(blob)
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
    seen = alpha > 0
    is_rectangle = seen.sum() >= _NEARLY_ALL * seen.any(axis=0).sum() * seen.any(axis=1).sum()
    if is_rectangle and _is_painted_on_black(colors[seen]):  # With a transparent margin.
        return _painted_levels(image, colors * seen[..., None], blob) * seen
    return np.asarray(np.rint(alpha * (255 / alpha.max())), np.uint8)  # An overlay is never opaque.


def _is_painted_on_black(colors: Array) -> bool:
    """Tell whether some pixels are nearly all black or of one other colour."""
    values, counts = np.unique(colors.reshape(-1, 3) @ [2**16, 2**8, 1], return_counts=True)
    has_both = len(values) > 1 and values[0] == 0
    return bool(has_both and counts[0] + counts[1:].max() >= _NEARLY_ALL * counts.sum())


def _painted_levels(image: Image.Image, colors: Array, blob: Blob) -> Array:
    if is_grey(colors) and (colors.any() or image.mode != "P"):
        return colors[..., 0].copy()
    # A palette that an optimiser has sorted may start with any of the colours.
    if image.mode == "P" and not (indices := np.asarray(image))[_CORNERS].all():
        return _as_labels(indices)
    return _on_background(colors.max(axis=-1), blob)


def _on_background(labels: Array, blob: Blob) -> Array:
    if labels[_CORNERS].all():
        raise _no_background(blob)
    return _as_labels(labels)


def _no_background(blob: Blob) -> BadSampleError:
    detail = "no corner is black or 0; save it as white on black, with no colour map"
    return blob.fault("mask without background", detail)


def _as_labels(values: Array) -> Array:
    return np.asarray((values != 0) * np.uint8(255))
