"""A plan for shards whose sample counts are not known before they are opened."""

from collections.abc import Callable, Sequence

from typing_extensions import override

from lit_data.plans.base import Batching, BatchKey, Plan
from lit_data.plans.seeding import Permutation, cycled_shuffle, hash_key

DEFAULT_WINDOW = 16
_SHARDS_TRIED = 16

OpenFirst = Callable[[Sequence[int]], tuple[int, int]]
"""Given shards in order of preference, returns the first that has samples, and how many."""


def shards_to_try(shard_count: int, seed: int, pass_index: int = 0, visit: int = 0) -> list[int]:
    """Return the shard of a visit, then those that stand in for it if it has no samples."""
    places = [(visit + step) % shard_count for step in range(min(_SHARDS_TRIED, shard_count))]
    return list(Permutation(shard_count, seed, "visits", pass_index).take(places).tolist())


class StreamingPlan(Plan):
    """Visits each shard once a pass and takes the same number of batches from it.

    So a position names its shard without any other being opened. A shard with more samples drops
    some, others in each pass, and one with fewer repeats some. Sample `row` of a shard is record
    `row * shard_count + shard`.

    Args:
        shard_count: How many shards there are.
        samples_per_visit: What a shard is expected to hold.
        open_first: Counts a shard's samples. It is called in the worker that reads them.
        batch_size: Records in a batch, all of one shard.
        seed: The DataModule's seed.
        window: How many shards take turns, batch by batch. If it is a multiple of the number of
            workers on all ranks, then each shard is opened by one worker only.
    """

    def __init__(
        self,
        shard_count: int,
        samples_per_visit: int,
        open_first: OpenFirst,
        batch_size: int,
        seed: int,
        window: int | None = None,
    ) -> None:
        self.shard_count, self.samples_per_visit = shard_count, samples_per_visit
        self.open_first = open_first
        self.batch_size = batch_size
        self.batches_per_visit = max(1, samples_per_visit // batch_size)
        self.window_size = min(window or DEFAULT_WINDOW, shard_count)
        super().__init__([shard_count * self.batches_per_visit], [batch_size], seed)

    @override
    def records(self, key: BatchKey) -> list[int]:
        visit, batch = self._visit_of(key)
        shard, count = self.open_first(self._shards(key, visit))
        positions = range(batch * self.batch_size, (batch + 1) * self.batch_size)
        rows = cycled_shuffle(count, positions, self.seed, "order", key.pass_index, visit)
        return list((rows * self.shard_count + shard).tolist())

    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return distinct records of the batch's own shard."""
        shard, size = self.open_first(self._shards(key, self._visit_of(key)[0]))
        rows = self._substitute_places(key, slot, size, count)
        return list((rows * self.shard_count + shard).tolist())

    @override
    def rebatched(self, batching: Batching) -> "StreamingPlan | None":
        shards = self.shard_count, self.samples_per_visit, self.open_first
        plan = StreamingPlan(*shards, batching.sizes[0], self.seed, self.window_size)
        plan.batching = batching
        return plan if len(batching.sizes) == 1 else None

    def shard_window(self, key: BatchKey) -> Sequence[int]:
        """Return the batch's shard and, late in its visit, the one that takes over its turns."""
        visit, batch = self._visit_of(key)
        visits = [visit]
        if 2 * batch >= self.batches_per_visit and visit + self.window_size < self.shard_count:
            visits.append(visit + self.window_size)
        return [self._shards(key, number)[0] for number in visits]

    @override
    def fingerprint(self) -> str:
        shape = self.shard_count, self.batches_per_visit, self.window_size
        return f"{hash_key('streaming', *shape):016x}"

    def warnings(self, world_size: int) -> list[str]:
        """Say that a pass is not exact."""
        return [
            f"Streaming takes {self.batches_per_visit * self.batch_size} samples from each shard "
            "in a pass, so shards with more drop some and shards with fewer repeat some. Index "
            "the shards once with `streaming=False` to get each sample exactly once."
        ]

    def _visit_of(self, key: BatchKey) -> tuple[int, int]:
        """Return the place of a batch's shard in the pass, and the batch's number in that visit."""
        window, within = divmod(key.number, self.window_size * self.batches_per_visit)
        first = window * self.window_size
        batch, column = divmod(within, min(self.window_size, self.shard_count - first))
        return first + column, batch

    def _shards(self, key: BatchKey, visit: int) -> list[int]:
        return shards_to_try(self.shard_count, self.seed, key.pass_index, visit)
