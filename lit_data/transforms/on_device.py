"""The pixel work in plain torch, for many images at once and on any device.

Nothing here reads a tensor's values, which would make the host wait for the device. Nor is there a
matrix product or a convolution, whose precision the user's settings would lower.
"""

import io
import math
from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.nn.functional import embedding_bag

from lit_data.arrays import Array, Size
from lit_data.transforms.geometry import Filter

# Resizing images of different sizes, one axis at a time

_RADII = {"bilinear": 1, "bicubic": 2, "lanczos": 3}
_LARGEST_FIXED_WEIGHT, _MOST_FRACTION_BITS = 2**15 - 0.5, 22


class Axis(NamedTuple):
    """What becomes of an image's rows, or of its columns.

    Attributes:
        length: How many lines it has.
        resized: How many it is resized to.
        origin: The resized line that the result's line 0 would show.
        step: 1, or -1 to mirror.
        begin: The result's first line that is not black.
        end: The line after its last.
    """

    length: int
    resized: int
    origin: int
    step: int
    begin: int
    end: int


def tap_count(axis: Axis, method: Filter) -> int:
    """Return how many lines an antialiasing filter reaches."""
    return math.ceil(2 * _RADII[method] * max(axis.length / axis.resized, 1))


def resize_levels(images: Tensor, axes: Tensor, counts: Size, taps: Size, method: Filter) -> Tensor:
    """Resize with antialiasing, and round after each pass as `resize` does.

    Args:
        images: `[n, first, second, C]` uint8, padded to the largest.
        axes: `[n, 2, 6]` int64, an `Axis` for each of their two axes.
        counts: The lines of the result along those.
        taps: The largest `tap_count` along those.
        method: The filter.

    Returns:
        uint8 with the two axes swapped.
    """
    sources, weights = _taps(axes, max(counts), max(taps), method, antialias=True)
    # The CPU's kernel has 16-bit weights. Rounding ours alike decides its ties the same way.
    bits = (_LARGEST_FIXED_WEIGHT / weights.amax((2, 3), keepdim=True)).log2_().floor_()
    unit = bits.clamp_(max=_MOST_FRACTION_BITS).exp2_()
    weights.mul_(unit).round_().div_(unit)
    for axis in range(2):
        own = slice(None), axis, slice(counts[axis]), slice(taps[axis])
        lines = images.transpose(1, 2) if axis else images
        images = _mix(lines, sources[own], weights[own]).add_(0.5).clamp_(0, 255).byte()
    return images


def interpolate_linearly(images: Tensor, axes: Tensor, size: Size) -> Tensor:
    """Resize `[n, H, W, C]` into floats, without antialiasing. Lines past the last repeat it."""
    sources, weights = _taps(axes, max(size), 2, "bilinear", antialias=False)
    for axis in (1, 0):
        own = slice(None), axis, slice(size[axis])
        images = _mix(images.transpose(1, 2), sources[own], weights[own])
    return images


def _taps(
    axes: Tensor, count: int, taps: int, method: Filter, antialias: bool
) -> tuple[Tensor, Tensor]:
    """Return the `[n, 2, count, taps]` lines that the result's lines mix, and their weights."""
    length, resized, origin, step, begin, end = axes[..., None, None].unbind(2)
    places = torch.arange(count, device=axes.device)[:, None]
    shown = torch.addcmul(origin, places, step).clamp_(min=0).minimum(resized - 1)
    # In units of 1 / (2 * resized) source lines all is integer, and so exact at any size.
    line, reach = 2 * resized, 2 * (length.maximum(resized) if antialias else resized)
    centers = torch.addcmul(length - resized, shown, length, value=2)
    before = centers.sub(reach, alpha=_RADII[method]).floor_divide_(line)
    reached = before + torch.arange(1, taps + 1, device=axes.device)
    sources = reached.clamp(min=0).minimum(length - 1)
    weights = _filter(centers.addcmul(reached, line, value=-1).float().div_(reach).abs_(), method)
    weights *= sources == reached
    weights /= weights.sum(-1, keepdim=True)
    weights *= (places >= begin) & (places < end)
    return sources, weights


def _filter(x: Tensor, method: Filter) -> Tensor:
    if method == "bilinear":
        return (1 - x).clamp_(min=0)
    if method == "lanczos":
        return x.sinc() * (x / 3).sinc_() * (x < 3)
    # Keys' cubic with a = -0.5.
    near, far = (1.5 * x - 2.5) * x * x + 1, (2 - x).clamp_(min=0).square_() * (0.5 - 0.5 * x)
    return near.where(x < 1, far)


