"""Decoding images whose pixels are not colours: ids and optical flow."""

import cv2
import numpy as np

from lit_data.arrays import Array
from lit_data.readers.images.decode import decode_values
from lit_data.readers.images.orientation import oriented, turn_for
from lit_data.readers.images.pillow import open_image
from lit_data.readers.images.png import decode_png
from lit_data.storage.files import Blob


def decode_id_map(blob: Blob) -> Array:
    """Decode a palette or grey image into `[H, W]` ids: uint8, or uint16 if it has 16 bits.

    A palette's indices are the ids, whatever their colours. Grey that was saved as RGB is read
    as grey, and transparency is dropped.
    """
    return oriented(_stored_ids(blob), turn_for(blob, upright=False))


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
