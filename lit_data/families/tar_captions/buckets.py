"""Aspect buckets: their names, their sizes, how an image is fitted to one, and their groups."""

import math
import re
from dataclasses import dataclass
from itertools import product
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array, Size, size_of
from lit_data.families.tar_captions.conditions import Condition
from lit_data.transforms.resizing import resize

# Spreadsheets take 16:9 for a time of day, and save it as 16:09 or 16:09:00.
_RATIO = re.compile(r"(\d+(?:\.\d+)?) *[:x/] *(\d+(?:\.\d+)?)(?::00)?")
_MAX_RATIO = 100
CONDITIONS: tuple[Condition | None, ...] = (None, "camera", "wind", "point")


class Aspect(NamedTuple):
    """A bucket's ratio of width to height."""

    width: float
    height: float

    @classmethod
    def parse(cls, text: str) -> "Aspect":
        """Read `width:height`, or raise `ValueError`."""
        match = _RATIO.fullmatch(text)
        sides = [float(side) for side in match.groups()] if match else []
        if not (sides and all(sides)):
            raise ValueError(f"{text!r} is not width:height, such as 16:9")
        if not 1 / _MAX_RATIO <= sides[0] / sides[1] <= _MAX_RATIO:
            raise ValueError(
                f"{text!r} is narrower than 1:{_MAX_RATIO} or wider than {_MAX_RATIO}:1"
            )
        return cls(*sides)

    @property
    def name(self) -> str:
        """The ratio as `width:height`."""
        return f"{self.width:g}:{self.height:g}"

    def crop_size(self, size: Size) -> Size:
        """Return the height and width of the largest crop of this aspect in an image."""
        height, width = size
        if width * self.height > height * self.width:
            return height, max(1, round(height * self.width / self.height))
        return max(1, round(width * self.height / self.width)), width


STANDARD_ASPECTS = tuple(
    map(Aspect.parse, ("1:1", "2:3", "3:2", "16:9", "9:16", "4:5", "5:4", "21:9", "9:21"))
)
"""The buckets of rows that name none. The square comes first."""


def nearest_aspects(widths: Array, heights: Array) -> Array:
    """Return each size's place in `STANDARD_ASPECTS`. An unknown size, NaN, gets the square."""
    standard = np.log([aspect.width / aspect.height for aspect in STANDARD_ASPECTS])
    order = standard.argsort()
    borders = (standard[order[:-1]] + standard[order[1:]]) / 2
    ratios = np.log(widths / heights)
    return np.where(np.isnan(ratios), 0, order[borders.searchsorted(ratios)])


@dataclass(frozen=True)
class BucketFraming:
    """The options that decide a sample's height and width."""

    image_size: int
    multiple: int
    buckets: bool

    def size(self, aspect: Aspect) -> Size:
        """Return a bucket's height and width, which give about `image_size` squared pixels."""
        area, ratio = self.image_size**2, aspect.width / aspect.height
        return self._rounded(math.sqrt(area / ratio)), self._rounded(math.sqrt(area * ratio))

    def fit(self, image: Array, aspect: Aspect) -> Array:
        """Cut the largest centred crop of an aspect, and resize it to that bucket's size."""
        height, width = size_of(image)
        rows, columns = aspect.crop_size((height, width))
        top, left = round((height - rows) / 2), round((width - columns) / 2)
        crop = image[top : top + rows, left : left + columns]
        return resize(crop, self.size(aspect), "bilinear", planar=True)

    def _rounded(self, length: float) -> int:
        return max(1, round(length / self.multiple)) * self.multiple


class SampleGroup(NamedTuple):
    """A bucket, and the fields that its samples have."""

    aspect: Aspect
    condition: Condition | None
    is_edit: bool

    @property
    def name(self) -> str:
        """The name in `summary()`, such as `16:9` or `16:9 camera`."""
        words = self.aspect.name, self.condition, "edit" if self.is_edit else None
        return " ".join(filter(None, words))


def all_groups(aspects: list[Aspect]) -> list[SampleGroup]:
    """List the groups of some buckets, in the order of `group_numbers`."""
    return [SampleGroup(*traits) for traits in product(aspects, CONDITIONS, (False, True))]


def group_numbers(aspects: Array, conditions: Array, is_edit: Array) -> Array:
    """Number the groups of some rows, given their places among the aspects and `CONDITIONS`."""
    return np.asarray((aspects * len(CONDITIONS) + conditions) * 2 + is_edit, np.int32)
