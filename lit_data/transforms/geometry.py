"""Fitting, cropping, padding and mirroring `[H, W, C]` uint8 images."""

import math
from collections import defaultdict
from collections.abc import Sequence

import cv2
import numpy as np

from lit_data.arrays import Array, Size, is_planar, planar_zeros, size_of
from lit_data.transforms.resizing import Filter, resize, resize_all

Place = tuple[float, float]
"""Where a crop lies from the top and from the left, each from 0 to under 1."""

CENTER = (0.5, 0.5)

_OPENCV_MAX_CHANNELS = 128


def covering_size(size: Size, target: Size) -> Size:
    """Scale a height and width just enough to cover a target, truncating the free side."""
    (height, width), (rows, columns) = size, target
    return max(rows, height * columns // width), max(columns, width * rows // height)


def cover_and_crop(image: Array, size: Size, method: Filter, place: Place = CENTER) -> Array:
    """Resize an image so that it covers a size, and cut off what is left over.

    A uniform `place` gives uniform offsets, and 0.5 gives the centre with floored offsets.
    """
    covering = resize(image, covering_size(size_of(image), size), method, planar=True)
    return crop_at(covering, size, place)


def crop_at(image: Array, size: Size, place: Place) -> Array:
    """Return a view of a crop, which is placed as in `cover_and_crop`."""
    top, left = crop_offsets(size_of(image), size, place)
    return image[top : top + size[0], left : left + size[1]]


def crop_offsets(whole: Size, size: Size, place: Place) -> tuple[int, int]:
    """Return the top and the left of the crop that `crop_at` takes."""
    return _offset(whole[0] - size[0], place[0]), _offset(whole[1] - size[1], place[1])


def fitted_size(size: tuple[int, ...], side: int) -> Size:
    """Scale a height and width so that the longer is `side`, rounding half to even."""
    scale = side / max(size[:2])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def letterbox(image: Array, side: int, *, centered: bool = False) -> Array:
    """Fit an image bicubically into a black square: at its top left, or `centered`."""
    return np.asarray(letterbox_all([image], side, slots=1, centered=centered)[0])


def letterbox_all(images: Sequence[Array], side: int, *, slots: int, centered: bool) -> Array:
    """Fit RGB images into the first of `[slots, side, side, 3]` black squares."""
    slots_by_size = defaultdict(list)
    for slot, image in enumerate(images):
        slots_by_size[size_of(image)].append(slot)

    squares = planar_zeros(slots, side, side, 3)
    for size, alike in slots_by_size.items():
        height, width = fitted_size(size, side)
        top, left = ((side - height) // 2, (side - width) // 2) if centered else (0, 0)
        stack = np.stack([images[n] for n in alike]) if len(alike) > 1 else images[alike[0]][None]
        fitted = resize_all(stack, (height, width), "bicubic", planar=True)
        for slot, resized in zip(alike, fitted, strict=True):
            squares[slot, top : top + height, left : left + width] = resized
    return squares


def mirror(array: Array) -> Array:
    """Mirror a `[..., H, W, C]` array of any type left to right."""
    if is_planar(array):
        return np.moveaxis(mirror(np.moveaxis(array, -1, -3)[..., None])[..., 0], -3, -1)
    rows = np.ascontiguousarray(array).reshape(-1, *array.shape[-2:]).view(np.uint8)
    if not array.size or rows.shape[2] > _OPENCV_MAX_CHANNELS:
        return np.flip(array, -2).copy()
    # Moving whole pixels is 40 times as fast as NumPy's strided copy.
    return cv2.flip(rows, 1).reshape(rows.shape).view(array.dtype).reshape(array.shape)


def _offset(slack: int, place: float) -> int:
    """Pick one of `slack + 1` offsets. A place on the border of two gets the lower."""
    return max(0, math.ceil(place * (slack + 1)) - 1)
