"""Names for the array types that pass between layers."""

from typing import Any

from numpy.typing import NDArray

Array = NDArray[Any]
"""Any NumPy array. Pictures are `[H, W, 3]` uint8 RGB unless a docstring says otherwise."""

Size = tuple[int, int]
"""Height and width, in that order."""


def size_of(picture: Array) -> Size:
    """Return the height and width of an `[H, W, ...]` array."""
    return picture.shape[0], picture.shape[1]
