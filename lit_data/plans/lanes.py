"""Plans whose batch size can change in the middle of a pass.

In a pass each of their groups has a *lane*: a sequence of records that does not depend on the batch
size, and is cut into batches. So a cursor in each lane says what is left, whatever size follows.
"""

import copy
from collections import defaultdict
from collections.abc import Sequence
from typing import Self

import numpy as np

from lit_data.arrays import Array
from lit_data.plans.base import Batching, BatchKey, Cursor, Plan, repeat_warnings


class LanePlan(Plan):
    """Cuts lanes into batches. One that is in use has at least one, and repeats records for it.

    In the pass of a cursor, the batches after it take the lane's last numbers. So every pass has
    the same `lengths`, and that one has `skipped` the first of them.

    Args:
        names: What messages call the lanes.
        counts: The records that each lane has in every pass.
        used: Which lanes have any record at all.
        batch_size: One for all lanes, or one for each.
        seed: The DataModule's seed.
        synced: Whether all ranks must take from the same lane at each step.

    Attributes:
        full_batches: How many each lane fills without repeating a record.
    """

    def __init__(
        self,
        names: Sequence[str],
        counts: Array,
        used: Array,
        batch_size: int | Sequence[int],
        seed: int,
        synced: bool,
    ) -> None:
        sizes = np.broadcast_to(batch_size, len(counts)).tolist()
        super().__init__(used, sizes, seed, synced)
        self.names, self.counts, self._used = names, counts, used
        self._cut(self.batching)

    def places(self, key: BatchKey) -> range:
        """Return where in its lane a batch lies."""
        size = self.batching.sizes[key.group]
        start = key.number * size + int(self.shifts(key.pass_index)[key.group])
        return range(start, start + size)

    def shifts(self, pass_index: int | Array) -> Array:
        """Return how far each lane's batches lie from the multiples of their size."""
        return np.asarray(self._shifts * (self._cursor_passes == pass_index))

    def rebatched(self, batching: Batching) -> Self | None:
        """Return a copy whose lanes are cut in another way."""
        if len(batching.sizes) != len(self.counts):
            return None
        plan = copy.copy(self)
        plan._cut(batching)
        return plan

    def cursors(self, pass_index: int | Array, taken: Array) -> tuple[Cursor, ...]:
        """Turn counts of batches into counts of records."""
        records = taken * self.batching.sizes + self.shifts(pass_index)
        passes = np.broadcast_to(pass_index, len(records))
        return tuple(map(Cursor, passes.tolist(), records.tolist()))

    def warnings(self, world_size: int) -> list[str]:
        """Name the lanes whose records are repeated."""
        by_need: defaultdict[int, dict[str, int]] = defaultdict(dict)
        for lane in np.flatnonzero(self.lengths).tolist():
            needed = self.batching.sizes[lane] * (world_size if self.synced else 1)
            by_need[needed][self.names[lane]] = int(self.counts[lane])
        return [text for need, sizes in by_need.items() for text in repeat_warnings(sizes, need)]

    def _cut(self, batching: Batching) -> None:
        self.batching, sizes = batching, np.array(batching.sizes)
        self.full_batches = self.counts // sizes
        self.lengths = np.maximum(self.full_batches, self._used)
        self._cursor_passes, done = np.array(batching.cursors or [Cursor(0, 0)] * len(sizes)).T
        left = np.maximum(self.counts - done, 0) // sizes
        self.skipped = np.where(done > 0, self.lengths - left, 0)
        self._shifts = done - self.skipped * sizes
