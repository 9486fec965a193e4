"""What a family tells the loader about its training batches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.plans.seeding import Permutation, hash_key, keyed_integers
from lit_data.plans.subset import Subset

_BATCHES_PER_SEGMENT = 256


class BatchKey(NamedTuple):
    """Names one training batch. With the seed it decides every value in that batch."""

    pass_index: int
    group: int
    number: int


class Cursor(NamedTuple):
    """How many of a lane's records have been taken in one of its passes."""

    pass_index: int
    records: int


@dataclass(frozen=True)
class Batching:
    """What a run's batches rest on beside the data and the seed. A checkpoint stores it.

    Attributes:
        sizes: The size of each lane's batches; of a plan without lanes, its one size.
        spreads_weights: Whether a heavy shard is visited several times. Format 1 had one visit.
        cursors: Where each lane stood when the sizes last changed, if they ever did.
        pass_index: The pass in which the run went on then.
    """

    sizes: tuple[int, ...]
    spreads_weights: bool = True
    cursors: tuple[Cursor, ...] = ()
    pass_index: int = 0


class Plan(ABC):
    """The batches of every pass, whatever the number of ranks.

    Batches lie in *groups*: one for each bucket, category or source. A group's batches are numbered
    from 0 and come up in that order. A pass interleaves the groups in *segments*: `batches_before`
    says how far each group has come when a segment begins, and `interleave` orders the segment. So
    any batch can be found without going through the earlier ones.

    By default every group is spread evenly over the pass, in random turns. Override the segment
    methods for strict turns, or to move all groups through a window of shards together.

    Args:
        lengths: How many batches each group has in a pass. It is the same for every pass.
        sizes: Those of `Batching`.
        seed: The DataModule's seed.
        synced: Whether all ranks must take from the same group at each step.

    Attributes:
        steps_wait: Whether a synced step comes up in the segment of its last batch, not its first.
            It then never needs a shard that the window has yet to reach.
        batching: How it is cut into batches.
        skipped: Each group's batches that lie before its cursor.
    """

    steps_wait = False

    def __init__(
        self, lengths: Sequence[int] | Array, sizes: Sequence[int], seed: int, synced: bool = False
    ) -> None:
        self.lengths = np.array(lengths, np.int64)
        self.skipped = np.zeros_like(self.lengths)
        self.batching = Batching(tuple(map(int, sizes)))
        self.seed = seed
        self.synced = synced

    @abstractmethod
    def records(self, key: BatchKey) -> list[int]:
        """Return the records of a batch.

        A synced group with fewer batches than there are ranks is asked for numbers past its
        length, and repeats its records.
        """

    @abstractmethod
    def substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return up to `count` records of the same group, to try in turn for a bad sample."""

    def far_substitutes(self, key: BatchKey, slot: int, count: int) -> list[int]:
        """Return more of them from all over the group, if `substitutes` keeps to a few shards."""
        return []

    def stand_in(self, key: BatchKey, attempt: int) -> tuple[list[int], dict[str, Any]]:
        """Return the records and `fields` of a batch to try for one without any good sample.

        It is of the largest other group, and so on, and thus the same group on every rank.
        """
        used = np.flatnonzero(self.lengths).tolist()
        groups = sorted(used, key=lambda group: (group == key.group, -self.lengths[group]))
        group = groups[attempt % len(groups)]
        number = hash_key(self.seed, "stand-in", *key, attempt) % int(self.lengths[group])
        other = BatchKey(key.pass_index + 1, group, number)  # No cursor lies in that pass.
        return self.records(other), self.fields(other)

    @abstractmethod
    def rebatched(self, batching: Batching) -> "Plan | None":
        """Return this plan as another run has batched it, or None if that cannot be."""

    def restricted(self, subset: Subset) -> "Plan":
        """Return the plan that a subset of the records would have, under their new numbers."""
        raise NotImplementedError(f"A {type(self).__name__} does not know its records beforehand.")

    def cursors(self, pass_index: int, taken: Array) -> tuple[Cursor, ...] | None:
        """Say where each lane stands after so many of each group's batches, if there are lanes."""
        return None

    def resized(self, sizes: tuple[int, ...], pass_index: int, taken: Array) -> "Plan | None":
        """Return a plan that goes on with other batch sizes, or None if it has no lanes."""
        if (cursors := self.cursors(pass_index, taken)) is None:
            return None
        return self.rebatched(Batching(sizes, self.batching.spreads_weights, cursors, pass_index))

    def fields(self, key: BatchKey) -> dict[str, Any]:
        """Return sample fields that only the plan knows, such as the name of a chunk."""
        return {}

    def shard_window(self, key: BatchKey) -> Sequence[int]:
        """Return the shards in use when a batch comes up, and then those to fetch ahead.

        It is a hint for `RecordDataset.fetch_ahead`, and empty if there is nothing to tell.
        """
        return ()

    def fingerprint(self) -> str:
        """Return a string that changes when a position in this plan would mean another batch."""
        return f"{hash_key(self.synced, *self.lengths.tolist()):016x}"

    def warnings(self, world_size: int) -> list[str]:
        """Return what users should be warned of, such as records that are repeated."""
        return []

    @property
    def segment_count(self) -> int:
        """How many segments a pass has."""
        return max(1, int(self.lengths.sum()) // max(_BATCHES_PER_SEGMENT, len(self.lengths)))

    def batches_before(self, pass_index: int, segment: int) -> Array:
        """Count each group's batches in earlier segments: none at 0, all at `segment_count`."""
        segments = self.segment_count
        # The phase keeps short groups from always coming up in the same segment.
        phases = keyed_integers(len(self.lengths), self.seed, "phases", pass_index) % segments
        return (self.lengths * segment + phases.astype(np.int64)) // segments

    def interleave(self, pass_index: int, segment: int, counts: Array) -> Array:
        """Order a segment: return a sequence of groups, in which each occurs as `counts` says."""
        groups = np.repeat(np.arange(len(counts)), counts)
        keys = keyed_integers(len(groups), self.seed, "turns", pass_index, segment)
        return groups[np.argsort(keys, kind="stable")]

    def _substitute_places(self, key: BatchKey, slot: int, size: int, count: int) -> Array:
        """Return up to `count` distinct places among `size` candidates, in a slot's own order."""
        order = Permutation(size, self.seed, "substitutes", *key, slot)
        return order.take(range(min(count, size)))


def repeat_warnings(sizes: Mapping[str, int], needed: int) -> list[str]:
    """Name the buckets that have fewer records in a pass than one step needs."""
    small = [f"{name} ({size})" for name, size in sizes.items() if size < needed]
    if not small:
        return []
    return [
        f"A step needs {needed} records of one kind, and these have fewer, so their records "
        f"are repeated: {', '.join(small)}. Lower `batch_size` or add data to avoid that. "
        "Rare aspect ratios can also be merged, as far as `max_crop` allows."
    ]
