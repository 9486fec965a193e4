"""Arithmetic on `[n, 4]` boxes: `xywh` is corner and size, `xyxy` is two corners."""

import numpy as np

from lit_data.arrays import Array, Size


def to_corners(xywh: Array) -> Array:
    """Turn corner and size into two corners."""
    return np.hstack([xywh[:, :2], xywh[:, :2] + xywh[:, 2:]])


def to_corner_and_size(xyxy: Array) -> Array:
    """Turn two corners into corner and size."""
    return np.hstack([xyxy[:, :2], xyxy[:, 2:] - xyxy[:, :2]])


def grown_corners(xywh: Array, factor: float) -> Array:
    """Return the corners of boxes that are scaled about their centres."""
    centers, reach = xywh[:, :2] + xywh[:, 2:] / 2, xywh[:, 2:] * (factor / 2)
    return np.hstack([centers - reach, centers + reach])


def clip(xyxy: Array, size: Size) -> Array:
    """Cut boxes off at the edges of an image."""
    height, width = size
    clipped: Array = np.clip(xyxy, 0, [width, height, width, height])
    return clipped


def overlaps_image(xywh: Array, size: Size) -> Array:
    """Tell which boxes cover some of an image."""
    inside = clip(to_corners(xywh), size)
    return np.asarray((inside[:, 2:] > inside[:, :2]).all(axis=1))


def pixel_boxes(xyxy: Array, size: Size) -> Array:
    """Round boxes, half to even, to whole pixels inside an image, at least a pixel a side."""
    height, width = size
    rounded = np.rint(clip(xyxy, size)).astype(np.int64)
    starts = np.minimum(rounded[:, :2], [width - 1, height - 1])
    return np.hstack([starts, np.maximum(rounded[:, 2:], starts + 1)])
