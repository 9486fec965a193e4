"""The array types that pass between layers, and what all layers do with them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
"""Any NumPy array. Pictures are `[H, W, 3]` uint8 RGB unless a docstring says otherwise."""

Size = tuple[int, int]
"""Height and width, in that order."""


def size_of(picture: Array) -> Size:
    """Return the height and width of an `[H, W, ...]` array."""
    return picture.shape[0], picture.shape[1]


def in_slots(values: Array, slots: int) -> Array:
    """Pad an array with zeros to a number of rows."""
    padded = np.zeros((slots, *values.shape[1:]), values.dtype)
    padded[: len(values)] = values
    return padded
