"""Which of a source's rows a split uses, and in which group each is batched."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.datasets.sharded import Window
from lit_data.plans.merging import Group, crop_limit, merge_rare, shape_ranges
from lit_data.plans.shard_groups import ShardGroups, pack_shard_groups
from lit_data.sources.base import Source
from lit_data.sources.unused import warn_if_mostly_unused
from lit_data.storage.index_cache import cached_index
from lit_data.storage.packed import PackedIndex

_MOST_EXACT_WEIGHTS = 100


class Share(NamedTuple):
    """One side of a source that `fraction` of is held out for validation."""

    fraction: float = 0.0
    is_held_out: bool = False

    def holds(self, source: Source) -> Array:
        """Tell which rows belong to this side."""
        if not self.fraction:
            return np.ones(len(source), bool)
        return np.asarray((source.packed["hashes"] < self.fraction * 2.0**64) == self.is_held_out)


class Grouping(ABC):
    """A recipe's buckets. Its `repr` keys the cache, so it is a frozen dataclass."""

    @abstractmethod
    def groups(self) -> Sequence[Group]:
        """List the groups."""

    @abstractmethod
    def assign(self, source: Source) -> Array:
        """Return each row's place in `groups`."""

    def misfits(self, source: Source, numbers: Array) -> Iterator[tuple[str, Array]]:
        """Yield each reason for which rows do not fit their groups, with a mask of those rows."""
        return iter(())


class Selection:
    """A split's records: rows of a source in their order, each in a group.

    Args:
        source: The indexed source.
        share: The split's side of it.
        grouping: The recipe's buckets.
        window: The user's `shard_window`.
        min_sizes: A group with fewer records than this, or than its own number, joins another.
        max_crop: Unless that would cut a greater share from one of its images.

    Attributes:
        window: How many shards are mixed at a time.
        left_out: The other rows, by reason.
        notes: Facts for `summary()`.
    """

    def __init__(
        self,
        source: Source,
        share: Share,
        grouping: Grouping,
        window: Window,
        min_sizes: int | Sequence[int] | None,
        max_crop: float,
    ) -> None:
        self.source, self.share, self.grouping = source, share, grouping
        self.window, self.min_sizes = source.window(window), min_sizes
        self.max_crop = crop_limit(max_crop, source.storage.rules)
        self.packed = self._cached() if source.packed.stored else self._select()
        self.shard_groups = ShardGroups(self.packed, [group.name for group in grouping.groups()])
        # A source's own are counted once, with its training side.
        of_source = {} if share.is_held_out else source.left_out
        self.left_out = of_source | self.packed.meta["left_out"]
        self.notes: dict[str, str] = source.notes() | self.packed.meta["notes"]
        sound = {why: n for why, n in self.left_out.items() if why not in source.faults}
        warn_if_mostly_unused(source, len(self.packed["rows"]), sound)  # Faults are named anyway.

    def _cached(self) -> PackedIndex:
        assert self.source.packed.stored
        path, checksum = self.source.packed.stored

        def build() -> PackedIndex:
            index = self._select()
            index.meta["of"] = checksum
            return index

        merging = self.min_sizes, self.max_crop
        key = [path.name, self.share, repr(self.grouping), self.window == "all", merging]
        storage = self.source.storage
        return cached_index(
            storage, "selection-2", [], build, key, lambda i: i.meta["of"] == checksum
        )

    def _select(self) -> PackedIndex:
        source, left_out, notes = self.source, dict[str, int](), dict[str, str]()
        kept = self.share.holds(source)
        if not self.share.is_held_out:
            left_out["rows held out for validation"] = int((~kept).sum())
        numbers = self.grouping.assign(source).astype(np.int32, copy=False)
        weights = self._weights(notes)

        def drop_misfits() -> None:
            for reason, rows in self.grouping.misfits(source, numbers):
                left_out[reason] = left_out.get(reason, 0) + int((kept & rows).sum())
                kept[rows] = False

        drop_misfits()
        if self.min_sizes:
            groups = self.grouping.groups()
            counts = np.bincount(numbers[kept], weights[kept], len(groups))
            ranges = shape_ranges(len(groups), numbers[kept], source.packed["ratios"][kept])
            targets, notes_on_merges = merge_rare(
                groups, counts, self.min_sizes, ranges, self.max_crop
            )
            numbers, notes = targets[numbers], notes | notes_on_merges
            drop_misfits()

        rows = np.flatnonzero(kept).astype(np.min_scalar_type(len(kept)))
        chosen = slice(None) if kept.all() else kept  # Copies would double the peak of memory.
        is_full = self.window == "all"
        shards = np.zeros(len(rows), np.int8) if is_full else source.packed["shards"][chosen]
        arrays = {"rows": rows, "groups": numbers[chosen]}
        arrays |= pack_shard_groups(arrays["groups"], shards, weights[chosen])
        counted = {reason: count for reason, count in left_out.items() if count}
        return PackedIndex(arrays, {"left_out": counted, "notes": notes})

    def _weights(self, notes: dict[str, str]) -> Array:
        """Round a column of very many weights, as a plan's work grows with their number."""
        weights = self.source.packed["weights"]
        if not self.source.packed.meta.get("weight_column"):
            return weights
        if len(np.unique(weights)) > _MOST_EXACT_WEIGHTS:
            notes["weights"] = "rounded to two significant digits"
            units = 10 ** (np.floor(np.log10(weights)) - 1)
            weights = np.round(np.round(weights / units) * units, 12)
        return weights
