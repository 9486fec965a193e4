"""Masks, their distance transforms, and the maps of segment ids that they come from."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache

import cv2
import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch.nn.functional import interpolate

from lit_data.arrays import Array, Size


def extent(mask: Array) -> tuple[int, int, int, int]:
    """Return the xyxy box that ends on the last pixel of a boolean mask that is not empty."""
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    return x, y, x + width - 1, y + height - 1


def fill_outside(image: Array, mask: Array, level: int, out: Array | None = None) -> Array:
    """Return a copy of an image with all pixels outside a boolean mask set to one grey level."""
    out = np.empty(image.shape, np.uint8) if out is None else out
    out.fill(level)
    return cv2.copyTo(image, mask.view(np.uint8), out)


def fill_holes(mask: Array, out: Array) -> None:
    """Mark the pixels that a boolean mask encloses along both their row and their column.

    Enclosed means that the mask has a pixel at or before it and another after it, so each line
    loses its last pixel.

    `out` must be all false, and of the mask's size.
    """
    x, y, width, height = cv2.boundingRect(mask.view(np.uint8))
    if width:
        inside = mask[y : y + height, x : x + width].view(np.uint8)
        along_columns = cv2.transpose(_enclosed_along_rows(cv2.transpose(inside)))
        out[y : y + height, x : x + width] = _enclosed_along_rows(inside) & along_columns


def shrink_segments(ids: Array, wanted: Array, size: Size) -> Array:
    """Return `[n, h, w]` boolean masks: each segment resized bicubically, then `> 0`.

    Without antialiasing a cell depends on 16 pixels, so only those are looked at.

    `ids` is the whole map, and `wanted` the n ids to make masks of.
    """
    rows, row_weights = _cubic_taps(ids.shape[0], size[0])
    columns, column_weights = _cubic_taps(ids.shape[1], size[1])
    taps = ids[rows.ravel()][:, columns.ravel()].reshape(4, size[0], 4, size[1])
    inside = (taps == wanted[:, None, None, None, None]).astype(np.float32)
    along_rows = np.einsum("niyjx,jx->niyx", inside, column_weights)
    return np.asarray(np.einsum("niyx,iy->nyx", along_rows, row_weights) > 0)


def best_covered_cell(mask: Array, size: Size) -> tuple[int, int]:
    """Return the row and column of a coarse grid that holds most of a mask that is not empty."""
    rows, columns = np.divmod(np.flatnonzero(mask), mask.shape[1])
    cell_rows = (2 * rows + 1) * size[0] // (2 * mask.shape[0])
    cell_columns = (2 * columns + 1) * size[1] // (2 * mask.shape[1])
    return divmod(int(np.bincount(cell_rows * size[1] + cell_columns).argmax()), size[1])


def _enclosed_along_rows(mask: Array) -> Array:
    """Return uint8 flags from each row's first pixel up to, but without, its last."""
    height, width = mask.shape
    first = mask.view(bool).argmax(axis=1)
    has_pixels = mask[np.arange(height), first]
    last = (width - 1 - cv2.flip(mask, 1).view(bool).argmax(axis=1)) * has_pixels
    steps = _steps(width)  # Copying rows is far faster than comparing positions.
    return np.asarray(steps[first] ^ steps[last])


@lru_cache(maxsize=2048)
def _steps(width: int) -> Array:
    """Return rows of ones, of which row n starts with n zeros."""
    return sliding_window_view(np.repeat(np.array([0, 1], np.uint8), width), width)[::-1]


@lru_cache(maxsize=256)
def _cubic_taps(source: int, target: int) -> tuple[Array, Array]:
    """Return the `[4, target]` pixels that each cell depends on, and their weights."""
    # A cell's four pixels differ modulo 4, so resizing four combs gives torch's very weights.
    phases = np.arange(4)[:, None]
    combs = torch.from_numpy(np.arange(source) % 4 == phases).float()
    weights = interpolate(combs[None, :, None], (1, target), mode="bicubic")[0, :, 0].numpy()
    scale = float(np.float32(source) / np.float32(target))
    centers = (scale * (np.arange(target) + 0.5) - 0.5).astype(np.float32)
    first = (np.floor(centers).astype(np.int64) - 1).clip(0, max(0, source - 4))
    return np.minimum(first + (phases - first) % 4, source - 1), weights


def mask_distances(masks: Array, out: Array | None = None) -> Array:
    """Return exact Euclidean distances for `[n, H, W]` uint8 masks, as `[n, 2, H, W]` float32.

    The first map holds the distance to the nearest pixel below 255, and the second to the nearest
    above 0. Where a mask has no such pixel, the distance is its diagonal.
    """
    distances = np.empty((len(masks), 2, *masks.shape[1:]), np.float32) if out is None else out
    with _without_ipp():
        for mask, (inside, outside) in zip(masks, distances, strict=True):
            _write_distance_to_outside(mask == 255, inside)
            _write_distance_to_outside(mask == 0, outside)
    return distances


def _write_distance_to_outside(region: Array, out: Array) -> None:
    if region.all():
        out.fill(math.hypot(*region.shape))
        return
    pixels = region.view(np.uint8)
    x, y, width, height = cv2.boundingRect(pixels)
    # No nearest pixel lies further out than the ring around the region's bounding box.
    near = slice(max(y - 1, 0), y + height + 1), slice(max(x - 1, 0), x + width + 1)
    if (height, width) != region.shape:
        out.fill(0)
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
