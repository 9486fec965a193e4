"""Making a low-quality copy of a picture: blur, shrink, noise, JPEG, enlarge."""

import math
import numbers
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import simplejpeg

from lit_data.arrays import Array, size_of
from lit_data.errors import LitDataError
from lit_data.transforms.blur import Blur, blur_and_shrink


class DrawnDegradation(NamedTuple):
    """What is done to one picture. None leaves a stage out."""

    blur: Blur | None = None
    scale: float | None = None
    noise_sigma: float | None = None
    jpeg_quality: int | None = None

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

    Each value is drawn uniformly from a `(low, high)` range. Equal ends fix it, and None switches
    its stage off.

    Attributes:
        blur_sigma: The Gaussian's standard deviations, in pixels.
        blur_angle: The rotation of an anisotropic Gaussian, in radians.
        blur_kernel_size: The kernel's side, an odd number.
        isotropic_probability: How often the blur is the same in all directions.
        scale: What height and width are divided by.
        noise_sigma: The standard deviation of Gaussian noise, in levels of 0..255.
        jpeg_quality: Whole numbers, both ends included.
    """

    blur_sigma: tuple[float, float] | None = (0.1, 12.0)
    blur_angle: tuple[float, float] = (-math.pi, math.pi)
    blur_kernel_size: int = 41
    isotropic_probability: float = 0.5
    scale: tuple[float, float] | None = (1.0, 12.0)
    noise_sigma: tuple[float, float] | None = (0.0, 15.0)
    jpeg_quality: tuple[int, int] | None = (30, 99)

    def __post_init__(self) -> None:
        self._check_range("blur_sigma", "numbers of at least 0.001", least=0.001)
        self._check_range("blur_angle", "numbers", optional=False)
        self._check_range("scale", "numbers of at least 1", least=1)
        self._check_range("noise_sigma", "numbers of at least 0", least=0)
        self._check_range("jpeg_quality", "integers from 1 to 100", least=1, most=100, kind=int)
        size, probability = self.blur_kernel_size, self.isotropic_probability
        if not (_is_within(size, 1, math.inf, int) and size % 2):
            raise LitDataError(f"`blur_kernel_size` must be a positive odd integer; got {size!r}.")
        if not _is_within(probability, 0, 1, float):
            raise LitDataError(
                f"`isotropic_probability` must be a number from 0 to 1; got {probability!r}."
            )

    def draw(self, rng: np.random.Generator) -> DrawnDegradation:
        """Draw one picture's values. Switching a stage off leaves the others' as they are."""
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

    def _check_range(
        self,
        name: str,
        wanted: str,
        *,
        least: float = -math.inf,
        most: float = math.inf,
        kind: type = float,
        optional: bool = True,
    ) -> None:
        ends = getattr(self, name)
        if ends is None and optional:
            return
        is_pair = isinstance(ends, list | tuple) and len(ends) == 2
        if (
            not (is_pair and all(_is_within(e, least, most, kind) for e in ends))
            or ends[0] > ends[1]
        ):
            raise LitDataError(f"`{name}` must be (low, high), two {wanted}; got {ends!r}.")
        object.__setattr__(self, name, tuple(map(kind, ends)))  # Checkpoints return lists.


def degrade(image: Array, drawn: DrawnDegradation, rng: np.random.Generator) -> Array:
    """Return a degraded picture of the same size. The generator serves only the noise."""
    height, width = size_of(image)
    scale = drawn.scale or 1
    small_size = max(1, int(height // scale)), max(1, int(width // scale))
    small = blur_and_shrink(image, drawn.blur, small_size)
    if drawn.noise_sigma:
        small += drawn.noise_sigma * rng.standard_normal(small.shape, np.float32)
        small.clip(0, 255, out=small)
    if drawn.jpeg_quality:
        small = through_jpeg(_rounded(small), drawn.jpeg_quality).astype(np.float32)
    # In floats, because OpenCV's bilinear filter for bytes rounds down too often.
    return _rounded(cv2.resize(small, (width, height), interpolation=cv2.INTER_LINEAR))


def through_jpeg(image: Array, quality: int) -> Array:
    """Compress a picture as a 4:2:0 JPEG and decode it again."""
    # simplejpeg's encoder gives other pixels than OpenCV's, by a level on average.
    bgr = cv2.cvtColor(image, cv2.COLOR_RGB2BGR)
    _, encoded = cv2.imencode(".jpg", bgr, [cv2.IMWRITE_JPEG_QUALITY, quality])
    decoded: Array = simplejpeg.decode_jpeg(encoded.tobytes())
    return decoded


def _rounded(levels: Array) -> Array:
    """Round floats in 0..255 to bytes, in one pass."""
    return cv2.convertScaleAbs(levels)


def _between(ends: tuple[float, float], fraction: float) -> float:
    return ends[0] + (ends[1] - ends[0]) * fraction


def _integer_between(ends: tuple[int, int], fraction: float) -> int:
    return ends[0] + int((ends[1] - ends[0] + 1) * fraction)


def _is_within(value: Any, least: float, most: float, kind: type) -> bool:
    if not isinstance(value, numbers.Integral if kind is int else numbers.Real):
        return False
    return math.isfinite(value) and least <= float(value) <= most
