"""Letting rare buckets join their neighbours, so that no batch is one record many times."""

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.rules import Rules

MAX_CROP = 0.35


class Group(NamedTuple):
    """A bucket. Only groups of one `kind` can take each other's records.

    Attributes:
        name: What `summary()` calls it.
        ratio: Its aspect ratio as the family states it, which decides its neighbours.
        shape: The height / width that its images are cropped to.
        kind: What else its samples have in common.
    """

    name: str
    ratio: float
    shape: float
    kind: Hashable = None


def crop_limit(max_crop: float, rules: Rules) -> float:
    """Return the `max_crop` that holds. The default does not under the first rules."""
    return max_crop if rules.limits_crops or max_crop != MAX_CROP else 1.0


def shape_ranges(count: int, numbers: Array, ratios: Array, so_far: Array | None = None) -> Array:
    """Return each of some groups' least and greatest height / width, as `[2, count]`.

    `numbers` and `ratios` describe some records, and `so_far` is the result for others.
    """
    ranges = np.tile([[np.inf], [0.0]], count) if so_far is None else np.array(so_far)
    known = ratios > 0
    np.minimum.at(ranges[0], numbers[known], ratios[known])
    np.maximum.at(ranges[1], numbers[known], ratios[known])
    return ranges


def merge_rare(
    groups: Sequence[Group],
    counts: Array,
    min_sizes: int | Sequence[int],
    ranges: Array,
    max_crop: float,
) -> tuple[Array, dict[str, str]]:
    """Return the group that each group's records go to, and a note for `summary()` if any move.

    The smallest group that is under its size joins the nearest ratio that has records, and so on.
    It stays if that would cut over `max_crop` from any of its images, given their `shape_ranges`.
    """
    sizes = {n: count for n, count in enumerate(counts.tolist()) if count}
    filled, least = list(sizes), np.broadcast_to(min_sizes, len(groups))
    targets = np.arange(len(groups), dtype=np.int32)
    settled: set[int] = set()
    while rare := [n for n, size in sizes.items() if size < least[n] and n not in settled]:
        own = min(rare, key=sizes.__getitem__)
        widest, tallest = ranges[0, targets == own].min(), ranges[1, targets == own].max()
        distances = {
            n: abs(math.log(groups[n].ratio / groups[own].ratio))
            for n in sizes
            if n != own and groups[n].kind == groups[own].kind
            if 1 - widest / groups[n].shape <= max_crop
            if (1 - max_crop) * tallest <= groups[n].shape
        }
        if distances:
            nearest = min(distances, key=distances.__getitem__)
            sizes[nearest] += sizes.pop(own)
            targets[targets == own] = nearest
        settled.add(own)
    moves = [f"{groups[n].name} into {groups[targets[n]].name}" for n in filled if targets[n] != n]
    return targets, {"merged buckets": ", ".join(moves)} if moves else {}
