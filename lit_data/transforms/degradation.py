"""Making a low-quality copy of an image: blur, shrink, noise, JPEG, enlarge."""

import math
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import simplejpeg

from lit_data.arrays import Array, Size, size_of
from lit_data.checks import require_integer, require_number, require_range
from lit_data.errors import LitDataError
from lit_data.transforms.blur import Blur, blur_and_shrink

_RANGE_BOUNDS: dict[str, dict[str, Any]] = {
    "blur_sigma": {"least": 0.001},
    "blur_angle": {},
    "scale": {"least": 1},
    "noise_sigma": {"least": 0},
    "jpeg_quality": {"least": 1, "most": 100, "kind": int},
}


class DrawnDegradation(NamedTuple):
    """What is done to one image. None leaves a stage out."""

    blur: Blur | None = None
    scale: float | None = None
    noise_sigma: float | None = None
    jpeg_quality: int | None = None

    def small_size(self, size: Size) -> Size:
        """Return the height and width that an image is shrunk to."""
        scale = self.scale or 1
        return max(1, int(size[0] // scale)), max(1, int(size[1] // scale))

    def draw_noise(self, size: Size, rng: np.random.Generator) -> Array | None:
        """Draw the float32 levels to add to an image of some size, once it is shrunk."""
        if not self.noise_sigma:
            return None
        noise = rng.standard_normal((*self.small_size(size), 3), np.float32)
        noise *= self.noise_sigma
        return noise

    def as_fields(self) -> dict[str, float]:
        """Return the values by name, without those of stages that are left out."""
        fields = self._asdict()
        if blur := fields.pop("blur"):
            fields = {
                "sigma_x": blur.sigma_x,
                "sigma_y": blur.sigma_y,
                "angle": blur.angle,
            } | fields
        return {name: value for name, value in fields.items() if value is not None}


@dataclass(frozen=True, kw_only=True)
class Degradation:
    """How low-quality copies are made: blur, shrink, noise, JPEG, then enlarge again.

    The blur is Gaussian, with a reflected border. Both resizes are bilinear without antialiasing,
    the noise is clipped, and the JPEG is 4:2:0. Each value is sampled uniformly from a `(low,
    high)` range. Equal ends fix it, and None switches its stage off.

    Args:
        blur_sigma: The Gaussian's standard deviations, in pixels.
        blur_angle: The rotation of an anisotropic Gaussian, in radians.
        blur_kernel_size: The kernel's side, an odd number.
        isotropic_probability: How often the blur is the same in all directions. Otherwise it has
            two sigmas and an angle.
        scale: What height and width are divided by.
        noise_sigma: The standard deviation of each channel's Gaussian noise, out of 255.
        jpeg_quality: Whole numbers, both ends included.

    Examples:
        >>> from lit_data import Degradation, SuperResolutionDataModule
        >>> from lit_data.testing import write_super_resolution_data
        >>> files = write_super_resolution_data("data")
        >>> x4 = Degradation(scale=(4, 4), noise_sigma=None)
        >>> batch = SuperResolutionDataModule(files.meta_folder, degradation=x4).batch_at(0)
        >>> batch["degradation"]["scale"].tolist()
        [4.0, 4.0, 4.0, 4.0]
    """

    blur_sigma: tuple[float, float] | None = (0.1, 12.0)
    blur_angle: tuple[float, float] = (-math.pi, math.pi)
    blur_kernel_size: int = 41
    isotropic_probability: float = 0.5
    scale: tuple[float, float] | None = (1.0, 12.0)
    noise_sigma: tuple[float, float] | None = (0.0, 15.0)
    jpeg_quality: tuple[int, int] | None = (30, 99)

    def __post_init__(self) -> None:
        for name, bounds in _RANGE_BOUNDS.items():
            if (ends := getattr(self, name)) is not None or name == "blur_angle":
                # Stored again, as checkpoints return lists.
                object.__setattr__(self, name, require_range(name, ends, **bounds))
        require_number("isotropic_probability", self.isotropic_probability, least=0, most=1)
        if not require_integer("blur_kernel_size", self.blur_kernel_size, least=1) % 2:
            raise LitDataError(f"`blur_kernel_size` must be odd; got {self.blur_kernel_size}.")

    def draw(self, rng: np.random.Generator) -> DrawnDegradation:
        """Draw one image's values. Switching a stage off leaves the others' as they are."""
        coin, first, second, angle, scale, noise, quality = rng.random(7).tolist()
        blur = None
        if self.blur_sigma:
            sigma = _between(self.blur_sigma, first)
            blur = Blur(self.blur_kernel_size, sigma, sigma, 0.0)
            if coin >= self.isotropic_probability:
                sigma_y = _between(self.blur_sigma, second)
                blur = blur._replace(sigma_y=sigma_y, angle=_between(self.blur_angle, angle))
        return DrawnDegradation(
            blur=blur,
            scale=_between(self.scale, scale) if self.scale else None,
            noise_sigma=_between(self.noise_sigma, noise) if self.noise_sigma else None,
            jpeg_quality=_integer_between(self.jpeg_quality, quality)
            if self.jpeg_quality
            else None,
        )


def degrade(
    image: Array, drawn: DrawnDegradation, noise: Array | None, enlarge: bool = True
) -> Array:
    """Return a degraded image, by default of the same size. `noise` is from `drawn.draw_noise`."""
    height, width = size_of(image)
    small = blur_and_shrink(image, drawn.blur, drawn.small_size((height, width)))
    if noise is not None:
        small += noise
        small.clip(0, 255, out=small)
    if drawn.jpeg_quality:
        small = through_jpeg(_rounded(small), drawn.jpeg_quality).astype(np.float32)
    if not enlarge:
        return _rounded(small)
    # In floats, because OpenCV's bilinear filter for bytes rounds down too often. And channel by
    # channel, as batches hold them.
    planes = np.empty((3, height, width), np.uint8)
    for plane, out in zip(cv2.split(small), planes, strict=True):
        _rounded(cv2.resize(plane, (width, height), interpolation=cv2.INTER_LINEAR), out)
    return planes.transpose(1, 2, 0)


def through_jpeg(image: Array, quality: int) -> Array:
    """Compress an image as a 4:2:0 JPEG and decode it again."""
    # simplejpeg's encoder gives other pixels than OpenCV's, by a level on average.
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    _, encoded = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])
    decoded: Array = simplejpeg.decode_jpeg(encoded.tobytes())
    return decoded


def _rounded(levels: Array, out: Array | None = None) -> Array:
    """Round floats in 0..255 to bytes, in one pass."""
    return cv2.convertScaleAbs(levels, out)


NO_DEGRADATION = Degradation(blur_sigma=None, scale=None, noise_sigma=None, jpeg_quality=None)


def _between(ends: tuple[float, float], fraction: float) -> float:
    return ends[0] + (ends[1] - ends[0]) * fraction


def _integer_between(ends: tuple[int, int], fraction: float) -> int:
    return ends[0] + int((ends[1] - ends[0] + 1) * fraction)
