"""Choosing an image's regions, and describing the views that student and teacher see."""

import numbers
from dataclasses import dataclass
from functools import cache, lru_cache
from typing import Annotated, Literal, NamedTuple

import numpy as np
import torch
from msgspec import Meta

from lit_data.arrays import Array, Size, SourceImage, in_slots
from lit_data.checks import PositiveInt, checked
from lit_data.datasets.base import Sample
from lit_data.transforms.geometry import (
    clip,
    grown_corners,
    overlaps_image,
    pixel_boxes,
    to_corner_and_size,
    to_corners,
)
from lit_data.views.pixel_work import Views, letterboxed, letterboxed_crops

CONTEXT_SCALE = 1.5
"""How much larger than an annotated box its crop is."""


DIFFUSION_TEACHER = "sd_dino"
TEACHER_PATCH_SIZES = {
    "dino-B-8": 8,
    "dino-B-16": 16,
    "dinov2-B": 14,
    "dinov2-L": 14,
    "sam-B": 16,
    "sam-L": 16,
    DIFFUSION_TEACHER: 14,
}


class Regions(NamedTuple):
    """`[n, 4]` xyxy boxes in source pixels, and their integer crop boxes."""

    boxes: Array
    crop_boxes: Array

    def take(self, chosen: Array) -> "Regions":
        """Return some of the regions, in the given order."""
        return Regions(self.boxes[chosen], self.crop_boxes[chosen])


@dataclass(frozen=True)
class BoxFilter:
    """Accepts boxes whose area lies between those of two squares."""

    min_size: float
    max_size: float

    def accepts(self, xywh: Array) -> Array:
        """Tell which of `[n, 4]` boxes to keep."""
        areas = xywh[:, 2] * xywh[:, 3]
        return np.asarray((self.min_size**2 <= areas) & (areas <= self.max_size**2))


@cache
def grid_shapes(max_split: int) -> list[Size]:
    """List the grids to draw from, as rows and columns. Neither is over twice the other."""
    return [
        (rows, columns)
        for rows in range(1, max_split + 1)
        for columns in range((rows + 1) // 2, min(2 * rows, max_split) + 1)
    ]


def grid_cells(size: Size, shape: Size, crop_scale: float) -> Regions:
    """Return every cell of a grid over an image, row by row."""
    height, width = size
    boxes = (_unit_cells(shape) * np.array([width, height] * 2, np.float32)).astype(np.float64)
    crops = grown_corners(to_corner_and_size(boxes), crop_scale) if crop_scale > 1 else boxes
    return Regions(boxes, pixel_boxes(crops, size))


def with_context(size: Size, xywh: Array) -> Regions:
    """Return annotated boxes clipped to the image, with crops that show their surroundings."""
    crops = grown_corners(xywh, CONTEXT_SCALE)
    return Regions(clip(to_corners(xywh), size), pixel_boxes(crops, size))


def proposals(size: Size, xywh: Array, box_filter: BoxFilter) -> Regions:
    """Return an image's acceptable boxes, or its top left sixteenth if it has none."""
    xywh = xywh[box_filter.accepts(xywh) & overlaps_image(xywh, size)]
    if len(xywh):
        return with_context(size, xywh)
    corner = np.array([[0, 0, size[1] / 4, size[0] / 4]])
    return Regions(corner, pixel_boxes(np.floor(corner), size))


@lru_cache(256)
def _unit_cells(shape: Size) -> Array:
    # Use torch's float32 steps, which decide which way an edge at half a pixel rounds.
    ys, xs = (torch.linspace(0, 1, count + 1, dtype=torch.float32).tolist() for count in shape)
    cells = [(xs[x], ys[y], xs[x + 1], ys[y + 1]) for y, x in np.ndindex(shape)]
    return np.array(cells, np.float32)


@dataclass(frozen=True)
class ViewSizes:
    """The sizes of a sample's views, and the functions that describe them.

    Attributes:
        image_size: The side of the student's view.
        crop_size: The side of each crop.
        patches: The student's patches along a side.
        teacher_size: The side of the teacher's view, if there is one.
        diffusion: Whether a diffusion model sees the image too.
    """

    image_size: int
    crop_size: int
    patches: int
    teacher_size: int | None
    diffusion: bool

    @classmethod
    def of(
        cls, image_size: int, crop_size: int, patch_size: int, teacher: str | int | None
    ) -> "ViewSizes":
        """Check the options. The teacher's view gets as many patches as the student's."""
        image_size = checked("image_size", image_size, Annotated[int, Meta(ge=int(patch_size))])
        patches = image_size // int(patch_size)
        if teacher is None:
            teacher_size = None
        elif isinstance(teacher, numbers.Integral):
            teacher_size = patches * checked("teacher", teacher, PositiveInt)
        else:
            name = checked("teacher", str(teacher), Literal[*TEACHER_PATCH_SIZES])
            teacher_size = patches * TEACHER_PATCH_SIZES[name]
        return cls(image_size, int(crop_size), patches, teacher_size, teacher == DIFFUSION_TEACHER)

    def student(self, image: SourceImage) -> Views:
        """Return the student's view."""
        return letterboxed(image, self.image_size)

    def student_and_teacher(self, image: SourceImage, prefix: str = "") -> Sample:
        """Return `image` and, if there is a teacher, `teacher_image`."""
        views = {f"{prefix}image": self.student(image)}
        if self.teacher_size is not None:
            views[f"{prefix}teacher_image"] = letterboxed(image, self.teacher_size)
        return views

    def boxes(self, xyxy: Array, size: Size, slots: int) -> Sample:
        """Return `boxes`, as fractions of the student's view, and `box_valid`."""
        scale = np.float32(self.image_size / max(size))
        fractions = xyxy.astype(np.float32) * scale / np.float32(self.image_size)
        return {
            "boxes": in_slots(np.minimum(fractions, 1), slots),  # Rounding can overshoot.
            "box_valid": np.arange(slots) < len(xyxy),
        }

    def crops(self, image: SourceImage, crop_boxes: Array, slots: int) -> Views:
        """Return so many squares, with some boxes centred in the first ones."""
        return letterboxed_crops(image, crop_boxes, self.crop_size, slots)
