"""Resizing many images of different sizes at once, one axis at a time."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import embedding_bag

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
    if axis.length == axis.resized:
        return 1
    return math.ceil(2 * _RADII[method] * max(axis.length / axis.resized, 1))


def resize_levels(lines: Tensor, axes: Tensor, count: int, taps: int, method: Filter) -> Tensor:
    """Resize along one axis with antialiasing, and round as `resize` does after each pass.

    Args:
        lines: `[n, length, ...]` float32 levels, padded to the longest.
        axes: `[n, 6]` int64, an `Axis` for each.
        count: The lines of the result.
        taps: The largest `tap_count`.
        method: The filter.
    """
    sources, weights = _taps(axes, count, taps, method, antialias=True)
    # The CPU's kernel has 16-bit weights. Rounding ours alike decides its ties the same way.
    largest = weights.amax((1, 2), keepdim=True)
    unit = (
        (_LARGEST_FIXED_WEIGHT / largest).log2_().floor_().clamp_(max=_MOST_FRACTION_BITS).exp2_()
    )
    weights = weights.mul_(unit).round_().div_(unit)
    return _mix(lines, sources, weights).add_(0.5).floor_().clamp_(0, 255)


def interpolate_linearly(lines: Tensor, axes: Tensor, count: int) -> Tensor:
    """Do likewise with neither antialiasing nor rounding. Lines past the last repeat it."""
    return _mix(lines, *_taps(axes, count, 2, "bilinear", antialias=False))


def _taps(
    axes: Tensor, count: int, taps: int, method: Filter, antialias: bool
) -> tuple[Tensor, Tensor]:
    """Return the `[n, count, taps]` lines that each line of the result mixes, and their weights."""
    length, resized, origin, step, begin, end = axes[..., None, None].unbind(1)
    places = torch.arange(count, device=axes.device)[:, None]
    shown = torch.addcmul(origin, places, step).clamp_(min=0).minimum(resized - 1)
    # In units of 1 / (2 * resized) source lines all is integer, and so exact at any size.
    centers, line = (2 * shown + 1) * length - resized, 2 * resized
    reach = 2 * (length.maximum(resized) if antialias else resized)
    if taps == 1:
        sources = shown
    else:
        first = (centers - _RADII[method] * reach).floor_divide_(line) + 1
        sources = first + torch.arange(taps, device=axes.device)
    weights = _filter((sources * line - centers).float().div_(reach).abs_(), method)
    weights *= (sources >= 0) & (sources < length)
    weights /= weights.sum(-1, keepdim=True)
    weights *= (places >= begin) & (places < end)
    return sources.clamp(min=0).minimum(length - 1), weights


def _filter(x: Tensor, method: Filter) -> Tensor:
    if method == "bilinear":
        return (1 - x).clamp_(min=0)
    if method == "lanczos":
        return x.sinc() * (x / 3).sinc_() * (x < 3)
    # Keys' cubic with a = -0.5.
    near, far = (1.5 * x - 2.5) * x * x + 1, (2 - x).clamp_(min=0).square_() * (0.5 - 0.5 * x)
    return near.where(x < 1, far)


def _mix(lines: Tensor, sources: Tensor, weights: Tensor) -> Tensor:
    """Sum weighted lines: a sparse matrix product, with a hundredth of a dense one's arithmetic."""
    images, length, *rest = lines.shape
    starts = torch.arange(0, images * length, length, device=lines.device)[:, None, None]
    mixed = embedding_bag(
        (sources + starts).flatten(0, 1),
        lines.reshape(images * length, -1),
        per_sample_weights=weights.flatten(0, 1),
        mode="sum",
    )
    return mixed.view(images, -1, *rest)
