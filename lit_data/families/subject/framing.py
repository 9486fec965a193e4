"""Cutting the square out of an image, and carrying its ids and boxes along."""

from collections.abc import Iterable
from dataclasses import dataclass

from lit_data.arrays import Array, Size
from lit_data.families.subject.selection import Box, Subject, SubjectFilter
from lit_data.transforms.geometry import covering_size
from lit_data.transforms.resizing import pick, pillow_taps, resize

CropPlace = tuple[float, float]
"""A choice among offsets from the top and from the left, each at least 0 and under 1."""

MIDDLE: CropPlace = (0.5, 0.5)


def offset_at(place: float, low: int, high: int) -> int:
    """Pick an offset from `low` to `high` inclusive. Uniform places give uniform offsets."""
    return low + int(place * (high - low + 1))


class Frame:
    """A box of the source is resized, and the central square of that is kept."""

    def __init__(self, crop_box: Box, side: int) -> None:
        x0, y0, x1, y1 = self.crop_box = crop_box
        height, width = self.resized = covering_size((y1 - y0, x1 - x0), (side, side))
        top, left = round((height - side) / 2), round((width - side) / 2)
        self.square = slice(top, top + side), slice(left, left + side)
        self.rows = y0 + pillow_taps(y1 - y0, height)[self.square[0]]
        self.columns = x0 + pillow_taps(x1 - x0, width)[self.square[1]]

    def image(self, image: Array) -> Array:
        """Return the square of the image, resized bilinearly."""
        x0, y0, x1, y1 = self.crop_box
        return resize(image[y0:y1, x0:x1], self.resized, "bilinear", planar=True)[self.square]

    def ids(self, ids: Array) -> Array:
        """Return the square of the id map."""
        return pick(ids, self.rows, self.columns)

    def box(self, box: Box) -> Box:
        """Return the first and last pixels that show a box, both of its corners included.

        If none do, the result ends before it starts.
        """
        x0, x1 = self.columns.searchsorted([box[0], box[2] + 1]).tolist()
        y0, y1 = self.rows.searchsorted([box[1], box[3] + 1]).tolist()
        return x0, y0, x1 - 1, y1 - 1


@dataclass(frozen=True)
class SubjectFraming:
    """How frames are chosen, and what a box needs in order to outlast one."""

    side: int
    center_crop: bool
    limits: SubjectFilter

    def frame(self, size: Size, bounds: Box, place: CropPlace = MIDDLE) -> Frame:
        """Return a square of the shorter side that holds `bounds`, or else the central one."""
        (height, width), short = size, min(size)
        tops = max(0, bounds[3] - short), min(bounds[1], height - short)
        lefts = max(0, bounds[2] - short), min(bounds[0], width - short)
        if self.center_crop or tops[0] > tops[1] or lefts[0] > lefts[1]:
            return Frame((0, 0, width, height), self.side)
        top, left = offset_at(place[0], *tops), offset_at(place[1], *lefts)
        return Frame((left, top, left + short, top + short), self.side)

    def survivors(self, frame: Frame, subjects: Iterable[Subject]) -> list[Subject]:
        """Return the subjects that a frame leaves usable, with their boxes in its square."""
        carried = (subject._replace(box=frame.box(subject.box)) for subject in subjects)
        return [subject for subject in carried if self._is_usable(subject.box)]

    def _is_usable(self, box: Box) -> bool:
        width, height, limits = max(0, box[2] - box[0]), max(0, box[3] - box[1]), self.limits
        return (
            width * height > limits.min_cropped_area
            and limits.min_cropped_aspect < height / width < limits.max_cropped_aspect
        )
