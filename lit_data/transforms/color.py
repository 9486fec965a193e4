"""Colour jitter, with the pixels that torchvision gives for Pillow images."""

from dataclasses import dataclass

import numpy as np
from PIL import Image, ImageEnhance

from lit_data.arrays import Array


@dataclass(frozen=True)
class ColorShift:
    """One draw of colour jitter.

    Attributes:
        brightness: A factor for the levels.
        hue: A turn of the colour wheel, from -0.5 to 0.5.
    """

    brightness: float
    hue: float

    @classmethod
    def draw(cls, rng: np.random.Generator, brightness: float, hue: float) -> "ColorShift":
        """Draw a factor within `brightness` of 1, and a turn within `hue` of 0."""
        return cls(rng.uniform(1 - brightness, 1 + brightness), rng.uniform(-hue, hue))

    def apply(self, pixels: Array) -> Array:
        """Change the brightness, then the hue, of `[..., 3]` uint8 RGB pixels."""
        if not pixels.size:
            return pixels
        image = Image.fromarray(pixels.reshape(1, -1, 3))
        image = ImageEnhance.Brightness(image).enhance(self.brightness)
        if self.hue:  # The way through HSV rounds, so it is not taken for nothing.
            turn = int(self.hue * 255)
            table = [(level + turn) % 256 for level in range(256)] + 2 * list(range(256))
            image = image.convert("HSV").point(table).convert("RGB")
        return np.array(image).reshape(pixels.shape)


def shift_by_mask(
    image: Array, mask: Array, foreground: ColorShift, background: ColorShift
) -> Array:
    """Shift the two parts of an image differently, and blend them by an `[H, W]` uint8 mask."""
    pixels, levels = image.reshape(-1, 3), mask.reshape(-1)
    blend = np.zeros(pixels.shape, np.uint16)
    for shift, weights in ((foreground, levels), (background, 255 - levels)):
        used = np.flatnonzero(weights)  # Only pixels on a grey edge are converted twice.
        blend[used] += shift.apply(pixels.take(used, 0)) * weights[used, None].astype(np.uint16)
    return ((blend + 127) // 255).astype(np.uint8).reshape(image.shape)
