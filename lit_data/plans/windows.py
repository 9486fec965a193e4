"""The plan for sharded data: a window moves over the shards, and batches are drawn from it.

Each pass shuffles the shards, and each segment moves the window on. A shard gives an equal share
of its records to every segment that it is in the window for. A group's batches are cut from its
segments' records, shuffled within each segment and laid end to end. So a node needs few shards at a
time and each for one stretch of the pass, and yet a batch mixes shards.
"""

import zlib
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.plans.base import Batching, BatchKey, Plan
from lit_data.plans.lanes import LanePlan
from lit_data.plans.seeding import cycled_shuffle, hash_key
from lit_data.plans.shard_groups import ShardGroups
from lit_data.plans.shard_pass import ShardPass, Window
from lit_data.plans.subset import Subset

_KEPT_PASSES = 3
_MOST_SHARDS_AHEAD = 1024


class WindowPlan(LanePlan):
    """Draws each record as often as its weight says, from a moving window of shards.

    `batch_size` may have a number for each group. A group smaller than a batch repeats its records.
    """

    steps_wait = True

    def __init__(
        self,
        shard_groups: ShardGroups,
        batch_size: int | Sequence[int],
        seed: int,
        *,
        synced: bool = False,
        window: int | None = None,
    ) -> None:
        self.shard_groups, self._window_size = shard_groups, window
        self._set_window(spreads_weights=True)
        names, counts = shard_groups.group_names, shard_groups.fewest_draws()
        used = np.array([len(shard_groups.used_in(group)) > 0 for group in range(len(names))])
        super().__init__(names, counts, used, batch_size, seed, synced)

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_passes": ()}

    def records(self, key: BatchKey) -> list[int]:
        """Return the records of a batch."""
        shard_pass, group, places = self._pass(key.pass_index), key.group, self.places(key)
        if not self.full_batches[group]:
            pool = shard_pass.pool(group)
            shuffle = (self.seed, "order", key.pass_index, group)
            return pool.records(cycled_shuffle(pool.size, places, *shuffle))
        return shard_pass.records(group, np.asarray(places))

    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return distinct records from the window; if it has too few, from the whole group."""
        near = self._records_from(self._segment_of(key), key, slot, count)
        far = self.far_substitutes(key, slot, count) if len(near) < count else []
        return list(dict.fromkeys(near + far))[:count]

    def far_substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return distinct records from the whole group."""
        return self._records_from(None, key, slot, count)

    def shard_window(self, key: BatchKey) -> Sequence[int]:
        """Return the shards in a batch's window, and then those that enter it next."""
        shard_pass, segment = self._pass(key.pass_index), self._segment_of(key)
        size = self.window.block_size
        if size * self.window.width > _MOST_SHARDS_AHEAD:  # No cache holds as many.
            return ()
        if self.synced:  # A step of a rare group gathers batches from segments that are long over.
            draws = shard_pass.drawn_before(segment + 1) - shard_pass.drawn_before(segment)
            if key.group != draws.argmax():
                return ()
        shards = shard_pass.shards[segment * size : (segment + self.window.width + 1) * size]
        return list(dict.fromkeys(shards.tolist()))

    def restricted(self, subset: Subset) -> "WindowPlan":
        """Return the plan of the smaller shards."""
        parts, sizes = self.shard_groups.restricted(subset), self.batching.sizes
        return WindowPlan(parts, sizes, self.seed, synced=self.synced, window=self._window_size)

    def fingerprint(self) -> str:
        """Return a string that changes with the parts and the window."""
        columns = ("starts", "group", "shard", "numerator", "denominator")
        sums = [zlib.crc32(np.ascontiguousarray(self.shard_groups[c], "<i8").data) for c in columns]
        if len(set(self.batching.sizes)) > 1:  # Format 1 holds only the largest.
            sums += self.batching.sizes
        shape = self.window.block_size, self.window.width
        return f"{hash_key(super().fingerprint(), *shape, *sums):016x}"

    @property
    def segment_count(self) -> int:
        """How many places the window takes in a pass."""
        return self.window.places

    def batches_before(self, pass_index: int, segment: int) -> Array:
        """Count each group's batches whose records all belong to earlier segments."""
        if segment >= self.segment_count:
            return self.lengths
        drawn = self._pass(pass_index).drawn_before(segment) - self.shifts(pass_index)
        return np.asarray((drawn // self.batching.sizes).clip(0, self.full_batches))

    def _records_from(self, segment: int | None, key: BatchKey, slot: int, count: int) -> list[int]:
        pool = self._pass(key.pass_index).pool(key.group, segment)
        return pool.records(self._substitute_places(key, slot, pool.size, count))

    def _segment_of(self, key: BatchKey) -> int:
        """Return the segment of a batch's last record."""
        if not self.full_batches[key.group]:
            return self.window.places - 1
        return self._pass(key.pass_index).segment_of(key.group, self.places(key)[-1])

    def _cut(self, batching: Batching) -> None:
        if batching.spreads_weights != self.batching.spreads_weights:
            self._set_window(batching.spreads_weights)
        super()._cut(batching)

    def _set_window(self, spreads_weights: bool) -> None:
        self.window = Window(self.shard_groups, self._window_size, spreads_weights)
        self._passes: tuple[ShardPass, ...] = ()

    def _pass(self, index: int) -> ShardPass:
        kept = self._passes  # Read once: a prefetching thread may replace it.
        shard_pass = next((each for each in kept if each.index == index), None)
        if shard_pass is None:
            shard_pass = ShardPass(self.window, self.seed, index)
            self._passes = (shard_pass, *kept)[:_KEPT_PASSES]
        return shard_pass


class FullShufflePlan(WindowPlan):
    """Draws each record as often as its weight says, from all shards at once."""

    steps_wait = False
    # The window never moves, so the groups take turns in short segments, as in any other plan.
    segment_count = Plan.segment_count
    batches_before = Plan.batches_before
    shard_window = Plan.shard_window

    def __init__(
        self, shard_groups: ShardGroups, batch_size: int | Sequence[int], seed: int, synced: bool
    ) -> None:
        window = len(shard_groups["shard"])
        super().__init__(shard_groups, batch_size, seed, synced=synced, window=window)

    def restricted(self, subset: Subset) -> "FullShufflePlan":
        """Return the plan of fewer records."""
        parts = self.shard_groups.restricted(subset)
        return FullShufflePlan(parts, self.batching.sizes, self.seed, self.synced)
