"""Buckets: the plain plan, which shuffles each of them, and the merging of rare ones."""

import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array
from lit_data.plans.base import BatchKey, ResizablePlan, Subset
from lit_data.plans.seeding import cycled_shuffle
from lit_data.rules import Rules

MAX_CROP = 0.35

Groups = Mapping[str, Sequence[int]]
"""Records by the name of their bucket or category. A `range` costs no memory."""


def group_numbers(groups: Groups, count: int) -> Array:
    """Return the number of each record's group, or -1 if it is in none."""
    numbers = np.full(count, -1, np.int32)
    for number, records in enumerate(groups.values()):
        numbers[np.asarray(records, np.int64)] = number
    return numbers


class BucketPlan(ResizablePlan):
    """Shuffles each bucket anew in each pass, so the remainder that fills no batch differs.

    Empty buckets are ignored, and one that is smaller than a batch repeats its records.
    """

    def __init__(self, buckets: Groups, batch_size: int, seed: int, synced: bool = False) -> None:
        names = [name for name, records in buckets.items() if len(records)]
        self.buckets = [buckets[name] for name in names]
        counts = np.array(list(map(len, self.buckets)), np.int64)
        super().__init__(names, counts, counts > 0, batch_size, seed, synced)

    @override
    def records(self, key: BatchKey) -> list[int]:
        bucket, positions = self.buckets[key.group], self.places(key)
        shuffle = (self.seed, "order", key.pass_index, key.group)
        return [int(bucket[i]) for i in cycled_shuffle(len(bucket), positions, *shuffle).tolist()]

    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return distinct records from anywhere in the bucket."""
        bucket = self.buckets[key.group]
        return [int(bucket[i]) for i in self._substitute_places(key, slot, len(bucket), count)]

    @override
    def restricted(self, subset: Subset) -> "BucketPlan":
        buckets = dict(zip(self.names, map(subset.of, self.buckets), strict=True))
        return BucketPlan(buckets, self.batching.sizes[0], self.seed, self.synced)


class Group(NamedTuple):
    """A bucket. Only groups of one `kind` can take each other's records.

    Attributes:
        name: What `summary()` calls it.
        ratio: Its aspect ratio as the family states it, which decides its neighbours.
        shape: The height / width that its images are cropped to.
        kind: What else its samples have in common.
        resolution: Its records may also join a group with a lower one.
    """

    name: str
    ratio: float
    shape: float
    kind: Hashable = None
    resolution: int = 0


def crop_limit(max_crop: float, rules: Rules) -> float:
    """Return the `max_crop` to apply. Under the first rules, the default means no limit."""
    return max_crop if rules.limits_crops or max_crop != MAX_CROP else 1.0


def shape_ranges(count: int, numbers: Array, ratios: Array, so_far: Array | None = None) -> Array:
    """Return the least and greatest height / width in each of `count` groups, as `[2, count]`.

    `numbers` and `ratios` give some records' groups and shapes. `so_far` is an earlier result.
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

    Merging keeps a batch from being one record many times. The smallest group that is under its
    size joins the nearest ratio that has records, at the highest resolution up to its own, and so
    on. It stays if that would cut over `max_crop` from any of its images, given their
    `shape_ranges`.
    """
    sizes = {n: count for n, count in enumerate(counts.tolist()) if count}
    filled, least = list(sizes), np.broadcast_to(min_sizes, len(groups))
    targets = np.arange(len(groups), dtype=np.int32)
    settled: set[int] = set()
    while rare := [n for n, size in sizes.items() if size < least[n] and n not in settled]:
        own = min(rare, key=sizes.__getitem__)
        widest, tallest = ranges[0, targets == own].min(), ranges[1, targets == own].max()
        distances = {
            n: (abs(math.log(groups[n].ratio / groups[own].ratio)), -groups[n].resolution)
            for n in sizes
            if n != own and groups[n].kind == groups[own].kind
            if groups[n].resolution <= groups[own].resolution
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
