"""Aspect buckets: their names, their sizes, and how an image is fitted to one."""

import math
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array, Rect, Size, SourceImage, size_of
from lit_data.errors import LitDataError
from lit_data.transforms.geometry import CENTER, Place
from lit_data.views.description import View

# Spreadsheets take 16:9 for a time of day, and save it as 16:09 or 16:09:00.
_RATIO = re.compile(r"(\d+(?:\.\d+)?) *[:x/] *(\d+(?:\.\d+)?)(?::00)?")
_MAX_RATIO = 100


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

    @property
    def ratio(self) -> float:
        """The width divided by the height."""
        return self.width / self.height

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


def aspects_of(buckets: bool | Sequence[str]) -> tuple[Aspect, ...]:
    """Check a `buckets` argument that may list its ratios."""
    if not isinstance(buckets, Sequence):
        return STANDARD_ASPECTS if buckets else STANDARD_ASPECTS[:1]
    try:
        aspects = [
            Aspect.parse(str(each))
            for each in ([buckets] if isinstance(buckets, str) else buckets or [""])
        ]
    except ValueError as error:
        raise LitDataError(f"`buckets`: {error}. In YAML, put each ratio in quotes.") from None
    return tuple(dict.fromkeys(aspects))


def nearest_aspects(
    widths: Array, heights: Array, aspects: Sequence[Aspect] = STANDARD_ASPECTS
) -> Array:
    """Return each size's place among some aspects. An unknown size, NaN, gets the first."""
    logs = np.log([aspect.ratio for aspect in aspects])
    order = logs.argsort()
    borders = (logs[order[:-1]] + logs[order[1:]]) / 2
    ratios = np.log(widths / heights)
    return np.where(np.isnan(ratios), 0, order[borders.searchsorted(ratios)])


@dataclass(frozen=True)
class BucketFraming:
    """The options that decide a sample's height and width.

    A bucket's size is rounded, so its ratio is not quite the aspect's. STARFlow crops to the aspect
    and lets the resizing `stretch` the difference away. Otherwise the crop has the size's ratio.
    """

    image_size: int
    multiple: int
    buckets: bool
    stretch: bool = True

    def size(self, aspect: Aspect) -> Size:
        """Return a bucket's height and width, which give about `image_size` squared pixels."""
        area, ratio = self.image_size**2, aspect.ratio
        return self._rounded(math.sqrt(area / ratio)), self._rounded(math.sqrt(area * ratio))

    def fit(self, image: SourceImage, aspect: Aspect, place: Place = CENTER) -> View:
        """Cut the largest crop for an aspect, and resize it to that bucket's size."""
        window = self._crop(size_of(image), aspect, place)
        return View.of(image, self.size(aspect), "bilinear", window=window)

    def resized_offsets(self, size: Size, aspect: Aspect, place: Place, flip: bool) -> Size:
        """Return where `fit`'s result lies in the whole image, resized and mirrored as it is."""
        top, left, rows, columns = self._crop(size, aspect, place)
        left, (height, width) = size[1] - columns - left if flip else left, self.size(aspect)
        return round(top * height / rows), round(left * width / columns)

    def _crop(self, size: Size, aspect: Aspect, place: Place) -> Rect:
        shape = aspect if self.stretch else Aspect(*self.size(aspect)[::-1])
        rows, columns = shape.crop_size(size)
        top, left = round((size[0] - rows) * place[0]), round((size[1] - columns) * place[1])
        return Rect(top, left, rows, columns)

    def _rounded(self, length: float) -> int:
        return max(1, round(length / self.multiple)) * self.multiple
