"""Gaussian blur followed by a bilinear shrink, as one fast step."""

import math
from typing import NamedTuple

import cv2
import numpy as np
import torch
from torch.nn.functional import embedding_bag

from lit_data.arrays import Array, Size, size_of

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
    if blur is None:
        return _shrink(image.astype(np.float32), size)
    if blur.sigma_x != blur.sigma_y:
        return _with_fft(image, blur.kernel(), size)
    taps = blur.kernel().sum(axis=0)
    rows = _blur_kept_rows(image.astype(np.float32), taps, size[0])
    return cv2.transpose(_blur_kept_rows(cv2.transpose(rows), taps, size[1]))


def _shrink(levels: Array, size: Size) -> Array:
    return cv2.resize(levels, size[::-1], interpolation=cv2.INTER_LINEAR)


def _blur_kept_rows(levels: Array, taps: Array, count: int) -> Array:
    """Blur vertically and shrink to `count` rows, computing no row that would be thrown away."""
    height, radius = len(levels), len(taps) // 2
    centers = (np.arange(count) + 0.5) * height / count - 0.5
    above, fraction = np.divmod(centers[:, None], 1)
    weights = (1 - fraction) * np.pad(taps, (0, 1)) + fraction * np.pad(taps, (1, 0))
    reflected = np.pad(np.arange(height), (radius, radius + 1), mode="reflect")
    sources = reflected[above.astype(np.int64) + np.arange(len(taps) + 1)]
    # A sparse matrix product. Unlike `matmul`'s, its result depends neither on the number of
    # threads nor on `torch.set_float32_matmul_precision`.
    mixed = embedding_bag(
        torch.from_numpy(sources),
        torch.from_numpy(levels.reshape(height, -1)),
        per_sample_weights=torch.from_numpy(weights.astype(np.float32)),
        mode="sum",
    )
    return mixed.numpy().reshape(count, *levels.shape[1:])


def _with_fft(image: Array, kernel: Array, size: Size) -> Array:
    """Filter each channel in one transform, where `cv2.filter2D` would take many small ones."""
    (height, width), side = size_of(image), len(kernel)
    rows, columns = _fft_length(height + side - 1), _fft_length(width + side - 1)
    radius = side // 2
    borders = radius, rows - height - radius, radius, columns - width - radius
    padded = cv2.copyMakeBorder(image, *borders, cv2.BORDER_REFLECT_101)

    gains = _gains(kernel, (rows, columns))
    channels, plane = [], np.empty_like(gains)
    for channel in cv2.split(padded):
        plane[:] = channel
        cv2.dft(plane, plane)
        plane *= gains
        cv2.idft(plane, plane, cv2.DFT_REAL_OUTPUT)
        channels.append(_shrink(plane[radius : radius + height, radius : radius + width], size))
    return cv2.merge(channels)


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
