"""Decoding images whose pixels are not colours: ids, optical flow and foreground masks."""

import cv2
import numpy as np
from PIL import Image

from lit_data.arrays import Array
from lit_data.errors import BadSampleError
from lit_data.readers.images.decode import (
    JPEG_START,
    decode_values,
    grey_levels,
    open_image,
    orientation_to_apply,
    oriented,
)
from lit_data.readers.images.png import decode_png
from lit_data.storage.files import Blob

_HALF_OF_8_BITS, _HALF_OF_16_BITS = 2**7, 2**15
LEAST_PEAK_OF_LEVELS = 32  # A mask that is nowhere brighter holds labels.
_LOSSY_FORMATS, _MOST_NOISE = ("JPEG", "WEBP", "AVIF"), 48  # In levels, beside an edge.
_NEARLY_ALL = 0.9
_CORNERS = np.ix_([0, -1], [0, -1])


def decode_id_map(blob: Blob) -> Array:
    """Decode a palette or grey image into `[H, W]` ids: uint8, or as many bits as it has.

    A palette's indices are the ids, whatever their colours. Grey that was saved as RGB is read
    as grey, and transparency is dropped.
    """
    return oriented(_stored_ids(blob), orientation_to_apply(blob, upright=False))


def _stored_ids(blob: Blob) -> Array:
    if (ids := decode_png(blob, "P")) is not None or (ids := decode_png(blob, "L")) is not None:
        return ids
    with open_image(blob) as image:
        mode, ids = image.mode, np.asarray(image)
    if mode in ("LA", "PA") or (mode in ("RGB", "RGBA") and is_grey(ids)):
        return np.ascontiguousarray(ids[..., 0])
    if mode in ("P", "L"):
        return ids
    if mode == "1":
        return ids.astype(np.uint8)
    if mode.startswith("I;16"):
        return ids.astype(np.uint16)
    if mode == "I":
        return ids
    detail = f"it is {mode}; save the ids as a palette or grey PNG"
    raise blob.fault("not an id map", detail)


def is_grey(colors: Array) -> bool:
    """Tell whether red, green and blue are the same throughout."""
    return bool((colors[..., 1:3] == colors[..., :1]).all())


def decode_flow(blob: Blob) -> Array:
    """Decode flow into `[2, H, W]` float32 in -1..1: x from the red channel, y from the green."""
    with open_image(blob) as image:
        image.verify()
    # Pillow would cut the values to 8 bits without a word.
    bgr = cv2.imdecode(np.frombuffer(blob.data, np.uint8), cv2.IMREAD_UNCHANGED)
    if bgr is None:
        raise blob.fault("damaged image")
    if bgr.dtype != np.uint16 or bgr.ndim != 3:
        found = f"{8 * bgr.itemsize}-bit {'colour' if bgr.ndim == 3 else 'grey'}"
        raise blob.fault("flow is not 16-bit RGB", f"it is {found}; export it again")
    return np.stack([bgr[..., 2], bgr[..., 1]]).astype(np.float32) / 65535 * 2 - 1


def decode_panoptic_ids(blob: Blob) -> Array:
    """Decode a COCO panoptic PNG into `[H, W]` int32 segment ids, `R + 256 G + 256² B`."""
    padded = cv2.cvtColor(decode_values(blob), cv2.COLOR_RGB2RGBA)
    ids: Array = padded.view("<i4")[..., 0] & 0xFFFFFF
    return ids


# Foreground masks, as the many tools that make them save them


def decode_alpha(blob: Blob) -> Array:
    """Decode an image's `[H, W]` uint8 opacity, which is 255 throughout if it has none."""
    with open_image(blob) as image:
        if image.has_transparency_data:
            alpha = np.array(image.convert("RGBA").getchannel("A"))
        else:
            alpha = np.full((image.height, image.width), 255, np.uint8)
    return oriented(alpha, orientation_to_apply(blob, upright=False))


def decode_foreground(blob: Blob) -> Array:
    """Decode a mask into `[H, W]` uint8: 0 is background, 255 foreground, and grey edges stay.

    In a file that holds labels and not levels (small numbers, a coloured palette, 16-bit ids,
    colours on black), every label but 0 is foreground. A cut-out's shape is its alpha channel.

    Raises:
        BadSampleError: If it has no background, as when it was saved through a colour map.
    """
    levels = _stored_levels(blob)
    if 0 < (peak := levels.max()) < LEAST_PEAK_OF_LEVELS:
        levels = _as_labels(levels) if peak == 1 else _on_background(levels, blob)
    elif levels[_CORNERS].all() and LEAST_PEAK_OF_LEVELS / 2 <= levels.min() < peak:
        raise _no_background(blob)
    return oriented(levels, orientation_to_apply(blob, upright=False))


def decode_mask(blob: Blob) -> Array:
    """Do the same for a mask that may hold weights, and so needs no background.

    Raises:
        BadSampleError: If it has small ids beside 255, which may mark what is to be ignored.
    """
    levels = _stored_levels(blob)
    least, peak, *_ = cv2.minMaxLoc(levels)
    if peak == 1 or (least == 0 < peak < LEAST_PEAK_OF_LEVELS):
        levels = _as_labels(levels)
    elif peak == 255 and (between := cv2.countNonZero(cv2.inRange(levels, 1, 254))):
        ids = cv2.countNonZero(cv2.inRange(levels, 1, LEAST_PEAK_OF_LEVELS - 1))
        if least == 0 and ids == between and not blob.data.startswith(JPEG_START):
            raise blob.fault("mask of ids", 'it has small values beside 255; use `kind="ids"`')
    return oriented(levels, orientation_to_apply(blob, upright=False))


def lossy_levels(colors: Array) -> Array:
    """Return the mask in RGB pixels with noise: its grey levels, or else where it has a colour."""
    red, green, blue = cv2.split(colors)
    brightest, darkest = (both(both(red, green), blue) for both in (cv2.max, cv2.min))
    is_nearly_grey = (brightest - darkest).max() < _MOST_NOISE
    return green if is_nearly_grey else _as_labels(brightest > _MOST_NOISE)


def _stored_levels(blob: Blob) -> Array:
    if (levels := decode_png(blob, "L")) is not None:
        return levels
    with open_image(blob) as image:
        return _levels(image, blob)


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
    brightest = colors.max(axis=-1)
    if image.format not in _LOSSY_FORMATS or brightest.max() < 2 * _MOST_NOISE:
        return _on_background(brightest, blob)
    levels = lossy_levels(np.ascontiguousarray(colors))
    if levels[_CORNERS].all() and (brightest - colors.min(axis=-1)).max() >= _MOST_NOISE:
        raise _no_background(blob)
    return levels


def _on_background(labels: Array, blob: Blob) -> Array:
    if labels[_CORNERS].all():
        raise _no_background(blob)
    return _as_labels(labels)


def _no_background(blob: Blob) -> BadSampleError:
    detail = "no corner is black or 0; save it as white on black, with no colour map"
    return blob.fault("mask without background", detail)


def _as_labels(values: Array) -> Array:
    return np.asarray((values != 0) * np.uint8(255))
