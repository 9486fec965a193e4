"""What a 4:2:0 JPEG does to pixels, in libjpeg's integer arithmetic and so with its very result."""

import io
from functools import cache

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from lit_data.arrays import Array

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
    """Average 2 x 2 pixels, rounding ties down and up in turn."""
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
