"""Aspect buckets: their names and sizes, which one a row gets, and how an image is fitted to it."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import product
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array, Rect, Size, SourceImage
from lit_data.errors import LitDataError
from lit_data.plans.buckets import Group
from lit_data.readers.video.timeline import fills, frames_between
from lit_data.sources.selection import Bucket, Grouping
from lit_data.sources.source import Source
from lit_data.sources.unused import SHORT_ENDS
from lit_data.transforms.geometry import CENTER, Place
from lit_data.views.pixel_work import View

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
    @lru_cache(256)  # noqa: B019 (a small value, which every sample asks for)
    def name(self) -> str:
        """The ratio as `width:height`."""
        return f"{self.width:g}:{self.height:g}"

    @property
    def ratio(self) -> float:
        """The width divided by the height."""
        return self.width / self.height

    def size(self, image_size: int, multiple: int) -> Size:
        """Return a height and width of this aspect with about `image_size` squared pixels."""
        area = image_size**2
        sides = math.sqrt(area / self.ratio), math.sqrt(area * self.ratio)
        height, width = (max(1, round(side / multiple)) * multiple for side in sides)
        return height, width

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
    """Number each size's nearest aspect by the logarithm of its ratio. NaN gets the first."""
    logs = np.log([aspect.ratio for aspect in aspects])
    order = logs.argsort()
    borders = (logs[order[:-1]] + logs[order[1:]]) / 2
    ratios = np.log(widths / heights)
    return np.where(np.isnan(ratios), 0, order[borders.searchsorted(ratios)])


@dataclass(frozen=True, slots=True, kw_only=True)
class AspectBucket(Bucket):
    """A bucket that images are cropped and resized to.

    Attributes:
        aspect: Its aspect, which names it in batches.
        crop: The shape of its crops. With that of its `size`, no image is stretched.
        image_size: The one of the DataModule's that it was made for.
    """

    aspect: Aspect
    crop: Aspect
    image_size: int = 0

    @override
    def as_group(self) -> Group:
        shape = self.size[0] / self.size[1]
        return Group(self.name, self.aspect.ratio, shape, self.frames, self.image_size)

    def fit(self, image: SourceImage, place: Place = CENTER) -> View:
        """Cut the largest crop from an image, and resize it."""
        return cropped(image, self.crop, self.size, place)

    def resized_offsets(self, size: Size, place: Place, flip: bool) -> Size:
        """Return the top and left of `fit`'s result in the whole resized and mirrored image."""
        return _framing(self.crop, self.size, size, place)[2][flip]


def cropped(image: SourceImage, crop: Aspect, size: Size, place: Place = CENTER) -> View:
    """Cut the largest crop of an aspect from an image, and resize it bilinearly."""
    window, kept, _ = _framing(crop, size, image.shape[:2], place)
    return View(image, None, window, size, "bilinear", kept)


@lru_cache(256)  # Small images, for which it matters, tend to have one size.
def _framing(crop: Aspect, target: Size, size: Size, place: Place) -> tuple[Rect, Rect, list[Size]]:
    """Return the window, all of the target, and `resized_offsets` without and with a flip."""
    rows, columns = crop.crop_size(size)
    top, left = round((size[0] - rows) * place[0]), round((size[1] - columns) * place[1])
    offsets = [
        (round(top * target[0] / rows), round(each * target[1] / columns))
        for each in (left, size[1] - columns - left)
    ]
    return Rect(top, left, rows, columns), Rect(0, 0, *target), offsets


def aspect_buckets(
    aspects: Sequence[Aspect], image_sizes: Sequence[int], multiple: int, lengths: Sequence[int]
) -> list[AspectBucket]:
    """List buckets by the length of their clips, then by their `image_size`, then by aspect."""
    buckets = []
    for frames, side, aspect in product(lengths or [0], image_sizes, aspects):
        name = aspect.name + f" at {side}" * (len(image_sizes) > 1)
        name += f" {frames} frames" * bool(frames)
        size = aspect.size(side, multiple)
        own: dict[str, Any] = {"aspect": aspect, "crop": Aspect(*size[::-1]), "image_size": side}
        buckets.append(AspectBucket(name, size, 1 / aspect.ratio, frames or None, **own))
    return buckets


@dataclass(frozen=True)
class NearestGrouping(Grouping):
    """Gives each row the nearest aspect, at the largest size and the longest length that it fills.

    Attributes:
        buckets: What `aspect_buckets` returned.
        upscale: Whether rows that are smaller than their bucket stay.
        rate: The frames a second in a clip.
    """

    buckets: Sequence[AspectBucket]
    upscale: bool
    rate: float

    def assign(self, source: Source) -> Array:
        """Return each row's bucket. One that fills no size or no length gets the least."""
        aspects = list(dict.fromkeys(bucket.aspect for bucket in self.buckets))
        size_count = len({bucket.image_size for bucket in self.buckets})
        numbers = nearest_aspects(source.packed["widths"], source.packed["heights"], aspects)
        for _ in range(size_count - 1):
            numbers += ~self.too_small(source, numbers + len(aspects)) * len(aspects)
        for length in sorted({bucket.frames for bucket in self.buckets if bucket.frames})[1:]:
            numbers += self._fill(source, length) * (len(aspects) * size_count)
        return numbers

    @override
    def misfits(self, source: Source, numbers: Array) -> Iterator[tuple[str, Array]]:
        if shortest := self.buckets[0].frames:
            is_short = ~self._fill(source, shortest)
            if source.options.split_videos:
                parts = source.packed["parts"]
                goes_on = np.append(parts[1:] > 0, False)
                yield f"parts of `split_videos` too short for {shortest} frames", is_short & goes_on
                yield SHORT_ENDS, is_short & (parts > 0)
            yield f"videos too short for {shortest} frames", is_short
        if not self.upscale:
            yield "rows smaller than their bucket", self.too_small(source, numbers)

    def _fill(self, source: Source, length: int) -> Array:
        """Tell which videos are long enough for a clip."""
        names = "starts", "ends", "frame_counts", "rates"
        starts, ends, counts, rates = (source.packed[name] for name in names)
        return fills(frames_between(starts, ends, counts, rates)[1], rates, length, self.rate)
