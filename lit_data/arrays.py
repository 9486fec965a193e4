"""The array types that pass between layers, and what all layers do with them."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

KeyT = TypeVar("KeyT")
ItemT = TypeVar("ItemT")
ResultT = TypeVar("ResultT")

Array = NDArray[Any]
"""Any NumPy array. Images are `[H, W, 3]` uint8 RGB unless a docstring says otherwise."""

Size = tuple[int, int]
"""Height and width, in that order."""


class Rect(NamedTuple):
    """A part of an image, in whole pixels."""

    top: int
    left: int
    height: int
    width: int

    @classmethod
    def around(cls, parts: Sequence["Rect"]) -> "Rect":
        """Return the smallest part that holds some others."""
        top, left = min(part.top for part in parts), min(part.left for part in parts)
        bottom = max(part.top + part.height for part in parts)
        return cls(top, left, bottom - top, max(part.left + part.width for part in parts) - left)

    @property
    def size(self) -> Size:
        """The height and width."""
        return self.height, self.width

    def scaled(self, factor: int) -> "Rect":
        """Return the same part of an image that is so many times as high and wide."""
        return Rect(*(length * factor for length in self))

    def cut(self, image: Array) -> Array:
        """Return a view of this part of an `[H, W, ...]` array."""
        top, left, height, width = self
        return image[top : top + height, left : left + width]


class LazyImage:
    """An RGB image whose size is known, and which is decoded when `pixels_of` first asks."""

    decoded: Array | None = None

    def __init__(self, size: Size, decode: Callable[[], Array]) -> None:
        self.shape, self._decode = (*size, 3), decode

    def decode(self) -> Array:
        """Return its pixels, and do not keep them."""
        return self._decode()


SourceImage = Array | LazyImage
"""An image that may not be decoded yet."""


def pixels_of(image: SourceImage) -> Array:
    """Return an image as an array. Decoding it may raise `BadSampleError`."""
    if not isinstance(image, LazyImage):
        return image
    if image.decoded is None:
        image.decoded = image.decode()
    return image.decoded


def size_of(image: SourceImage) -> Size:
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


def evenly_spaced(size: int, count: int) -> list[int]:
    """Return up to `count` numbers spread over `range(size)`, with the first and the last."""
    return sorted({i * (size - 1) // (count - 1) for i in range(count)}) if size else []


def narrowed(numbers: Array) -> Array:
    """Return integers from 0 up in the smallest type that holds them."""
    return numbers.astype(np.min_scalar_type(int(numbers.max(initial=0))), copy=False)


def earlier_equals(values: Array) -> Array:
    """Count for each value how many before it are equal to it."""
    order = values.argsort(kind="stable")
    counts = np.empty(len(values), np.int32)
    counts[order] = np.arange(len(values)) - values[order].searchsorted(values[order])
    return counts


def places_among(known: Array, keys: Array) -> Array:
    """Return the place of each key among some distinct ones, or -1."""
    if np.array_equal(known[: len(keys)], keys):  # As when the data has not changed.
        return np.arange(len(keys))
    order, key_order = known.argsort(), keys.argsort()  # Searching in order is much faster.
    places = np.empty(len(keys), np.int64)
    places[key_order] = np.append(order, -1)[places_in_sorted(known[order], keys[key_order])]
    return places


def places_in_sorted(known: Array, keys: Array) -> Array:
    """Return the place of each key among some sorted ones, or -1."""
    if not len(known):
        return np.full(len(keys), -1)
    places = known.searchsorted(keys).clip(max=len(known) - 1)
    return np.where(known[places] == keys, places, -1)


def by_groups(
    work: Callable[[KeyT, list[ItemT]], list[ResultT]], keys: list[KeyT], items: list[ItemT]
) -> list[ResultT]:
    """Call a function once for all items of each key, and return the results in their order."""
    groups = defaultdict[KeyT, list[ItemT]](list)
    for key, item in zip(keys, items, strict=True):
        groups[key].append(item)
    results = {key: iter(work(key, own)) for key, own in groups.items()}
    return [next(results[key]) for key in keys]


class Numbering(dict[Any, int]):
    """Numbers its keys in the order in which they are first looked up."""

    def __missing__(self, key: Any) -> int:
        return self.setdefault(key, len(self))


class ListedInteger(int):
    """An integer of a column with gaps. It is collated into a list, even in a batch without any."""
