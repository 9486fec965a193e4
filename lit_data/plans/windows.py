"""The plan for sharded data: a window moves over the shards, and batches are drawn from it.

Each pass shuffles the shards, and each segment moves the window on. A shard gives an equal share
of its records to every segment that it is in the window for. A group's batches are cut from its
segments' records, shuffled within each segment and laid end to end. So a node needs few shards at a
time and each for one stretch of the pass, and yet a batch mixes shards.
"""

import zlib
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import numpy as np

from lit_data.arrays import Array
from lit_data.plans.base import BatchKey, Plan, repeat_warnings
from lit_data.plans.seeding import Permutation, cycled_shuffle, hash_key, keyed_integers
from lit_data.plans.shard_groups import ShardGroups
from lit_data.storage.packed import starts_of

_LARGEST_DEFAULT_WINDOW = 16
_MOST_SEGMENTS_PER_SHARD = 16
_KEPT_PASSES = 3


def default_window(shard_count: int) -> int:
    """Return an eighth of the shards, from 2 to 16. A cache twice as large then holds them."""
    return min(max(shard_count // 8, 2), _LARGEST_DEFAULT_WINDOW)


class WindowPlan(Plan):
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
        self.shard_groups = shard_groups
        self.batch_sizes = np.broadcast_to(batch_size, len(shard_groups.group_names)).tolist()
        used = shard_groups["numerator"] > 0
        self.shard_count = len(np.unique(shard_groups["shard"][used]))
        window = max(1, min(window or default_window(self.shard_count), self.shard_count))
        # A wide window moves by a block of shards, which bounds the work of laying out a pass.
        self.block_size = -(-window // _MOST_SEGMENTS_PER_SHARD)
        self.window_blocks = -(-window // self.block_size)
        self.window_places = max(
            1, -(-self.shard_count // self.block_size) - self.window_blocks + 1
        )
        self.draw_counts = shard_groups.fewest_draws()
        has_records = np.bincount(shard_groups["group"][used], minlength=len(self.draw_counts)) > 0
        self.full_batches = self.draw_counts // self.batch_sizes
        super().__init__(np.maximum(self.full_batches, has_records), seed, synced)
        self._passes: tuple[_ShardPass, ...] = ()

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"_passes": ()}

    def records(self, key: BatchKey) -> list[int]:
        """Return the records of a batch."""
        shard_pass, group = self._pass(key.pass_index), key.group
        size = self.batch_sizes[group]
        places = range(key.number * size, (key.number + 1) * size)
        if not self.full_batches[group]:
            pool = shard_pass.pool(group)
            shuffle = (self.seed, "order", key.pass_index, group)
            return pool.records(cycled_shuffle(pool.size, places, *shuffle))
        return shard_pass.records(group, np.asarray(places))

    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return distinct records from the window; if it has too few, from the whole group."""
        shard_pass, found = self._pass(key.pass_index), dict[int, None]()
        for segment in (self._segment_of(key), None):
            if len(found) < count:
                pool = shard_pass.pool(key.group, segment)
                places = self._substitute_places(key, slot, pool.size, count)
                found |= dict.fromkeys(pool.records(places))
        return list(found)[:count]

    def shard_window(self, key: BatchKey) -> Sequence[int]:
        """Return the shards in a batch's window, and then those that enter it next."""
        shard_pass, segment = self._pass(key.pass_index), self._segment_of(key)
        # A synced step of a rare group gathers batches from segments that are long over.
        if self.synced and key.group != np.diff(shard_pass.drawn[:, segment:][:, :2]).argmax():
            return ()
        first, end = segment * self.block_size, (segment + self.window_blocks + 1) * self.block_size
        return [int(shard) for shard in shard_pass.shards[first:end]]

    def fingerprint(self) -> str:
        """Return a string that changes with the parts and the window."""
        columns = ("starts", "group", "shard", "numerator", "denominator")
        sums = [zlib.crc32(self.shard_groups[column].astype("<i8").tobytes()) for column in columns]
        if len(set(self.batch_sizes)) > 1:  # A checkpoint itself holds only the largest.
            sums += self.batch_sizes
        return f"{hash_key(super().fingerprint(), self.block_size, self.window_blocks, *sums):016x}"

    def warnings(self, world_size: int) -> list[str]:
        """Name the groups whose records are repeated."""
        names, used = self.shard_groups.group_names, np.flatnonzero(self.lengths).tolist()
        by_need: defaultdict[int, dict[str, int]] = defaultdict(dict)
        for group in used:
            needed = self.batch_sizes[group] * (world_size if self.synced else 1)
            by_need[needed][names[group]] = int(self.draw_counts[group])
        return [
            text for needed, sizes in by_need.items() for text in repeat_warnings(sizes, needed)
        ]

    @property
    def segment_count(self) -> int:
        """How many places the window takes in a pass."""
        return self.window_places

    def batches_before(self, pass_index: int, segment: int) -> Array:
        """Count each group's batches whose records all belong to earlier segments."""
        if segment >= self.segment_count:
            return self.lengths
        whole = self._pass(pass_index).drawn[:, segment] // self.batch_sizes
        return np.asarray(np.minimum(whole, self.full_batches))

    def _segment_of(self, key: BatchKey) -> int:
        """Return the segment of a batch's last record."""
        if not self.full_batches[key.group]:
            return self.window_places - 1
        drawn = self._pass(key.pass_index).drawn[key.group]
        segment = np.searchsorted(drawn, (key.number + 1) * self.batch_sizes[key.group]) - 1
        return min(int(segment), self.window_places - 1)

    def _pass(self, index: int) -> "_ShardPass":
        kept = self._passes  # Read once: a prefetching thread may replace it.
        shard_pass = next((each for each in kept if each.index == index), None)
        if shard_pass is None:
            shard_pass = _ShardPass(self, index)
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


class _PartRecords:
    """The records of some parts, each once."""

    def __init__(self, shard_groups: ShardGroups, chosen: Array) -> None:
        self.shard_groups, self.chosen = shard_groups, chosen
        self.starts = starts_of(shard_groups["starts"][chosen + 1] - shard_groups["starts"][chosen])
        self.size = int(self.starts[-1])

    def records(self, places: Array) -> list[int]:
        which = np.searchsorted(self.starts, places, side="right") - 1
        rows = places - self.starts[which]
        return list(self.shard_groups.records(self.chosen[which], rows).tolist())


class _ShardPass:
    """One pass's order of shards, and what each part gives to each segment.

    Attributes:
        shards: The shards in the order in which they enter the window.
        drawn: `[groups, segments + 1]`, each group's draws before each segment.
    """

    def __init__(self, plan: WindowPlan, index: int) -> None:
        self.shard_groups, self.seed, self.index = plan.shard_groups, plan.seed, index
        self.width, self.segment_count = plan.window_blocks, plan.window_places
        used = np.flatnonzero(self.shard_groups["numerator"])
        shards, shard_of = np.unique(self.shard_groups["shard"][used], return_inverse=True)
        places = Permutation(len(shards), self.seed, "shards", index).take(np.arange(len(shards)))
        self.shards = shards[np.argsort(places)]

        # From here on, the arrays list the parts by group and then by their shard's place.
        order = np.lexsort((places[shard_of], self.shard_groups["group"][used]))
        self.part = used[order]
        self.group = self.shard_groups["group"][self.part]
        self.block = places[shard_of][order] // plan.block_size
        self.draws = self.shard_groups.draws(index)[self.part]
        self.keys = (keyed_integers(len(used), self.seed, "runs", index) >> 1).astype(np.int64)
        self.drawn = self._count_draws(len(plan.lengths))

    def records(self, group: int, places: Array) -> list[int]:
        """Return the records at some places of a group, which starts again after its end."""
        drawn = self.drawn[group]
        places = places % drawn[-1]
        segments = np.searchsorted(drawn, places, side="right") - 1
        records = np.empty_like(places)
        for segment in np.unique(segments).tolist():
            chosen = segments == segment
            records[chosen] = self._records_in(group, segment, places[chosen] - drawn[segment])
        return list(records.tolist())

    def pool(self, group: int, segment: int | None = None) -> _PartRecords:
        """Return a group's records: those in a segment's window, or all."""
        return _PartRecords(self.shard_groups, self.part[self._span(group, segment)])

    def _records_in(self, group: int, segment: int, places: Array) -> Array:
        span = self._span(group, segment)
        given = self._given_before(span, segment)
        starts = starts_of(self._given_before(span, segment + 1) - given)
        order = Permutation(int(starts[-1]), self.seed, "order", self.index, group, segment)
        places = order.take(places)
        which = np.searchsorted(starts, places, side="right") - 1
        turns = given[which] + places - starts[which]
        draws = _spread(turns, self.draws[span][which], self.keys[span][which])
        return self.shard_groups.drawn(self.part[span][which], draws, self.index, self.seed)

    def _span(self, group: int, segment: int | None) -> slice:
        start, end = np.searchsorted(self.group, [group, group + 1])
        if segment is None:
            return slice(start, end)
        return slice(*start + self.block[start:end].searchsorted([segment, segment + self.width]))

    def _given_before(self, span: slice, segment: int | Array) -> Array:
        """Count the draws that some parts give to earlier segments."""
        first = np.maximum(self.block[span] - self.width + 1, 0)
        stay = np.minimum(self.block[span] + 1, self.segment_count) - first
        elapsed = np.clip(segment - first, 0, stay)
        return np.asarray((self.draws[span] * elapsed + self.keys[span] % stay) // stay)

    def _count_draws(self, group_count: int) -> Array:
        counts = np.zeros((group_count, self.segment_count + 1), np.int64)
        latest, every = np.minimum(self.block, self.segment_count - 1), slice(None)
        after = self.draws
        for back in range(min(self.width, self.segment_count)):
            segment = np.maximum(latest - back, 0)
            before = self._given_before(every, segment)
            np.add.at(counts, (self.group, segment + 1), after - before)
            after = before
        return np.cumsum(counts, axis=1)


def _spread(turns: Array, sizes: Array, keys: Array) -> Array:
    """Map `range(size)` onto itself by a keyed stride, so that neighbours go to other segments."""
    strides = (keys >> 32) % sizes
    while (shared := np.gcd(strides, sizes) > 1).any():
        strides += shared
    return np.asarray((turns * strides + (keys >> 8)) % sizes)
