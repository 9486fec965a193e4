"""The array types that pass between layers, and what all layers do with them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
"""Any NumPy array. Images are `[H, W, 3]` uint8 RGB unless a docstring says otherwise."""

Size = tuple[int, int]
"""Height and width, in that order."""


def size_of(image: Array) -> Size:
    """Return the height and width of an `[H, W, ...]` array."""
    return image.shape[0], image.shape[1]


def in_slots(values: Array, slots: int) -> Array:
    """Pad an array with zeros to a number of rows."""
    padded = np.zeros((slots, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded


def is_planar(images: Array) -> bool:
    """Tell whether `[..., H, W, C]` images are stored channel by channel, not pixel by pixel."""
    return images.strides[-2] == images.itemsize < images.strides[-1]


def planar_zeros(*shape: int) -> Array:
    """Return black `[..., H, W, C]` images that are stored channel by channel, as batches are."""
    return np.moveaxis(np.zeros((*shape[:-3], shape[-1], *shape[-3:-1]), np.uint8), -3, -1)


def evenly_spaced(size: int, count: int) -> list[int]:
    """Return up to `count` numbers spread over `range(size)`, with the first and the last."""
    return sorted({i * (size - 1) // (count - 1) for i in range(count)}) if size else []
