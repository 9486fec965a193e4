"""What a family tells the loader about its training batches."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.plans.seeding import Permutation, hash_key, keyed_integers

_BATCHES_PER_STAGE = 256


class Ticket(NamedTuple):
    """Names one training batch. With the seed it decides every value in that batch."""

    pass_index: int
    lane: int
    number: int


class Plan(ABC):
    """The batches of every pass, whatever the number of ranks.

    Batches lie in *lanes*: one for each bucket, category or source. A lane's batches are numbered
    from 0 and come up in that order. A pass interleaves the lanes in *stages*: `batches_before`
    says how far each lane has come when a stage begins, and `interleave` orders the stage. So any
    batch can be found without going through the earlier ones.

    By default every lane is spread evenly over the pass, in random turns. Override the stage
    methods for strict turns, or to move all lanes through a window of shards together.

    Args:
        lengths: How many batches each lane has in a pass. It is the same for every pass.
        seed: The DataModule's seed.
        synced: Whether all ranks must take from the same lane at each step.

    Attributes:
        steps_wait: Whether a synced step comes up in the stage of its last batch, not its first.
            It then never needs a shard that the window has yet to reach.
    """

    steps_wait = False

    def __init__(self, lengths: Sequence[int] | Array, seed: int, synced: bool = False) -> None:
        self.lengths = np.array(lengths, np.int64)
        self.seed = seed
        self.synced = synced

    @abstractmethod
    def records(self, ticket: Ticket) -> list[int]:
        """Return the records of a batch.

        A synced lane with fewer batches than there are ranks is asked for numbers past its
        length, and repeats its records.
        """

    @abstractmethod
    def substitutes(self, ticket: Ticket, slot: int, count: int) -> list[int]:
        """Return up to `count` records of the same lane, to try in turn for a bad sample."""

    def fields(self, ticket: Ticket) -> dict[str, Any]:
        """Return sample fields that only the plan knows, such as the name of a chunk."""
        return {}

    def window(self, ticket: Ticket) -> Sequence[int]:
        """Return the shards in use when a batch comes up, and then those to fetch ahead.

        It is a hint for `RecordDataset.fetch_ahead`, and empty if there is nothing to tell.
        """
        return ()

    def fingerprint(self) -> str:
        """Return a text that changes when a position in this plan would mean another batch."""
        return f"{hash_key(self.synced, *self.lengths.tolist()):016x}"

    def cautions(self, world_size: int) -> list[str]:
        """Return what users should be warned of, such as records that are repeated."""
        return []

    @property
    def stage_count(self) -> int:
        """How many stages a pass has."""
        return max(1, int(self.lengths.sum()) // max(_BATCHES_PER_STAGE, len(self.lengths)))

    def batches_before(self, pass_index: int, stage: int) -> Array:
        """Count each lane's batches in earlier stages: none at 0, all at `stage_count`."""
        stages = self.stage_count
        # The phase keeps short lanes from always coming up in the same stage.
        phases = keyed_integers(len(self.lengths), self.seed, "phases", pass_index) % stages
        return (self.lengths * stage + phases.astype(np.int64)) // stages

    def interleave(self, pass_index: int, stage: int, counts: Array) -> Array:
        """Order a stage: return a sequence of lanes, in which each occurs as `counts` says."""
        lanes = np.repeat(np.arange(len(counts)), counts)
        keys = keyed_integers(len(lanes), self.seed, "turns", pass_index, stage)
        return lanes[np.argsort(keys, kind="stable")]

    def _substitute_places(self, ticket: Ticket, slot: int, size: int, count: int) -> Array:
        """Return up to `count` distinct places among `size` candidates, in a slot's own order."""
        order = Permutation(size, self.seed, "substitutes", *ticket, slot)
        return order.take(range(min(count, size)))


def repeat_cautions(sizes: Mapping[str, int], needed: int) -> list[str]:
    """Name the buckets that have fewer records in a pass than one step needs."""
    small = [f"{name} ({size})" for name, size in sizes.items() if size < needed]
    if not small:
        return []
    return [
        f"A step needs {needed} records of one kind, and these have fewer, so their records "
        f"are repeated: {', '.join(small)}. Lower `batch_size` or add data to avoid that."
    ]
