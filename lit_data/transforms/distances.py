"""Distance transforms of masks."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import cv2
import numpy as np

from lit_data.arrays import Array


def mask_distances(masks: Array) -> Array:
    """Return exact Euclidean distances for `[n, H, W]` uint8 masks, as `[n, 2, H, W]` float32.

    The first map holds the distance to the nearest pixel below 255, and the second to the nearest
    above 0. Where a mask has no such pixel, the distance is its diagonal.
    """
    distances = np.empty((len(masks), 2, *masks.shape[1:]), np.float32)
    with _without_ipp():
        for mask, (inside, outside) in zip(masks, distances, strict=True):
            _write_distance_to_outside(mask == 255, inside)
            _write_distance_to_outside(mask == 0, outside)
    return distances


def _write_distance_to_outside(region: Array, out: Array) -> None:
    if region.all():
        out.fill(math.hypot(*region.shape))
        return
    out.fill(0)
    pixels = region.view(np.uint8)
    x, y, width, height = cv2.boundingRect(pixels)
    # No nearest pixel lies further out than the ring around the region's bounding box.
    near = slice(max(y - 1, 0), y + height + 1), slice(max(x - 1, 0), x + width + 1)
    cv2.distanceTransform(pixels[near], cv2.DIST_L2, cv2.DIST_MASK_PRECISE, out[near])


@contextmanager
def _without_ipp() -> Iterator[None]:
    """Keep this thread from Intel's routine, which is inexact and chosen by the thread count."""
    enabled = cv2.ipp.useIPP()
    cv2.ipp.setUseIPP(False)
    try:
        yield
    finally:
        cv2.ipp.setUseIPP(enabled)
