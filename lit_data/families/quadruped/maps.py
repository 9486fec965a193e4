"""Making a frame's maps from its decoded files."""

import cv2
import numpy as np
from PIL import Image

from lit_data.arrays import Array, Size
from lit_data.errors import BadSampleError
from lit_data.families.quadruped.box_files import CropBox
from lit_data.transforms.resizing import torch_taps

MARGIN_PERCENT = 2


def resize_mask(mask: Array, side: int) -> Array:
    """Resize an `[H, W]` mask to a square, taking the nearest pixels as Pillow does."""
    if mask.shape == (side, side):
        return mask
    return np.array(Image.fromarray(mask).resize((side, side), Image.Resampling.NEAREST))


def resize_flow(flow: Array, side: int) -> Array:
    """Resize `[2, H, W]` flow bilinearly. Its unit is the crop's side, so the values stay."""
    return np.stack([cv2.resize(plane, (side, side)) for plane in flow])


def valid_region(box: CropBox, side: int) -> Array:
    """Return the `[side, side]` pixels of a crop that lie in its frame, less a margin."""
    rows = _inside(int(box.y0), int(box.crop_height), int(box.frame_height), side)
    columns = _inside(int(box.x0), int(box.crop_width), int(box.frame_width), side)
    region = np.zeros((side, side), bool)
    region[rows, columns] = True
    return region


def frame_size(box: CropBox) -> Size:
    """Return the height and width of a box's whole frame."""
    return int(box.frame_height), int(box.frame_width)


def cut_box(frame: Array, box: CropBox) -> Array:
    """Cut a box from its whole frame, or its mask. What lies outside the frame is black."""
    x, y = int(box.x0), int(box.y0)
    crop = np.zeros((int(box.crop_height), int(box.crop_width), *frame.shape[2:]), np.uint8)
    inside = frame[max(y, 0) : max(y + crop.shape[0], 0), max(x, 0) : max(x + crop.shape[1], 0)]
    top, left = max(-y, 0), max(-x, 0)
    crop[top : top + inside.shape[0], left : left + inside.shape[1]] = inside
    return crop


def untile(sheet: Array, channels: int, path: str) -> Array:
    """Turn RGB tiles that lie side by side into one `[h, w, channels]` map."""
    tiles, width = -(-channels // 3), sheet.shape[1]
    if width % tiles:
        detail = f"its width, {width}, is not that of {tiles} tiles; check `feature_channels`"
        raise BadSampleError(path, "wrong image size", detail)
    return np.concatenate(np.split(sheet, tiles, axis=1), axis=2)[..., :channels]


def _inside(start: int, length: int, frame_length: int, side: int) -> slice:
    """Return the samples along one axis that are valid, placed as torch's `nearest` places them."""
    margin = length * MARGIN_PERCENT // 100
    first, stop = margin - start, frame_length - margin - start
    if first <= 0 and stop >= length:
        return slice(None)
    return slice(*torch_taps(length, side).searchsorted([first, stop]))
