"""Reading the text files that say where a crop lies in its video frame."""

import re
from typing import NamedTuple

from lit_data.errors import BadSampleError
from lit_data.readers.text import open_text
from lit_data.storage.files import Blob

MAX_BYTES = 2**12
MAX_MAGNITUDE = 2**24  # Up to here float32 holds every whole number.

_FLOAT32_MAX = 3.4e38
_COLUMNS = "frame_id x0 y0 crop_w crop_h frame_w frame_h sharpness [label]"
_NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?", re.ASCII)
_COMMENT = re.compile(r"#.*")
_GAP = re.compile(r"\s*;\s*|\s*,\s+|\s+,?")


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

    def mirrored(self) -> "CropBox":
        """Return the same crop's box in the mirrored frame."""
        return self._replace(x0=self.frame_width - self.x0 - self.crop_width)


def stand_in_box(label: int) -> CropBox:
    """Return the box that 3DAnimals gives a crop without one. All of that crop is valid."""
    return CropBox(0, 100, 100, 512, 512, 1920, 1080, 0, label)


def is_stand_in(box: CropBox) -> bool:
    """Tell whether a box is that one, mirrored or not."""
    return stand_in_box(int(box.label)) in (box, box.mirrored())


def parse_box(blob: Blob, default_label: int) -> CropBox:
    """Parse 8 or 9 numbers set apart by spaces, tabs, commas, semicolons or line breaks.

    The frame id ends at its first `_`. A file without a label gets `default_label`.
    """
    fields = _fields(blob)
    if len(fields) not in (8, 9):
        raise _bad_box(blob, f"it has {len(fields)} values, but should have `{_COLUMNS}`")
    fields[0] = fields[0].partition("_")[0]
    for field in fields:
        if not _NUMBER.fullmatch(field):
            raise _bad_box(blob, f"{field[:40]!r} is not a number such as 12 or 3.5")
    box = CropBox(*[*map(float, fields), default_label][:9])
    sides = (box.crop_width, box.crop_height, box.frame_width, box.frame_height)
    if min(sides) < 1 or max(*sides, abs(box.x0), abs(box.y0)) > MAX_MAGNITUDE:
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


def _fields(blob: Blob) -> list[str]:
    if len(blob.data) > MAX_BYTES:
        raise _bad_box(blob, f"it has {len(blob.data)} bytes, but should be one line")
    text = _COMMENT.sub("", open_text(blob.data, errors="replace").read())
    values = text.strip(" \t\r\n,;")
    # Where something else parts the values, a comma inside one must not make two of it.
    spaced = _GAP.split(values) if values else []
    fields = spaced if len(spaced) >= 8 else [part for word in spaced for part in word.split(",")]
    return [field[1:-1] if field[:1] == field[-1:] == '"' else field for field in fields]


def _bad_box(blob: Blob, detail: str) -> BadSampleError:
    return blob.fault("bad box file", detail)
