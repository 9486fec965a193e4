"""The names of a frame's files."""

import re
from collections.abc import Callable
from decimal import Decimal
from itertools import pairwise, starmap
from typing import NamedTuple

from lit_data.readers.images.decode import IMAGE_EXTENSIONS
from lit_data.storage.files import join

BACKGROUND = "background_frame.jpg"

_CROP = re.compile(
    rf"(.*)rgb\.({'|'.join(IMAGE_EXTENSIONS)})", re.IGNORECASE | re.DOTALL | re.ASCII
)
_NUMBER = re.compile(r"(\d+(?:\.\d+)?)")  # A frame's, or its second.


class FrameFiles(NamedTuple):
    """Where one frame's files are.

    Attributes:
        crop: The crop's path, such as `/data/horse/train/a/007_rgb.png`.
        name: What all its files start with, from the root on: `horse/train/a/007_`.
        feature_root: The root of the parallel tree that has its features, if one has.
    """

    crop: str
    name: str
    feature_root: str | None

    @property
    def sample_id(self) -> str:
        """The path below the root, less its suffix."""
        return self.name.rstrip("_/") or self.crop.rpartition("/")[2]

    @property
    def background(self) -> str:
        """The path of the folder's whole frame."""
        return join(self.crop.rpartition("/")[0], BACKGROUND)

    def beside(self, suffix: str) -> str:
        """Return the path of the file with another suffix, such as `mask.png`."""
        return stem_of(self.crop) + suffix

    def features(self, channels: int) -> str:
        """Return the path of the feature file."""
        suffix = f"feat{channels}.png"
        if self.feature_root is None:
            return self.beside(suffix)
        return join(self.feature_root, self.name + suffix)


def stem_of(crop: str) -> str:
    """Return a crop's name or path without `rgb` and the file type."""
    return crop[: crop.rindex(".") - len("rgb")]


def crops_in_order(names: list[str], is_sequence: bool) -> list[str]:
    """Pick one crop for each frame from sorted names. A video's go by the numbers in them.

    Single images do so only if their names are numbers, as their order decides their split.
    """
    crops: dict[str, tuple[int, str]] = {}
    for match in filter(None, map(_CROP.fullmatch, names)):
        candidate = (IMAGE_EXTENSIONS.index(match[2].lower()), match[0])
        crops[match[1]] = min(candidate, crops.get(match[1], candidate))
    stems = list(crops)
    if is_sequence or all(stem.rstrip("_").isdecimal() for stem in stems):
        stems.sort(key=numbers_by_value)
    return [crops[stem][1] for stem in stems]


def has_box_files(names: list[str]) -> bool:
    """Tell whether a folder has any. Misnamed ones count, so that they are reported as missing."""
    return any("box.txt" in name.lower() for name in names)


def numbers_by_value(stem: str) -> list[str | Decimal]:
    """Return the sort key that puts `frame_2` before `frame_10`."""
    parts = _NUMBER.split(stem.rstrip("_"))
    return [Decimal(part) if place % 2 else part for place, part in enumerate(parts)]


def gaps_among(count: int, stem_at: Callable[[int], str]) -> list[int]:
    """Return the places of the frames that follow a missing one, in a sequence of `count`.

    Frames may be numbered in any steps, so a gap is a step of over 1.5 times the least.
    """

    def numbers_at(place: int) -> list[Decimal]:
        return list(map(Decimal, _NUMBER.findall(stem_at(place).rpartition("/")[2])))

    def step(before: list[Decimal], after: list[Decimal]) -> Decimal:
        return next((b - a for a, b in zip(before, after, strict=False) if a != b), Decimal(0))

    if count < 3:
        return []
    first = numbers_at(0)
    if step(first, numbers_at(1)) == 1 and step(first, numbers_at(count - 1)) == count - 1:
        return []  # The usual case, without a look at every name.
    steps = list(starmap(step, pairwise(map(numbers_at, range(count)))))
    least = min((each for each in steps if each > 0), default=0)
    return [place for place, each in enumerate(steps, 1) if 2 * each > 3 * least]
