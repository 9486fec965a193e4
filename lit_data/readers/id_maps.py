"""Decoding pictures whose pixels are instance ids."""

import numpy as np

from lit_data.arrays import Array
from lit_data.errors import BadSampleError
from lit_data.readers.images import open_image
from lit_data.readers.png import decode_grey_png, decode_palette_png
from lit_data.storage.files import DEFAULT_MAX_PIXELS


def decode_id_map(data: bytes, source: str, max_pixels: int = DEFAULT_MAX_PIXELS) -> Array:
    """Decode a palette or grey picture into `[H, W]` ids: uint8, or uint16 if it has 16 bits.

    A palette's indices are the ids, whatever their colours. Grey that was saved as RGB is read
    as grey, and transparency is dropped.
    """
    for decode in (decode_palette_png, decode_grey_png):
        if (ids := decode(data, max_pixels)) is not None:
            return ids
    with open_image(data, source, max_pixels) as picture:
        mode, ids = picture.mode, np.asarray(picture)
    if mode in ("LA", "PA") or (mode in ("RGB", "RGBA") and _is_grey(ids)):
        return np.ascontiguousarray(ids[..., 0])
    if mode in ("P", "L"):
        return ids
    if mode == "1":
        return ids.astype(np.uint8)
    if mode.startswith("I;16"):
        return ids.astype(np.uint16)
    detail = f"it is {mode}; save the ids as a palette or grey PNG"
    raise BadSampleError(source, "not an id map", detail)


def _is_grey(colors: Array) -> bool:
    return bool((colors[..., 1:3] == colors[..., :1]).all())
