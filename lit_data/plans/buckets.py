"""The plain plan: every record once a pass, shuffled, in batches that keep to one bucket."""

from collections.abc import Mapping, Sequence

import numpy as np

from lit_data.arrays import Array
from lit_data.plans.base import BatchKey
from lit_data.plans.lanes import LanePlan
from lit_data.plans.seeding import cycled_shuffle
from lit_data.plans.subset import Subset

Groups = Mapping[str, Sequence[int]]
"""Records by the name of their bucket or category. A `range` costs no memory."""


def group_numbers(groups: Groups, count: int) -> Array:
    """Return for each of so many records the place of its group, or -1."""
    numbers = np.full(count, -1, np.int32)
    for number, records in enumerate(groups.values()):
        numbers[np.asarray(records, np.int64)] = number
    return numbers


class BucketPlan(LanePlan):
    """Shuffles each bucket anew in each pass, so the remainder that fills no batch differs.

    Empty buckets are ignored, and one that is smaller than a batch repeats its records.
    """

    def __init__(self, buckets: Groups, batch_size: int, seed: int, synced: bool = False) -> None:
        names = [name for name, records in buckets.items() if len(records)]
        self.buckets = [buckets[name] for name in names]
        counts = np.array(list(map(len, self.buckets)), np.int64)
        super().__init__(names, counts, counts > 0, batch_size, seed, synced)

    def records(self, key: BatchKey) -> list[int]:
        """Return the records of a batch."""
        bucket, positions = self.buckets[key.group], self.places(key)
        shuffle = (self.seed, "order", key.pass_index, key.group)
        return [int(bucket[i]) for i in cycled_shuffle(len(bucket), positions, *shuffle).tolist()]

    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return distinct records from anywhere in the bucket."""
        bucket = self.buckets[key.group]
        return [int(bucket[i]) for i in self._substitute_places(key, slot, len(bucket), count)]

    def restricted(self, subset: Subset) -> "BucketPlan":
        """Return the plan of the smaller buckets."""
        buckets = dict(zip(self.names, map(subset.of, self.buckets), strict=True))
        return BucketPlan(buckets, self.batching.sizes[0], self.seed, self.synced)
