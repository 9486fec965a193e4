"""Random colour shifts and warps, with the pixels that torchvision gives for Pillow images."""

from dataclasses import dataclass

import cv2
import numpy as np
from PIL import Image

from lit_data.arrays import Array, Size, size_of
from lit_data.errors import LitDataError

_CORNERS = np.array([[0, 0], [1, 0], [1, 1], [0, 1]])


@dataclass(frozen=True)
class ColorShift:
    """One draw of colour jitter.

    Attributes:
        brightness: A factor for the levels.
        hue: A shift round the colour wheel, from -0.5 to 0.5.
    """

    brightness: float
    hue: float

    @classmethod
    def draw(cls, rng: np.random.Generator, brightness: float, hue: float) -> "ColorShift":
        """Draw a factor within `brightness` of 1, and a shift within `hue` of 0."""
        return cls(rng.uniform(1 - brightness, 1 + brightness), rng.uniform(-hue, hue))

    def apply(self, pixels: Array) -> Array:
        """Change the brightness, then the hue, of `[..., 3]` uint8 RGB pixels."""
        if not pixels.size:
            return pixels
        # Levels round down. `ImageEnhance` does that only before Pillow 13.1.
        levels = (np.arange(256, dtype=np.float32) * np.float32(self.brightness)).clip(0, 255)
        image = Image.fromarray(cv2.LUT(pixels.reshape(1, -1, 3), levels.astype(np.uint8)))
        if self.hue:  # Converting to HSV rounds, so it is skipped where possible.
            shift = int(self.hue * 255)
            table = [(level + shift) % 256 for level in range(256)] + 2 * list(range(256))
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


@dataclass(frozen=True)
class Warp:
    """A flip, a rotation and a perspective, in this order, as one warp. The default does nothing.

    Attributes:
        flip: Whether to mirror left to right.
        degrees: The anticlockwise rotation about the centre.
        insets: For the perspective, how far each corner moves inwards: x and y as shares of the
            sides, clockwise from the top left.
    """

    flip: bool = False
    degrees: float = 0.0
    insets: tuple[float, ...] | None = None

    @classmethod
    def draw(cls, rng: np.random.Generator, max_degrees: float, distortion: float) -> "Warp":
        """Draw as torchvision's random transforms do, with flip and perspective half the time."""
        flip, tilt = (rng.random(2) < 0.5).tolist()
        insets = tuple(rng.uniform(0, distortion / 2, 8).tolist())
        return cls(flip, rng.uniform(-max_degrees, max_degrees), insets if tilt else None)

    def apply(self, image: Array) -> Array:
        """Warp an image within its own size. What comes into view is black."""
        if self == Warp():
            return image
        _require_exact_warps()
        size = size_of(image)
        matrix = self._rotation(size) @ self._mirroring(size)
        # torchvision's filters: nearest for a rotation, bilinear for a perspective.
        if self.insets is None:
            return cv2.warpAffine(image, matrix[:2], size[::-1], flags=cv2.INTER_NEAREST)
        return cv2.warpPerspective(image, self._perspective(size) @ matrix, size[::-1])

    def _mirroring(self, size: Size) -> Array:
        return np.array([[-1.0, 0, size[1] - 1], [0, 1, 0], [0, 0, 1]]) if self.flip else np.eye(3)

    def _rotation(self, size: Size) -> Array:
        center = (size[1] - 1) / 2, (size[0] - 1) / 2
        return np.vstack([cv2.getRotationMatrix2D(center, self.degrees, 1), [0, 0, 1]])

    def _perspective(self, size: Size) -> Array:
        moved = np.abs(_CORNERS - np.array(self.insets).reshape(4, 2))
        before, after = (np.array(c * size[::-1] - 0.5, np.float32) for c in (_CORNERS, moved))
        return cv2.getPerspectiveTransform(before, after)


def _require_exact_warps() -> None:
    """Fail if another package has put an older OpenCV in place of ours. All are named `cv2`."""
    if (cv2.getVersionMajor(), cv2.getVersionMinor()) < (5, 1):
        raise LitDataError(
            f"OpenCV {cv2.__version__} is installed over the one that lit_data needs, and would "
            "warp to other pixels. Run `pip uninstall opencv-python opencv-contrib-python`, then "
            '`pip install --force-reinstall --no-deps "opencv-python-headless>=5.1"`.'
        )