def _mix(lines: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """Sum weighted lines: a sparse matrix product, with a fraction of a dense one's arithmetic."""
    images, length, *rest = lines.shape
    starts = torch.arange(0, images * length, length, device=lines.device)[:, None, None]
    floats = lines.to(torch.float32, memory_format=torch.contiguous_format).contiguous()
    mixed = embedding_bag(
        (sources + starts).flatten(0, 1),
        floats.view(images * length, -1),
        per_sample_weights=weights.flatten(0, 1),
        mode="sum",
    )
    return mixed.view(images, -1, *rest)


# Blurring


def blur(images: Tensor, kernels: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
    """Filter `[n, H, W, C]` uint8 images with `[n, side, side]` kernels, into float32.

    `rows` and `columns` are the `bordered_lines` of the two axes.
    """
    (height, width), shift = images.shape[1:3], kernels.shape[1] - 1
    size = len(rows), len(columns)
    planes = images.movedim(3, 1).index_select(2, rows).index_select(3, columns)
    spectra = torch.fft.rfft2(planes.float()).mul_(torch.fft.rfft2(kernels, size)[:, None])
    blurred: Tensor = torch.fft.irfft2(spectra, size)
    return blurred[..., shift : shift + height, shift : shift + width].movedim(1, 3)


# What a 4:2:0 JPEG does to pixels, in libjpeg's integer arithmetic and so with its exact result

MACROBLOCK = 16

_BLOCK = 8
# The cosines of the 8-point transform in 13 bits, as the factors of its fast form add up to them.
_HALF_ROWS = (
    (8192, 8192, 8192, 8192),
    (11363, 9633, 6437, 2260),
    (10703, 4433, -4433, -10703),
    (9633, -2259, -11362, -6436),
    (8192, -8192, -8192, 8192),
    (6437, -11362, 2261, 9633),
    (4433, -10704, 10704, -4433),
    (2260, -6436, 9633, -11363),
)
_COSINES = [[*row, *((-1) ** k * c for c in reversed(row))] for k, row in enumerate(_HALF_ROWS)]
# JFIF's colour matrices in 16 bits.
_TO_YCC = (19595, 38470, 7471), (-11059, -21709, 32768), (32768, -27439, -5329)
_TO_RGB = (65536, 0, 91881), (65536, -22554, -46802), (65536, 116130, 0)
_NARROWEST_INTERPOLATED = 3


@cache
def quantization_tables(quality: int) -> Array:
    """Return the encoder's `[2, 8, 8]` int32 steps, for brightness and for colour."""
    file = io.BytesIO()
    Image.new("RGB", (1, 1)).save(file, "JPEG", quality=quality)
    with Image.open(file) as image:
        tables = list(image.quantization.values())  # type: ignore[attr-defined]
    return np.array(tables, np.int32).reshape(2, _BLOCK, _BLOCK)


def through_jpeg(images: Tensor, sizes: Tensor, tables: Tensor) -> Tensor:
    """Compress and decode images of different sizes.

    Args:
        images: `[n, H, W, 3]` int32 levels. Each image's last row and column are repeated up to
            the common size, whose sides are multiples of `MACROBLOCK`.
        sizes: `[n, 2]` int64, their own heights and widths.
        tables: `[n, 2, 8, 8]`, their `quantization_tables`.
    """
    cosines, to_ycc, to_rgb = (
        torch.tensor(matrix, dtype=torch.int32).to(images.device, non_blocking=True)
        for matrix in (_COSINES, _TO_YCC, _TO_RGB)
    )
    ycc = _product(to_ycc, images)
    # Colour is rounded half down, so that it cannot reach 128.
    luma, chroma = _shifted(ycc[..., :1], 16) - 128, _shifted(ycc[..., 1:] - 1, 16)
    last_row, last_column = ((sizes - 1) // 2)[..., None].unbind(1)
    luma = _quantized(luma, tables[:, 0], cosines)
    chroma = _quantized(_halved(chroma, last_row), tables[:, 1], cosines)
    ycc = torch.cat([luma + 128, _doubled(chroma, last_row, last_column)], dim=-1)
    return _shifted(_product(to_rgb, ycc), 16).clamp_(0, 255)


def _halved(chroma: Tensor, last_row: Tensor) -> Tensor:
    """Average 2 x 2 pixels, rounding ties alternately down and up."""
    count, height, width, _ = chroma.shape
    sums = chroma.reshape(count, height // 2, 2, width // 2, 2, 2).sum((2, 4), dtype=torch.int32)
    rows, columns = (_places(length // 2, chroma) for length in (height, width))
    return _lines((sums + 1 + columns[:, None].int() % 2) >> 2, 1, rows.minimum(last_row))


def _quantized(planes: Tensor, steps: Tensor, cosines: Tensor) -> Tensor:
    """Round the frequencies of each 8 x 8 block of `[n, H, W, C]` levels around 0."""
    count, height, width, channels = planes.shape
    blocks = planes.reshape(count, height // _BLOCK, _BLOCK, width // _BLOCK, _BLOCK, channels)
    blocks, steps = blocks.permute(0, 1, 3, 5, 2, 4), steps[:, None, None, None].mT
    across = _shifted(_product(cosines, blocks), 11)
    spectrum = _shifted(_product(cosines, across.mT), 15)  # Transposed, and 8 times too large.
    spectrum = (spectrum.abs() + 4 * steps).floor_divide_(8 * steps) * steps * spectrum.sign()
    down = _shifted(_product(cosines.T, spectrum), 11)
    blocks = _shifted(_product(cosines.T, down.mT), 18).clamp_(-128, 127)
    return blocks.permute(0, 1, 4, 2, 5, 3).reshape(planes.shape)


def _doubled(chroma: Tensor, last_row: Tensor, last_column: Tensor) -> Tensor:
    """Mix the nearest line with the next nearest, three to one, along both axes."""
    interpolates = last_column >= _NARROWEST_INTERPOLATED - 1
    for dim, last in ((1, last_row), (2, last_column)):
        places = _places(2 * chroma.shape[dim], chroma)
        nearest = places // 2
        beside = (nearest + (2 * (places % 2) - 1) * interpolates).clamp_(min=0).minimum(last)
        chroma = _lines(chroma, dim, beside).add_(chroma.index_select(dim, nearest), alpha=3)
    return (chroma + (8 - places[:, None].int() % 2)) >> 4


def _product(matrix: Tensor, vectors: Tensor) -> Tensor:
    """Multiply the vectors along the last axis by a matrix. CUDA has no `matmul` of integers."""
    return (vectors[..., None, :] * matrix).sum(-1, dtype=torch.int32)


def _shifted(values: Tensor, bits: int) -> Tensor:
    """Divide by a power of two, rounding half up."""
    return (values + (1 << bits - 1)).bitwise_right_shift_(bits)


def _places(count: int, beside: Tensor) -> Tensor:
    return torch.arange(count, device=beside.device)


def _lines(images: Tensor, dim: int, numbers: Tensor) -> Tensor:
    """Pick `[n, count]` rows or columns of `[n, H, W, C]` images."""
    shape = [*images.shape[:dim], numbers.shape[1], *images.shape[dim + 1 :]]
    return images.gather(dim, numbers[..., None, None].movedim(1, dim).expand(shape))


# The exact Euclidean distance transform, as two passes that each take a minimum

BYTES_PER_PIXEL = 96
"""The working memory of the first pass, for each pixel of a mask."""


def mask_distances(masks: Tensor, most_bytes: int) -> Tensor:
    """Do as the CPU's function of this name does, with a limit on the second pass's memory."""
    height, width = masks.shape[1:]
    far = height + width  # Stands for a column without any such pixel.
    targets = torch.stack([masks != 255, masks != 0], dim=1)
    rows = torch.arange(height, dtype=torch.int32, device=masks.device)[:, None]
    above = rows - rows.where(targets, -far).cummax(2).values
    below = rows.where(targets, height + far).flip(2).cummin(2).values.flip(2) - rows
    vertical = above.minimum(below).clamp_(max=far).square_().view(-1, 1, width)

    columns = torch.arange(width, dtype=torch.int32, device=masks.device)
    horizontal = (columns[:, None] - columns).square_()
    at_once = max(1, most_bytes // horizontal.nbytes)
    squares = torch.cat([(lines + horizontal).amin(2) for lines in vertical.split(at_once)])
    # A CPU's vectorised float32 root may be off in its last bit.
    roots = squares.to(torch.float64 if masks.is_cpu else torch.float32).sqrt_().float()
    return roots.view(targets.shape).clamp_(max=math.hypot(height, width))
