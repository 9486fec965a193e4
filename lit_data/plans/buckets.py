"""Buckets: the plain plan, which shuffles each of them, and the merging of rare ones."""

import copy
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array, earlier_equals, narrowed
from lit_data.plans.base import (
    DRAWS_AT_A_TIME,
    Batching,
    BatchKey,
    Cursor,
    Outline,
    ResizablePlan,
    Subset,
)
from lit_data.plans.seeding import Permutation, cycled_shuffle, hash_key
from lit_data.rules import Rules
from lit_data.storage.packed import starts_of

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

    @override
    def outline(self) -> Outline:
        options = {"kind": "buckets", "names": self.names, "seed": self.seed, "synced": self.synced}
        records = np.concatenate([narrowed(_as_array(bucket)) for bucket in self.buckets])
        return Outline(options, {"records": records, "counts": self.counts})

    @classmethod
    def from_outline(cls, outline: Outline) -> "BucketPlan":
        """Make the plan of an outline, with batches of one."""
        options, arrays = outline
        records = np.split(arrays["records"], starts_of(arrays["counts"])[1:-1])
        buckets: Any = dict(zip(options["names"], records, strict=True))
        if "starts" in arrays:
            return OneWindowPlan(buckets, arrays["starts"].astype(np.int64), 1, options["seed"])
        return BucketPlan(buckets, 1, options["seed"], options["synced"])

    @override
    def draws(self, count: int, cursors: Sequence[Cursor], *, whole: bool = False) -> Array:
        draws = np.zeros(count, np.uint8 if self.counts.sum() <= count else np.uint32)
        one = draws.dtype.type(1)
        for group, (pass_index, taken) in enumerate(cursors):
            bucket = _as_array(self.buckets[group])
            if whole or taken >= len(bucket):
                np.add.at(draws, bucket, one)
                continue
            order = Permutation(len(bucket), self.seed, "order", pass_index, group, 0)
            for start in range(0, taken, DRAWS_AT_A_TIME):
                places = order.take(np.arange(start, min(start + DRAWS_AT_A_TIME, taken)))
                np.add.at(draws, bucket[places], one)
        return draws

    @override
    def of_draws(self, draws: Array) -> "BucketPlan":
        plan, left = copy.copy(self), draws.copy()
        plan.buckets = []
        for bucket in map(_as_array, self.buckets):  # A user's groups may list a record many times.
            repeats = 0 if np.diff(np.sort(bucket)).all() else earlier_equals(bucket)
            kept: Any = narrowed(bucket[left[bucket] > repeats])
            np.subtract.at(left, kept, left.dtype.type(1))
            plan.buckets.append(kept)
        plan.counts = np.array(list(map(len, plan.buckets)), np.int64)
        plan.used = plan.counts > 0
        plan._cut(Batching(self.batching.sizes))
        return plan


class OneWindowPlan(BucketPlan):
    """Visits each sequence once a pass, at a window that is drawn anew each time.

    Args:
        sequences: Their numbers, by category.
        starts: The first record of each sequence, and then the number of records.
        batch_size: Records in a batch.
        seed: The DataModule's seed.
    """

    def __init__(self, sequences: Groups, starts: Array, batch_size: int, seed: int) -> None:
        super().__init__(sequences, batch_size, seed)
        self.starts = starts

    def records(self, key: BatchKey) -> list[int]:
        """Return a window of each of a batch's sequences."""
        sequences = super().records(key)
        return [self._draw(sequence, *key, slot) for slot, sequence in enumerate(sequences)]

    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return windows of the category's sequences, going round them if they are few."""
        sequences = super().substitutes(key, slot, count)
        return [self._draw(sequences[n % len(sequences)], *key, slot, n) for n in range(count)]

    def restricted(self, subset: Subset) -> "OneWindowPlan":
        """Return the plan of the sequences that have windows left."""
        starts = subset.before[self.starts]
        sequences = {
            name: [each for each in bucket if starts[each] < starts[each + 1]]
            for name, bucket in zip(self.names, self.buckets, strict=True)
        }
        return OneWindowPlan(sequences, starts, self.batching.sizes[0], self.seed)

    @override
    def outline(self) -> Outline:
        options, arrays = super().outline()
        return Outline(options, arrays | {"starts": self.starts})

    def draws(self, count: int, cursors: Sequence[Cursor], *, whole: bool = False) -> Array:
        """Count a visit to a sequence for all its windows."""
        visits = super().draws(len(self.starts) - 1, cursors, whole=whole)
        return visits.repeat(np.diff(self.starts))

    def of_draws(self, draws: Array) -> BucketPlan:
        """Return the plan of the sequences whose windows are all to come."""
        return super().of_draws(np.minimum.reduceat(draws, self.starts[:-1].astype(np.intp)))

    def _draw(self, sequence: int, *draw: int) -> int:
        first, stop = self.starts[sequence : sequence + 2].tolist()
        return int(first + hash_key(self.seed, "window", *draw) % (stop - first))


def _as_array(records: Sequence[int]) -> Array:
    if isinstance(records, range):
        return np.arange(records.start, records.stop, records.step)
    return records if isinstance(records, np.ndarray) else np.array(records, np.int64)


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
