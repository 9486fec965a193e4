"""Decoding optical flow from 16-bit PNGs."""

import cv2
import numpy as np

from lit_data.arrays import Array
from lit_data.errors import BadSampleError
from lit_data.readers.images import open_image
from lit_data.storage.files import DEFAULT_MAX_PIXELS


def decode_flow(data: bytes, source: str, max_pixels: int = DEFAULT_MAX_PIXELS) -> Array:
    """Decode flow into `[2, H, W]` float32 in -1..1: x from the red channel, y from the green."""
    with open_image(data, source, max_pixels) as picture:
        picture.verify()
    # Pillow would cut the values to 8 bits without a word.
    bgr = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_UNCHANGED)
    if bgr is None:
        raise BadSampleError(source, "damaged image")
    if bgr.dtype != np.uint16 or bgr.ndim != 3:
        found = f"{8 * bgr.itemsize}-bit {'colour' if bgr.ndim == 3 else 'grey'}"
        raise BadSampleError(source, "flow is not 16-bit RGB", f"it is {found}; export it again")
    return np.stack([bgr[..., 2], bgr[..., 1]]).astype(np.float32) / 65535 * 2 - 1
