"""Nearest-neighbour resizing as tables of source positions, which also carry boxes along."""

from functools import lru_cache

import cv2
import numpy as np

from lit_data.arrays import Array


@lru_cache(maxsize=1024)
def pillow_taps(source: int, target: int) -> Array:
    """Return the source pixel under the centre of each target pixel, as Pillow picks it."""
    # Pillow adds the step up, and the rounding of that sum decides ties.
    steps = np.full(target, source / target)
    steps[0] /= 2
    taps = np.cumsum(steps).astype(np.intp)
    taps.flags.writeable = False
    return taps


def torch_taps(source: int, target: int) -> Array:
    """Return the source pixel under the start of each target pixel, as torch's `nearest` does."""
    starts = np.arange(target, dtype=np.float32) * (np.float32(source) / np.float32(target))
    return np.asarray(np.minimum(starts.astype(np.intp), source - 1))


def pick(array: Array, rows: Array, columns: Array) -> Array:
    """Return the pixels of an `[H, W]` or `[H, W, 3]` array where some rows and columns cross."""
    # Copying whole rows, twice, is several times as fast as picking columns.
    return cv2.transpose(cv2.transpose(array.take(rows, axis=0)).take(columns, axis=0))
