"""One frame's files: their names, the box that places its crop, and the maps made from them."""

import re
from collections.abc import Callable
from decimal import Decimal
from itertools import pairwise, starmap
from typing import NamedTuple

import cv2
import numpy as np
from PIL import Image

from lit_data.arrays import Array, Size
from lit_data.errors import BadSampleError
from lit_data.readers.images.decode import IMAGE_EXTENSIONS
from lit_data.readers.text import open_text
from lit_data.storage.files import Blob, join
from lit_data.transforms.geometry import torch_taps

BACKGROUND = "background_frame.jpg"

_CROP = re.compile(
    rf"(.*)rgb\.({'|'.join(IMAGE_EXTENSIONS)})", re.IGNORECASE | re.DOTALL | re.ASCII
)
_NUMBER = re.compile(r"(\d+(?:\.\d+)?)")  # In a name: the frame's number, or its time.

_MARGIN_PERCENT = 2
_MAX_BOX_BYTES = 2**12
_MAX_MAGNITUDE = 2**24  # Up to here float32 holds every whole number.
_FLOAT32_MAX = 3.4e38
_COLUMNS = "frame_id x0 y0 crop_w crop_h frame_w frame_h sharpness [label]"
_BOX_VALUE = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_COMMENT = re.compile(r"#.*")
_GAP = re.compile(r"\s*;\s*|\s*,\s+|\s+,?")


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
    """Pick one crop for each frame from sorted names, and order a video's by their numbers.

    Single images keep their order, which decides their split, unless all their names are numbers.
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
    """Tell whether a folder has box files. Misnamed ones count, and are then reported missing."""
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


class CropBox(NamedTuple):
    """A crop's place, in pixels of its frame. It may reach outside the frame."""

    frame_id: float
    x0: float
    y0: float
    crop_width: float
    crop_height: float
    frame_width: float
    frame_height: float
    sharpness: float
    label: float

    @property
    def frame_size(self) -> Size:
        """The height and width of the whole frame."""
        return int(self.frame_height), int(self.frame_width)

    def mirrored(self) -> "CropBox":
        """Return the same crop's box in the mirrored frame."""
        return self._replace(x0=self.frame_width - self.x0 - self.crop_width)


def stand_in_box(label: int) -> CropBox:
    """Return the box that 3DAnimals gives a crop without one. All of that crop is valid."""
    return CropBox(0, 100, 100, 512, 512, 1920, 1080, 0, label)


def is_stand_in(box: CropBox) -> bool:
    """Tell whether a box is a `stand_in_box`, mirrored or not."""
    return stand_in_box(int(box.label)) in (box, box.mirrored())


def parse_box(blob: Blob, default_label: int) -> CropBox:
    """Parse 8 or 9 numbers set apart by spaces, tabs, commas, semicolons or line breaks.

    The frame id ends at its first `_`. A file without a label gets `default_label`.
    """
    fields = _box_fields(blob)
    if len(fields) not in (8, 9):
        raise _bad_box(blob, f"it has {len(fields)} values, but should have `{_COLUMNS}`")
    fields[0] = fields[0].partition("_")[0]
    for field in fields:
        if not _BOX_VALUE.fullmatch(field):
            raise _bad_box(blob, f"{field[:40]!r} is not a number such as 12 or 3.5")
    box = CropBox(*[*map(float, fields), default_label][:9])
    sides = (box.crop_width, box.crop_height, box.frame_width, box.frame_height)
    if min(sides) < 1 or max(*sides, abs(box.x0), abs(box.y0)) > _MAX_MAGNITUDE:
        found = "a crop of {:g} x {:g} in a frame of {:g} x {:g}".format(*sides)
        raise _bad_box(blob, f"{found} at {box.x0:g}, {box.y0:g} is out of range")
    if max(map(abs, box)) > _FLOAT32_MAX:
        raise _bad_box(blob, f"{max(map(abs, box)):g} is out of range")
    if box.label % 1:
        raise _bad_box(blob, f"its label, {box.label:g}, is not a whole number")
    if box.crop_width * box.crop_height > blob.max_pixels:
        detail = f"a crop of {box.crop_width:g} x {box.crop_height:g} is over `max_pixels`"
        raise _bad_box(blob, detail)
    return box


def _box_fields(blob: Blob) -> list[str]:
    if len(blob.data) > _MAX_BOX_BYTES:
        raise _bad_box(blob, f"it has {len(blob.data)} bytes, but should be one line")
    text = _COMMENT.sub("", open_text(blob.data, errors="replace").read())
    values = text.strip(" \t\r\n,;")
    # Split at bare commas only if nothing else separates the values, so that 3,5 stays one.
    spaced = _GAP.split(values) if values else []
    fields = spaced if len(spaced) >= 8 else [part for word in spaced for part in word.split(",")]
    return [field[1:-1] if field[:1] == field[-1:] == '"' else field for field in fields]


def _bad_box(blob: Blob, detail: str) -> BadSampleError:
    return blob.fault("bad box file", detail)


def resize_mask(mask: Array, side: int) -> Array:
    """Resize an `[H, W]` mask to a square, taking the nearest pixels as Pillow does."""
    if mask.shape == (side, side):
        return mask
    return np.array(Image.fromarray(mask).resize((side, side), Image.Resampling.NEAREST))


def resize_flow(flow: Array, side: int) -> Array:
    """Resize `[H, W, 2]` flow to `[2, side, side]`. Its unit is the crop's side, so values stay."""
    return np.stack([cv2.resize(flow[..., axis], (side, side)) for axis in range(2)])


def valid_region(box: CropBox, side: int) -> Array:
    """Return the `[side, side]` pixels of a crop that lie in its frame, less a margin."""
    rows = _inside(int(box.y0), int(box.crop_height), int(box.frame_height), side)
    columns = _inside(int(box.x0), int(box.crop_width), int(box.frame_width), side)
    region = np.zeros((side, side), bool)
    region[rows, columns] = True
    return region


def cut_box(frame: Array, box: CropBox) -> Array:
    """Cut a box from its whole frame, or its mask. What lies outside the frame is black."""
    x, y = int(box.x0), int(box.y0)
    crop = np.zeros((int(box.crop_height), int(box.crop_width), *frame.shape[2:]), np.uint8)
    inside = frame[max(y, 0) : max(y + crop.shape[0], 0), max(x, 0) : max(x + crop.shape[1], 0)]
    top, left = max(-y, 0), max(-x, 0)
    crop[top : top + inside.shape[0], left : left + inside.shape[1]] = inside
    return crop


def untile(sheet: Array, channels: int, path: str) -> Array:
    """Turn RGB tiles that lie side by side into one `[h, w, channels]` map."""
    tiles, width = -(-channels // 3), sheet.shape[1]
    if width % tiles:
        detail = f"its width, {width}, is not that of {tiles} tiles; check `feature_channels`"
        raise BadSampleError(path, "wrong image size", detail)
    return np.concatenate(np.split(sheet, tiles, axis=1), axis=2)[..., :channels]


def _inside(start: int, length: int, frame_length: int, side: int) -> slice:
    """Return the samples along one axis that are valid, placed as torch's `nearest` places them."""
    margin = length * _MARGIN_PERCENT // 100
    first, stop = margin - start, frame_length - margin - start
    if first <= 0 and stop >= length:
        return slice(None)
    return slice(*torch_taps(length, side).searchsorted([first, stop]))
