"""Cutting a crop out of a frame as MagicPony does, and encoding the files of this family."""

import io
import math

import cv2
import numpy as np
from PIL import Image

from lit_data.arrays import Array
from lit_data.families.quadruped.box_files import CropBox
from lit_data.families.quadruped.maps import cut_box, resize_mask
from lit_data.transforms.resizing import resize

CROP_SIZE = 256


def box_around(foreground: Array, frame_id: int) -> CropBox:
    """Return the square about a boolean mask's centroid that has four times the mask's area."""
    moments = cv2.moments(foreground.view(np.uint8), binaryImage=True)
    area = moments["m00"]
    radius, x, y = int(math.sqrt(area)), int(moments["m10"] / area), int(moments["m01"] / area)
    height, width = foreground.shape
    side = 2 * radius
    return CropBox(frame_id, x - radius, y - radius, side, side, width, height, 0, 0)


def cut_crop(frame: Array, foreground: Array, box: CropBox) -> tuple[Array, Array]:
    """Return a box of a frame and of its boolean mask, as uint8 squares of `CROP_SIZE`."""
    crop = resize(cut_box(frame, box), (CROP_SIZE, CROP_SIZE), "bilinear")
    return crop, resize_mask(cut_box(foreground * np.uint8(255), box), CROP_SIZE)


def frame_files(crop: Array, mask: Array, box: CropBox) -> dict[str, bytes]:
    """Return a frame's files by suffix. The box has no label, so it gets its category's."""
    line = " ".join(str(int(value)) for value in box[:-1])
    return {"rgb.png": _png(crop), "mask.png": _png(mask), "box.txt": f"{line}\n".encode()}


def _png(pixels: Array) -> bytes:
    file = io.BytesIO()
    Image.fromarray(pixels).save(file, "PNG")
    return file.getvalue()
