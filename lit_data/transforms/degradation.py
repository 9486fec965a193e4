"""Making a low-quality copy of an image: blur, shrink, noise, JPEG, enlarge."""

import math
import numbers
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import cv2
import numpy as np
import simplejpeg
import torch
from torch.nn.functional import embedding_bag

from lit_data.arrays import Array, Size, size_of
from lit_data.checks import PositiveInt, Proportion, check_fields
from lit_data.errors import LitDataError
from lit_data.transforms.pixels import planes_of

_RANGE_BOUNDS: dict[str, dict[str, Any]] = {
    "blur_sigma": {"least": 0.001},
    "blur_angle": {},
    "scale": {"least": 1},
    "noise_sigma": {"least": 0},
    "jpeg_quality": {"least": 1, "most": 100, "kind": int},
}

# Smaller weights add nothing, and processors are slow at the denormal numbers that they lead to.
_LEAST_EXPONENT = -40
_FFT_BLOCK = 16
_FFT_COST = 1.5  # In vertical passes over all rows.
_NEGLIGIBLE_WEIGHT = 3e-5  # It changes no pixel by a hundredth of a level.


class Blur(NamedTuple):
    """A Gaussian in a square window.

    Attributes:
        size: The window's side, an odd number.
        sigma_x: The standard deviation along the first axis, in pixels.
        sigma_y: The standard deviation across that axis.
        angle: Rotates the first axis from right towards down, in radians.
    """

    size: int
    sigma_x: float
    sigma_y: float
    angle: float

    def kernel(self) -> Array:
        """Return `[size, size]` float32 weights that sum to 1."""
        x = np.arange(self.size) - self.size // 2
        y, cos, sin = x[:, None], math.cos(self.angle), math.sin(self.angle)
        along, across = (x * cos + y * sin) / self.sigma_x, (y * cos - x * sin) / self.sigma_y
        weights = np.exp(np.maximum(-(along**2 + across**2) / 2, _LEAST_EXPONENT))
        return np.asarray(weights / weights.sum(), np.float32)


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
        fields = (self.blur._asdict() if self.blur else {}) | self._asdict()
        shown = (name for name in fields if name not in ("size", "blur"))
        return {name: fields[name] for name in shown if fields[name] is not None}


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
    blur_kernel_size: PositiveInt = 41
    isotropic_probability: Proportion = 0.5
    scale: tuple[float, float] | None = (1.0, 12.0)
    noise_sigma: tuple[float, float] | None = (0.0, 15.0)
    jpeg_quality: tuple[int, int] | None = (30, 99)

    def __post_init__(self) -> None:
        check_fields(self)
        for name, bounds in _RANGE_BOUNDS.items():
            if (ends := getattr(self, name)) is not None or name == "blur_angle":
                # Stored again, as checkpoints return lists.
                object.__setattr__(self, name, _checked_range(name, ends, **bounds))
        if not self.blur_kernel_size % 2:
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
            scale=self.scale and _between(self.scale, scale),
            noise_sigma=self.noise_sigma and _between(self.noise_sigma, noise),
            jpeg_quality=self.jpeg_quality and _integer_between(self.jpeg_quality, quality),
        )


def _checked_range(
    name: str, ends: Any, least: float = -math.inf, most: float = math.inf, kind: type = float
) -> tuple[Any, ...]:
    """Return an option that is `(low, high)` as two finite numbers of a kind."""
    wanted = numbers.Integral if kind is int else numbers.Real
    if isinstance(ends, list | tuple) and [isinstance(end, wanted) for end in ends] == [True] * 2:
        low, high = map(kind, ends)
        if least <= low <= high <= most and math.isfinite(high - low):
            return low, high
    bounds = f"two {'integers' if kind is int else 'finite numbers'} from {least} to {most}"
    raise LitDataError(f"`{name}` must be (low, high), {bounds}; got {ends!r}.")


NO_DEGRADATION = Degradation(blur_sigma=None, scale=None, noise_sigma=None, jpeg_quality=None)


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


def _between(ends: tuple[float, float], fraction: float) -> float:
    return ends[0] + (ends[1] - ends[0]) * fraction


def _integer_between(ends: tuple[int, int], fraction: float) -> int:
    return ends[0] + int((ends[1] - ends[0] + 1) * fraction)


# Gaussian blur followed by a bilinear shrink, as one fast step


def blur_and_shrink(image: Array, blur: Blur | None, size: Size) -> Array:
    """Blur an image with a reflected border, then shrink it bilinearly without antialiasing.

    Returns:
        The float32 levels that `cv2.filter2D` and `cv2.resize` give, several times faster.
    """
    planes = planes_of(image.transpose(2, 0, 1))
    if blur is None:
        return cv2.merge([_shrink(plane.astype(np.float32), size) for plane in planes])
    kernel = blur.kernel()
    down, across = _separable_terms(kernel)
    # The passes compute only the rows that are kept, while the FFT's cost is fixed.
    if len(down) * size[0] <= _FFT_COST * len(image):
        return cv2.merge(_with_passes(planes, down, across, size))
    return cv2.merge(_with_fft(planes, kernel, size))


