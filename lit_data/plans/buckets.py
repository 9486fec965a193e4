"""The plain plan: every record once a pass, shuffled, in batches that keep to one bucket."""

from collections.abc import Mapping, Sequence

from lit_data.plans.base import BatchKey, Plan, repeat_warnings
from lit_data.plans.seeding import cycled_shuffle

Groups = Mapping[str, Sequence[int]]
"""Records by the name of their bucket or category. A `range` costs no memory."""


class BucketPlan(Plan):
    """Shuffles each bucket anew in each pass, so the remainder that fills no batch differs.

    Empty buckets are ignored, and one that is smaller than a batch repeats its records.
    """

    def __init__(self, buckets: Groups, batch_size: int, seed: int, synced: bool = False) -> None:
        self.names = [name for name, records in buckets.items() if len(records)]
        self.buckets = [buckets[name] for name in self.names]
        self.batch_size = batch_size
        lengths = [max(1, len(bucket) // batch_size) for bucket in self.buckets]
        super().__init__(lengths, seed, synced)

    def records(self, key: BatchKey) -> list[int]:
        """Return the records of a batch."""
        bucket = self.buckets[key.group]
        positions = range(key.number * self.batch_size, (key.number + 1) * self.batch_size)
        shuffle = (self.seed, "order", key.pass_index, key.group)
        return [int(bucket[i]) for i in cycled_shuffle(len(bucket), positions, *shuffle).tolist()]

    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return distinct records from anywhere in the bucket."""
        bucket = self.buckets[key.group]
        return [int(bucket[i]) for i in self._substitute_places(key, slot, len(bucket), count)]

    def warnings(self, world_size: int) -> list[str]:
        """Name the buckets whose records are repeated."""
        sizes = dict(zip(self.names, map(len, self.buckets), strict=True))
        return repeat_warnings(sizes, self.batch_size * (world_size if self.synced else 1))
