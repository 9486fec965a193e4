"""Choosing the regions of an image: grid cells or annotated boxes."""

from dataclasses import dataclass
from functools import cache, lru_cache
from typing import NamedTuple

import numpy as np
import torch

from lit_data.arrays import Array, Size
from lit_data.transforms.boxes import (
    clip,
    grown_corners,
    overlaps_image,
    pixel_boxes,
    to_corner_and_size,
    to_corners,
)

CONTEXT_SCALE = 1.5
"""How much larger than an annotated box its crop is."""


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
    # torch's float32 steps, because they decide which way an edge at half a pixel rounds.
    ys, xs = (torch.linspace(0, 1, count + 1, dtype=torch.float32).tolist() for count in shape)
    cells = [(xs[x], ys[y], xs[x + 1], ys[y + 1]) for y, x in np.ndindex(shape)]
    return np.array(cells, np.float32)
