"""Gaussian blur followed by a bilinear shrink, as one fast step."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch.nn.functional import embedding_bag

from lit_data.arrays import Array, Size, size_of
from lit_data.transforms.pixels import planes_of

# Smaller weights add nothing, and processors are slow at the denormal numbers that they lead to.
_LEAST_EXPONENT = -40
_FFT_BLOCK = 16


class Blur(NamedTuple):
    """A Gaussian in a square window.

    Attributes:
        size: The window's side, an odd number.
        sigma_x: The standard deviation along the first axis, in pixels.
        sigma_y: And across it.
        angle: Turns the first axis from right towards down, in radians.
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


def blur_and_shrink(image: Array, blur: Blur | None, size: Size) -> Array:
    """Blur a picture with a reflected border, then shrink it bilinearly without antialiasing.

    Returns:
        The float32 levels that `cv2.filter2D` and `cv2.resize` give, several times faster.
    """
    planes = planes_of(image.transpose(2, 0, 1))
    if blur is None:
        small = [_shrink(plane.astype(np.float32), size) for plane in planes]
    elif blur.sigma_x == blur.sigma_y:
        small = _with_two_passes(planes, blur.kernel().sum(axis=0), size)
    else:
        small = _with_fft(planes, blur.kernel(), size)
    return cv2.merge(small)


def _shrink(levels: Array, size: Size) -> Array:
    return cv2.resize(levels, size[::-1], interpolation=cv2.INTER_LINEAR)


def _with_two_passes(planes: list[Array], taps: Array, size: Size) -> list[Array]:
    height, width = size_of(planes[0])
    down, across = _RowBlur(taps, height, size[0]), _RowBlur(taps, width, size[1])
    rows = (down.apply(plane.astype(np.float32)) for plane in planes)
    return [cv2.transpose(across.apply(cv2.transpose(plane))) for plane in rows]


class _RowBlur:
    """Blurs vertically and shrinks to `count` rows, computing no row that would be thrown away."""

    def __init__(self, taps: Array, height: int, count: int) -> None:
        radius = len(taps) // 2
        centers = (np.arange(count) + 0.5) * height / count - 0.5
        above, fraction = np.divmod(centers[:, None], 1)
        weights = (1 - fraction) * np.append(taps, 0) + fraction * np.append(0, taps)
        reflected = np.pad(np.arange(height), (radius, radius + 1), mode="reflect")
        sources = reflected[above.astype(np.int64) + np.arange(len(taps) + 1)]
        self.sources = torch.from_numpy(sources)
        self.weights = torch.from_numpy(weights.astype(np.float32))

    def apply(self, levels: Array) -> Array:
        # A sparse matrix product. Unlike `matmul`'s, its result depends neither on the number of
        # threads nor on `torch.set_float32_matmul_precision`.
        rows = torch.from_numpy(levels)
        return embedding_bag(
            self.sources, rows, per_sample_weights=self.weights, mode="sum"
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


def _fft_length(least: int) -> int:
    """Round up to a fast length. Those with many factors of two are the fastest."""
    return _FFT_BLOCK * cv2.getOptimalDFTSize(-(-least // _FFT_BLOCK))
