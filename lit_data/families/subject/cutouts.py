"""A subject by itself: on white or on a background, then augmented."""

import math
from dataclasses import dataclass, field

import cv2
import numpy as np

from lit_data.arrays import Array, size_of
from lit_data.families.subject.framing import MIDDLE, CropPlace, offset_at
from lit_data.transforms.geometry import covering_size
from lit_data.transforms.masks import fill_outside
from lit_data.transforms.pixels import interleaved
from lit_data.transforms.resizing import pick, resize, torch_taps
from lit_data.transforms.warps import Warp

MAX_DEGREES = 10
DISTORTION = 0.5
SHARE_OF_BACKGROUND = 0.5
_WHITE = 255


@dataclass(frozen=True)
class SubjectDraws:
    """The random choices for one subject image. Places are as in `framing.CropPlace`.

    Attributes:
        background: Which background, from 0 to under 1.
        background_crop: Which square of it.
        position: Where the subject lies on that square.
        warp: The flip, rotation and perspective.
        crop: Which square of the warped image, which can be a pixel off square.
    """

    background: float = 0.0
    background_crop: CropPlace = MIDDLE
    position: CropPlace = MIDDLE
    warp: Warp = field(default_factory=Warp)
    crop: CropPlace = (0.0, 0.0)

    @classmethod
    def draw(cls, rng: np.random.Generator, augment: bool) -> "SubjectDraws":
        """Draw all choices. Without `augment`, those of the background stay the same."""
        background_crop, position, crop = map(tuple, rng.random((3, 2)).tolist())
        background, warp = rng.random(), Warp.draw(rng, MAX_DEGREES, DISTORTION)
        if not augment:
            return cls(background, background_crop, position)
        return cls(background, background_crop, position, warp, crop)


def on_white(pixels: Array, mask: Array) -> Array:
    """Whiten what is outside a mask, and pad both ends of the shorter side by half the gap."""
    height, width = size_of(pixels)
    rows, columns = max(0, width - height) // 2, max(0, height - width) // 2
    alone, borders = fill_outside(interleaved(pixels), mask, _WHITE), (rows, rows, columns, columns)
    return cv2.copyMakeBorder(alone, *borders, cv2.BORDER_CONSTANT, value=(_WHITE,) * 3)


def on_background(pixels: Array, mask: Array, background: Array, position: CropPlace) -> Array:
    """Scale a box to half the area of a square background, and blend its masked part in."""
    side = len(background)
    scale = math.sqrt(SHARE_OF_BACKGROUND * side * side / mask.size)
    height, width = (min(side, max(1, int(length * scale))) for length in mask.shape)
    top, left = offset_at(position[0], 0, side - height), offset_at(position[1], 0, side - width)

    # As a fourth channel, the mask is resized at no extra cost.
    layers = interleaved(pixels, mask.view(np.uint8) * _WHITE)
    layers = resize(layers, (height, width), "bilinear")
    subject, opacity = cv2.cvtColor(layers, cv2.COLOR_RGBA2RGB), layers[..., 3].astype(np.float32)

    scene = background.copy()
    behind = scene[top : top + height, left : left + width]
    behind[:] = cv2.blendLinear(subject, behind, opacity, _WHITE - opacity)
    return scene


def augmented(image: Array, draws: SubjectDraws, side: int) -> Array:
    """Warp an image, resize its shorter side by nearest neighbour, and crop a square."""
    image = draws.warp.apply(image)
    if size_of(image) == (side, side):
        return image
    height, width = covering_size(size_of(image), (side, side))
    top = offset_at(draws.crop[0], 0, height - side)
    left = offset_at(draws.crop[1], 0, width - side)
    rows, columns = torch_taps(image.shape[0], height), torch_taps(image.shape[1], width)
    return pick(image, rows[top : top + side], columns[left : left + side])
