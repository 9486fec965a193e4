"""Resizing many images of different sizes at once, one axis at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

from lit_data.arrays import Size
from lit_data.transforms.resizing import Filter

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
