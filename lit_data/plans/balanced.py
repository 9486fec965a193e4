"""A plan in which small categories count as much as large ones."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array
from lit_data.plans.base import Batching, BatchKey, Plan, Subset, repeat_warnings
from lit_data.plans.seeding import cycled_shuffle, hash_key


@dataclass(frozen=True)
class Pool:
    """The records of one category.

    Attributes:
        name: The category.
        records: Its records, each of which is one entry of a cycle.
        extras: Further records, which fill `extra_entries` more entries between them.
        extra_entries: How many entries that is. It may be more or fewer than there are extras.
        chunked: Whether the category takes as many turns as it needs to show every entry.
    """

    name: str
    records: Sequence[int]
    extras: Sequence[int] = ()
    extra_entries: int = 0
    chunked: bool = False

    def __len__(self) -> int:
        return self.extra_entries + len(self.records)

    def restricted(self, subset: Subset) -> "Pool":
        """Return what a subset leaves of the category."""
        records, extras = subset.of(self.records), subset.of(self.extras)
        if len(records) and len(extras):
            return replace(self, records=records, extras=extras)
        return Pool(self.name, records if len(records) else extras, chunked=self.chunked)

    def group_names(self, group_size: int) -> list[str]:
        """Name the groups that this category makes if each holds so many entries."""
        if not self.chunked:
            return [self.name]
        return [f"{self.name}_{chunk:03}" for chunk in range(max(1, -(-len(self) // group_size)))]


def in_whole_batches(size: int, batch_size: int) -> int:
    """Round a number of entries down to whole batches, but to no less than one."""
    return max(1, size // batch_size) * batch_size


class BalancedPlan(Plan):
    """Gives categories equal numbers of batches, in strict turns.

    Each category is cycled and reshuffled at each cycle. Chunks are consecutive stretches of that
    sequence, so they are redrawn in each pass. All ranks take their turn in the same category,
    which keeps the counts equal on any number of them.

    The pools take turns in their order, and empty ones are ignored. In a pass each category or
    chunk has `size` entries, rounded down to whole batches; by default as many as the longest has.
    """

    def __init__(
        self, pools: Sequence[Pool], batch_size: int, seed: int, size: int | None = None
    ) -> None:
        self.pools = [pool for pool in pools if len(pool)]
        self.batch_size, self.size = batch_size, size
        self.group_size = in_whole_batches(size or max(map(len, self.pools)), batch_size)
        self.groups = [
            (number, chunk, name)
            for number, pool in enumerate(self.pools)
            for chunk, name in enumerate(pool.group_names(self.group_size))
        ]
        lengths = [self.group_size // batch_size] * len(self.groups)
        super().__init__(lengths, [batch_size], seed, synced=True)

    @override
    def records(self, key: BatchKey) -> list[int]:
        number, chunk, _ = self.groups[key.group]
        pool, shuffle = self.pools[number], (self.seed, key.pass_index, number)
        start = chunk * self.group_size + key.number * self.batch_size
        entries = cycled_shuffle(
            len(pool), range(start, start + self.batch_size), "order", *shuffle
        )

        def record_at(entry: int) -> int:
            if entry >= pool.extra_entries:
                return int(pool.records[entry - pool.extra_entries])
            (extra,) = cycled_shuffle(len(pool.extras), range(entry, entry + 1), "extras", *shuffle)
            return int(pool.extras[extra])

        return [record_at(entry) for entry in entries.tolist()]

    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return distinct records from anywhere in the category."""
        records = self.pools[self.groups[key.group][0]].records
        return [int(records[i]) for i in self._substitute_places(key, slot, len(records), count)]

    def rebatched(self, batching: Batching) -> "BalancedPlan | None":
        """Return the plan for another batch size, or None if that would change the chunks."""
        plan = BalancedPlan(self.pools, batching.sizes[0], self.seed, self.size)
        plan.batching = batching
        return plan if plan.groups == self.groups and len(batching.sizes) == 1 else None

    @override
    def restricted(self, subset: Subset) -> "BalancedPlan":
        pools = [pool.restricted(subset) for pool in self.pools]
        return BalancedPlan(pools, self.batch_size, self.seed, self.size)

    def fields(self, key: BatchKey) -> dict[str, Any]:
        """Name the batch's chunk as its `category`."""
        number, _, name = self.groups[key.group]
        return {"category": name} if self.pools[number].chunked else {}

    @override
    def fingerprint(self) -> str:
        sizes = [size for pool in self.pools for size in (len(pool.records), pool.extra_entries)]
        return f"{hash_key(super().fingerprint(), *sizes):016x}"

    def warnings(self, world_size: int) -> list[str]:
        """Name the categories that cannot fill one batch without repeating records."""
        return repeat_warnings({pool.name: len(pool) for pool in self.pools}, self.batch_size)

    @property
    def segment_count(self) -> int:
        """A segment is one round of turns."""
        return self.group_size // self.batch_size

    def batches_before(self, pass_index: int, segment: int) -> Array:
        """Count each group's batches in earlier rounds."""
        return np.full_like(self.lengths, segment)

    def interleave(self, pass_index: int, segment: int, counts: Array) -> Array:
        """Keep the groups in their order."""
        return np.repeat(np.arange(len(counts)), counts)