def _shrink(levels: Array, size: Size) -> Array:
    return cv2.resize(levels, size[::-1], interpolation=cv2.INTER_LINEAR)


def _separable_terms(kernel: Array) -> tuple[Array, Array]:
    """Return `[terms, side]` vertical and horizontal taps, whose products add up to a kernel."""
    rest, down, across = kernel.astype(np.float64), [], []
    # Gaussian elimination: each term clears a row and a column. An SVD would start BLAS's threads.
    while (sizes := np.abs(rest)).sum() > _NEGLIGIBLE_WEIGHT:
        row, column = divmod(sizes.argmax(), len(rest))
        down.append(rest[:, column] / rest[row, column])
        across.append(rest[row])
        rest = rest - np.outer(down[-1], across[-1])
    return np.array(down), np.array(across)


def _with_passes(planes: list[Array], down: Array, across: Array, size: Size) -> list[Array]:
    """Blur vertically once for each term, then horizontally, adding the terms up."""
    (height, width), terms = size_of(planes[0]), len(down)
    rows, weights = _taps_of_kept(down, height, size[0])
    vertical = _mixer(np.tile(rows, (terms, 1)), weights.reshape(terms * size[0], -1))
    columns, weights = _taps_of_kept(across, width, size[1])
    sources = columns[..., None] * terms + np.arange(terms)
    horizontal = _mixer(*(a.reshape(size[1], -1) for a in (sources, weights.transpose(1, 2, 0))))

    halfway = (cv2.transpose(vertical(plane.astype(np.float32))) for plane in planes)
    return [cv2.transpose(horizontal(lines.reshape(width * terms, -1))) for lines in halfway]


def _taps_of_kept(taps: Array, length: int, count: int) -> tuple[Array, Array]:
    """Return the `[count, n]` lines that each kept line mixes, and `[terms, count, n]` weights."""
    side = taps.shape[1]
    centers = (np.arange(count) + 0.5) * length / count - 0.5
    before, fraction = np.divmod(centers[:, None], 1)
    weights = np.zeros((len(taps), count, side + 1), np.float32)
    weights[..., :-1] = (1 - fraction) * taps[:, None]
    weights[..., 1:] += fraction * taps[:, None]
    reflected = np.pad(np.arange(length), (side // 2, side // 2 + 1), mode="reflect")
    return reflected[before.astype(np.int64) + np.arange(side + 1)], weights


def _mixer(sources: Array, weights: Array) -> Callable[[Array], Array]:
    """Return a function that gives a weighted sum of a matrix's rows for each row of `sources`."""
    bags, factors = torch.from_numpy(sources), torch.from_numpy(weights)
    # A sparse matrix product. Unlike `matmul`'s, its result depends neither on the number of
    # threads nor on `torch.set_float32_matmul_precision`.
    return lambda rows: embedding_bag(
        bags, torch.from_numpy(rows), per_sample_weights=factors, mode="sum"
    ).numpy()


def _with_fft(planes: list[Array], kernel: Array, size: Size) -> list[Array]:
    """Filter each channel in one transform, where `cv2.filter2D` would take many small ones."""
    (height, width), side = size_of(planes[0]), len(kernel)
    rows, columns = _fft_length(height + side - 1), _fft_length(width + side - 1)
    radius = side // 2
    borders = radius, rows - height - radius, radius, columns - width - radius

    gains = _gains(kernel, (rows, columns))
    small, work = [], np.empty_like(gains)
    for plane in planes:
        work[:] = cv2.copyMakeBorder(plane, *borders, cv2.BORDER_REFLECT_101)
        cv2.dft(work, work)
        work *= gains
        cv2.idft(work, work, cv2.DFT_REAL_OUTPUT)
        small.append(_shrink(work[radius : radius + height, radius : radius + width], size))
    return small


def _gains(kernel: Array, size: Size) -> Array:
    """Return the factors by which a Gaussian scales a spectrum of even size, as OpenCV packs it.

    Centred on the origin, a Gaussian has a real spectrum. Copying each real part over its
    imaginary part turns the complex product into a plain one, which is six times as fast.
    """
    offsets = np.arange(len(kernel)) - len(kernel) // 2
    gains = np.zeros(size, np.float32)
    gains[np.ix_(offsets, offsets)] = kernel / gains.size  # The inverse transform does not scale.
    cv2.dft(gains, gains)
    gains[:, 2:-1:2] = gains[:, 1:-1:2]
    gains[2:-1:2, [0, -1]] = gains[1:-1:2, [0, -1]]  # These two columns are packed downwards.
    return gains


def bordered_lines(length: int, kernel_side: int) -> Array:
    """Number an axis's lines with the border that a kernel reaches, up to a fast FFT length."""
    before = kernel_side // 2
    after = _fft_length(length + kernel_side - 1) - length - before
    return np.pad(np.arange(length, dtype=np.int64), (before, after), mode="reflect")


def _fft_length(least: int) -> int:
    """Round up to a fast length. Those with many factors of two are the fastest."""
    return _FFT_BLOCK * cv2.getOptimalDFTSize(-(-least // _FFT_BLOCK))
