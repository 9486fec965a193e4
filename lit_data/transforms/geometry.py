"""Fitting, cropping and mirroring `[H, W, C]` uint8 images."""

import math

import cv2
import numpy as np

from lit_data.arrays import Array, Rect, Size, is_planar

Place = tuple[float, float]
"""Where a crop lies from the top and from the left, each from 0 to under 1."""

CENTER = (0.5, 0.5)

_OPENCV_MAX_CHANNELS = 128


def covering_size(size: Size, target: Size) -> Size:
    """Scale a height and width just enough to cover a target, truncating the free side."""
    (height, width), (rows, columns) = size, target
    return max(rows, height * columns // width), max(columns, width * rows // height)


def crop_rect(whole: Size, size: Size, place: Place) -> Rect:
    """Place a crop of a size.

    A uniform `place` gives uniform offsets, and 0.5 gives the centre with floored offsets.
    """
    return Rect(_offset(whole[0] - size[0], place[0]), _offset(whole[1] - size[1], place[1]), *size)


def fitted_size(size: tuple[int, ...], side: int) -> Size:
    """Scale a height and width so that the longer is `side`, rounding half to even."""
    scale = side / max(size[:2])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def mirror(array: Array) -> Array:
    """Mirror a `[..., H, W, C]` array of any type left to right."""
    if is_planar(array):
        planes = array.swapaxes(-1, -2).swapaxes(-2, -3)  # `moveaxis` takes longer than the flip.
        return mirror(planes[..., None])[..., 0].swapaxes(-3, -2).swapaxes(-2, -1)
    rows = np.ascontiguousarray(array).reshape(-1, *array.shape[-2:]).view(np.uint8)
    if not array.size or rows.shape[2] > _OPENCV_MAX_CHANNELS:
        return np.flip(array, -2).copy()
    # Moving whole pixels is 40 times as fast as NumPy's strided copy.
    return cv2.flip(rows, 1).reshape(rows.shape).view(array.dtype).reshape(array.shape)


def _offset(slack: int, place: float) -> int:
    """Pick one of `slack + 1` offsets. A place on the border of two gets the lower."""
    return max(0, math.ceil(place * (slack + 1)) - 1)
