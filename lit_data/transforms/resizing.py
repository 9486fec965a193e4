"""Antialiased resizing: Pillow's result to within two levels, several times faster.

Pillow filters along the rows, rounds, and filters along the columns. torch has both passes for
bytes, but the first is three times as slow as the second. So the image is transposed for it, and
both run as the fast one. On the way back the channels can be pulled apart at no cost.

Nearest-neighbour resizing is done by tables of source positions, which also carry boxes along.
"""

from functools import cache, lru_cache
from typing import Literal

import cv2
import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from lit_data.arrays import Array, Rect, Size, size_of

Filter = Literal["bilinear", "bicubic", "lanczos"]
_FAST_UNIT = 4  # torch's vectorised kernel takes a line as pixels of 4 bytes, or else of 3.


def resize(image: Array, size: Size, method: Filter, *, planar: bool = False) -> Array:
    """Resize an `[H, W, C]` uint8 image.

    One that has the size already is returned as it is. `planar` stores the result channel by
    channel, as batches do; the shape stays `[H, W, C]`.
    """
    return image if size_of(image) == size else resize_all(image[None], size, method, planar)[0]


def resize_all(
    images: Array, size: Size, method: Filter, planar: bool, kept: Rect | None = None
) -> Array:
    """Resize `[N, H, W, C]` images, and return all of each or only the part that is `kept`."""
    (count, height, width, channels), (new_height, new_width) = images.shape, size
    top, left, kept_height, kept_width = kept = kept or Rect(0, 0, *size)
    if method == "lanczos" and not _torch_has_lanczos():
        return np.stack([kept.cut(_lanczos_with_pillow(image, size)) for image in images])
    rows = images.reshape(count, height, width * channels)
    if filters_vertically_first((height, width), size):
        rows = _resample(np.require(rows, requirements=["C", "W"]), new_height, method)
        rows, top, height, new_height = rows[:, top:][:, :kept_height], 0, kept_height, kept_height

    columns = cv2.transpose(rows.reshape(count * height, -1)).reshape(1, width, -1)
    columns = _resample(columns, new_width, method)[0, left : left + kept_width]
    if planar:
        padded_width = kept_width + -kept_width % _FAST_UNIT
        planes = np.empty((channels * count * height, padded_width), np.uint8)
        cv2.transpose(columns, planes[:, :kept_width])
        planes = _resample(planes.reshape(-1, height, padded_width), new_height, method)
        resized = planes.reshape(channels, count, new_height, -1).transpose(1, 2, 3, 0)
    else:
        rows = cv2.transpose(columns.reshape(kept_width * channels, -1)).reshape(count, height, -1)
        resized = _resample(rows, new_height, method).reshape(count, new_height, -1, channels)
    return resized[:, top : top + kept_height, :kept_width]


def filters_vertically_first(size: Size, new_size: Size) -> bool:
    """Apply Pillow's rule for the order of the passes, which shows in the rounding."""
    return size[0] - new_size[0] > max(0, 2 * (size[1] - new_size[1]))


def _resample(stacks: Array, count: int, method: Filter) -> Array:
    """Filter each of `[stacks, lines, length]` across its lines, to get `count` of them."""
    depth, lines, length = stacks.shape
    if lines == count:
        return stacks
    unit = _FAST_UNIT if length % _FAST_UNIT == 0 else 3 if length % 3 == 0 else 1
    pixels = torch.from_numpy(stacks.reshape(depth, lines, -1, unit).transpose(0, 3, 1, 2))
    resampled = interpolate(pixels, (count, length // unit), mode=method, antialias=True)
    return resampled.numpy().transpose(0, 2, 3, 1).reshape(depth, count, length)


@cache
def _torch_has_lanczos() -> bool:
    probe = torch.zeros(1, 3, 2, 2, dtype=torch.uint8)
    try:
        interpolate(probe, (4, 4), mode="lanczos", antialias=True)
    except (NotImplementedError, ValueError):
        return False
    return True


def _lanczos_with_pillow(image: Array, size: Size) -> Array:
    def resized(pixels: Array) -> Array:
        return np.array(Image.fromarray(pixels).resize(size[::-1], Image.Resampling.LANCZOS))

    if image.shape[2] == 3:
        return resized(image)
    # Pillow would take a second or fourth channel for alpha, and weight the others by it.
    return np.dstack([resized(image[..., channel]) for channel in range(image.shape[2])])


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
