"""Synthetic images of coloured shapes, with everything known about them."""

from dataclasses import dataclass

import cv2
import numpy as np

from lit_data.arrays import Array, Size
from lit_data.transforms.masks import extent

SHAPES = ("circle", "square", "triangle")
COLORS = {
    "red": (220, 50, 47),
    "yellow": (245, 200, 30),
    "purple": (130, 70, 190),
    "orange": (240, 130, 30),
}
_CORNERS = {"circle": 48, "square": 4, "triangle": 3}


@dataclass(frozen=True)
class Shape:
    """One object of a scene, with the box of its visible part as x, y, width and height."""

    kind: str
    color: str
    box: tuple[int, int, int, int]


@dataclass(frozen=True)
class Scene:
    """Shapes between sky and grass.

    Attributes:
        image: `[H, W, 3]` uint8 RGB.
        instances: `[H, W]` uint8: 0 for the background and i + 1 for `shapes[i]`.
        shapes: The objects.
        horizon: The first row of grass.
    """

    image: Array
    instances: Array
    shapes: list[Shape]
    horizon: int

    def caption(self) -> str:
        """Describe the scene in a sentence."""
        listed = " and ".join(f"one {shape.color} {shape.kind}" for shape in self.shapes)
        return f"A drawing of {listed}."


def draw_scene(rng: np.random.Generator, size: Size, shape_count: int = 3) -> Scene:
    """Draw a scene. Shapes are painted from large to small, and any that is hidden is dropped."""
    height, width = size
    horizon = int(height * rng.uniform(0.3, 0.6))
    is_sky = np.arange(height)[:, None, None] < horizon
    background = np.where(is_sky, (140, 190, 235), (70, 150, 80))
    image = (background + rng.integers(-12, 13, (height, width, 1))).astype(np.uint8)

    instances, shapes = np.zeros(size, np.uint8), []
    drawn = [_draw_outline(rng, size, shrink=0.75**number) for number in range(shape_count)]
    for number, (kind, mask) in enumerate(drawn):
        visible = mask & ~np.any([later for _, later in drawn[number + 1 :]], axis=0)
        if visible.any():
            color = str(rng.choice(list(COLORS)))
            x0, y0, x1, y1 = extent(visible)
            shapes.append(Shape(kind, color, (x0, y0, x1 - x0 + 1, y1 - y0 + 1)))
            image[visible], instances[visible] = COLORS[color], len(shapes)
    return Scene(image, instances, shapes, horizon)


def _draw_outline(rng: np.random.Generator, size: Size, shrink: float) -> tuple[str, Array]:
    kind = str(rng.choice(SHAPES))
    radius = min(size) * rng.uniform(0.25, 0.35) * shrink
    center = [rng.uniform(radius, side - radius) for side in reversed(size)]
    angles = rng.uniform(0, 2 * np.pi) + np.linspace(0, 2 * np.pi, _CORNERS[kind], endpoint=False)
    corners = center + radius * np.stack([np.cos(angles), np.sin(angles)], axis=1)
    mask = cv2.fillPoly(np.zeros(size, np.uint8), [corners.round().astype(np.int32)], (1,))
    return kind, mask.astype(bool)
