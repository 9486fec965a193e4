"""Resizing, cropping, padding and mirroring `[H, W, C]` uint8 pictures."""

import math
from functools import cache
from typing import Literal

import cv2
import numpy as np
import torch
from PIL import Image
from torch.nn.functional import interpolate

from lit_data.arrays import Array, Size, size_of

Filter = Literal["bilinear", "bicubic", "lanczos"]
_OPENCV_MAX_CHANNELS = 128


def resize(image: Array, size: Size, method: Filter) -> Array:
    """Resize with antialiasing: Pillow's result to within two levels, several times faster."""
    height, width = image.shape[:2]
    if (height, width) == size:
        return image
    if method == "lanczos" and not _torch_has_lanczos():
        return _lanczos_with_pillow(image, size)
    pixels = torch.from_numpy(np.require(image, requirements=["C", "W"]))
    # Only this channels-last uint8 form reaches torch's vectorised kernel.
    pixels = pixels[None].permute(0, 3, 1, 2)
    # The two passes round between them, so their order shows. This is Pillow's rule for it.
    if height - size[0] > max(0, 2 * (width - size[1])):
        pixels = interpolate(pixels, (size[0], width), mode=method, antialias=True)
    resized = interpolate(pixels, size, mode=method, antialias=True)
    return resized[0].permute(1, 2, 0).numpy()


def covering_size(size: Size, target: Size) -> Size:
    """Scale a height and width just enough to cover a target, truncating the free side."""
    (height, width), (rows, columns) = size, target
    return max(rows, height * columns // width), max(columns, width * rows // height)


def cover_and_crop(
    image: Array, size: Size, method: Filter, place: tuple[float, float] = (0.5, 0.5)
) -> Array:
    """Resize a picture so that it covers a size, and cut off what is left over.

    Args:
        image: The picture.
        size: The result's height and width.
        method: The filter.
        place: Where the window lies, from the top and from the left, each at least 0 and under 1.
            Uniform values give uniform offsets, and 0.5 gives the centre with floored offsets.
    """
    height, width = covering_size(size_of(image), size)
    top, left = _offset(height - size[0], place[0]), _offset(width - size[1], place[1])
    covering = resize(image, (height, width), method)
    return np.ascontiguousarray(covering[top : top + size[0], left : left + size[1]])


def fitted_size(size: tuple[int, ...], side: int) -> Size:
    """Scale a height and width so that the longer is `side`, rounding half to even."""
    scale = side / max(size[:2])
    return max(1, round(size[0] * scale)), max(1, round(size[1] * scale))


def letterbox(
    image: Array, side: int, *, centered: bool = False, out: Array | None = None
) -> Array:
    """Fit a picture bicubically into a black square.

    Args:
        image: The picture.
        side: The square's side.
        centered: Pad all round, not only on the right and at the bottom.
        out: A black square to draw on, in place of a new one.
    """
    height, width = fitted_size(image.shape, side)
    top, left = ((side - height) // 2, (side - width) // 2) if centered else (0, 0)
    square = np.zeros((side, side, image.shape[2]), np.uint8) if out is None else out
    square[top : top + height, left : left + width] = resize(image, (height, width), "bicubic")
    return square


def mirror(array: Array) -> Array:
    """Mirror a `[..., H, W, C]` array of any type left to right."""
    rows = np.ascontiguousarray(array).reshape(-1, *array.shape[-2:]).view(np.uint8)
    if not array.size or rows.shape[2] > _OPENCV_MAX_CHANNELS:
        return np.flip(array, -2).copy()
    # Moving whole pixels is 40 times as fast as NumPy's strided copy.
    return cv2.flip(rows, 1).reshape(rows.shape).view(array.dtype).reshape(array.shape)


def _offset(slack: int, place: float) -> int:
    """Pick one of `slack + 1` offsets. A place on the border of two gets the lower."""
    return max(0, math.ceil(place * (slack + 1)) - 1)


@cache
def _torch_has_lanczos() -> bool:
    probe = torch.zeros(1, 3, 2, 2, dtype=torch.uint8)
    try:
        interpolate(probe, (4, 4), mode="lanczos", antialias=True)
    except (NotImplementedError, ValueError):
        return False
    return True


def _lanczos_with_pillow(image: Array, size: Size) -> Array:
    def resized(picture: Array) -> Array:
        return np.array(Image.fromarray(picture).resize(size[::-1], Image.Resampling.LANCZOS))

    if image.shape[2] == 3:
        return resized(image)
    # Pillow would take a second or fourth channel for alpha, and weight the others by it.
    return np.dstack([resized(image[..., channel]) for channel in range(image.shape[2])])
