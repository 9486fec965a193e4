"""Gathering all that a device needs into one tensor of bytes, which no precision plugin casts."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from lit_data.arrays import Array

T = TypeVar("T")

WORKING_BYTES = 2**29
"""The most memory that a device takes for rendering, beside what it is sent and what it makes."""

_ALIGNMENT = 24  # So that the whole can be viewed as RGB pixels, and as numbers of any type.


class Section(NamedTuple):
    """Where an array lies among the bytes."""

    offset: int
    shape: tuple[int, ...]
    dtype: str

    def read(self, data: Tensor) -> Tensor:
        """View the array, on whatever device the bytes are."""
        dtype: torch.dtype = getattr(torch, self.dtype)
        content = data[self.offset : self.offset + math.prod(self.shape) * dtype.itemsize]
        return content.view(dtype).view(self.shape)


class Parcel:
    """Reserves room for arrays, and later copies them there.

    Attributes:
        size: The bytes that they take.
    """

    def __init__(self) -> None:
        self.size = 0
        self._arrays: list[tuple[int, Array]] = []

    def add(self, array: Array) -> Section:
        """Reserve room for an array."""
        section = Section(self.size, array.shape, array.dtype.name)
        self._arrays.append((self.size, array))
        self.size += array.nbytes + -array.nbytes % _ALIGNMENT
        return section

    def write(self, out: Array) -> None:
        """Fill `size` bytes."""
        for offset, array in self._arrays:
            end = offset + array.nbytes
            np.copyto(out[offset:end].view(array.dtype).reshape(array.shape), array)
            out[end : end + -end % _ALIGNMENT] = 0


def within_memory(items: Sequence[T], bytes_for_each: int) -> Iterator[Sequence[T]]:
    """Cut items into runs that can be worked on at once."""
    count = max(1, WORKING_BYTES // bytes_for_each)
    return (items[start : start + count] for start in range(0, len(items), count))
