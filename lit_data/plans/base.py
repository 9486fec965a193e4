"""What a plan is: the contract by which a family tells the loader its training batches.

A *pass* goes once through the data. A *group* is a bucket, category or source, and a batch never
spans two.
"""

import copy
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array
from lit_data.plans.seeding import Permutation, hash_key, keyed_integers
from lit_data.storage.packed import starts_of

_BATCHES_PER_SEGMENT = 256

DRAWS_AT_A_TIME = 2**16
"""Going through a whole pass in pieces of this size bounds the memory."""

Weights = tuple[float, ...]
"""Each source's share of a mixture's steps."""


class BatchKey(NamedTuple):
    """Names one training batch. With the seed it decides every value in that batch."""

    pass_index: int
    group: int
    number: int


class Cursor(NamedTuple):
    """How many of a group's records have been taken in one of its passes."""

    pass_index: int
    records: int


@dataclass(frozen=True)
class Batching:
    """What a run's batches rest on beside the data and the seed. A checkpoint stores it.

    Attributes:
        sizes: The size of each group's batches in a `ResizablePlan`; in others, the one size.
        spreads_weights: Whether a heavy shard is visited several times in a pass. Runs that began
            with one visit keep it, as it is another order.
        cursors: Where each group stood when the sizes last changed, if they ever did.
        pass_index: The pass in which the run went on then.
        weights: A mixture's present weights. Without any, each source has its natural share.
        starts: How many batches each of a mixture's groups had given then, over all its passes.
    """

    sizes: tuple[int, ...]
    spreads_weights: bool = True
    cursors: tuple[Cursor, ...] = ()
    pass_index: int = 0
    weights: Weights = ()
    starts: tuple[int, ...] = ()


class Standing(NamedTuple):
    """Where one source stands: for each group of its own plan, the pass and the batches taken."""

    plan: "Plan"
    passes: Array
    taken: Array

    @classmethod
    def at_start(cls, plan: "Plan", pass_index: int) -> "Standing":
        """Return the beginning of a pass."""
        return cls(plan, np.full_like(plan.lengths, pass_index), np.zeros_like(plan.lengths))

    @property
    def pass_index(self) -> int:
        """The pass of the largest group. In a mixture, others may be in another."""
        return int(self.passes[self.plan.lengths.argmax()])


class Outline(NamedTuple):
    """All that a plan rests on beside its `Batching`: JSON values, and arrays of integers."""

    options: dict[str, Any]
    arrays: dict[str, Array]


class Subset:
    """The records that a mask keeps, numbered anew in their order.

    Attributes:
        before: For each old number, how many kept records lie before it. Their total comes last.
    """

    def __init__(self, kept: Array) -> None:
        self.kept = kept
        self.before = starts_of(kept).astype(np.min_scalar_type(len(kept)))

    def of(self, records: Sequence[int]) -> Sequence[int]:
        """Drop from some records those that are not kept, and renumber the rest."""
        old = np.asarray(records, np.int64)
        return self.before[old[self.kept[old]]]  # type: ignore[return-value]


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
        sizes: The batch sizes, as in `Batching`.
        seed: The DataModule's seed.
        synced: Whether all ranks must take from the same group at each step.

    Attributes:
        steps_wait: Whether a synced step comes up in the segment of its last batch, not its first.
            It then never needs a shard that the window has yet to reach.
        batching: How it is cut into batches.
        skipped: Each group's batches that lie before its cursor.
        is_aligned: Whether each of its passes is that same pass of every source.
        phases: A mixture's weights, by the step from which they hold. The first is 0.
    """

    steps_wait = is_mixture = False
    is_aligned = True
    phases: Mapping[int, Weights] = {0: ()}

    def __init__(
        self, lengths: Sequence[int] | Array, sizes: Sequence[int], seed: int, synced: bool = False
    ) -> None:
        self.lengths = np.array(lengths, np.int64)
        self.skipped = np.zeros_like(self.lengths)
        self.batching = Batching(tuple(map(int, sizes)))
        self.seed = seed
        self.synced = synced
        self._fingerprint: tuple[Batching | None, str] = None, ""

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

        The attempts go through the other groups from the largest down, so all ranks try the same.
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

    @property
    def sources(self) -> Sequence["Plan"]:
        """The plans that a mixture is made of. Any other plan is its own only source."""
        return [self]

    def with_sources(self, sources: Sequence["Plan"]) -> "Plan":
        """Return the plan of other `sources`, as at the start of a run."""
        return sources[0]

    def standings(self, pass_index: int, taken: Array) -> list[Standing]:
        """Say where each source stands, given how many batches of a pass each group has given."""
        return [Standing(self, np.full_like(taken, pass_index), taken)]

    def going_on(self, standings: Sequence[Standing], pass_index: int, weights: Weights) -> "Plan":
        """Return a plan in which each source goes on where it stands, with its standing's plan.

        The run continues in the `pass_index` of that plan's batching, after what it has `skipped`.
        """
        return standings[0].plan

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

    @property
    def known_fingerprint(self) -> str:
        """The `fingerprint`, which is costly, worked out once for each batching."""
        if self._fingerprint[0] is not self.batching:
            self._fingerprint = self.batching, self.fingerprint()
        return self._fingerprint[1]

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


class ResizablePlan(Plan):
    """A plan whose batch size can change in the middle of a pass.

    In a pass each group is a sequence of records that does not depend on the batch size, and is
    cut into batches. So a cursor in each sequence says what is left, whatever size follows. A
    group with too few records for one batch repeats them.

    In the pass of a cursor, the batches after it take the group's last numbers. So every pass has
    the same `lengths`, and that one has `skipped` the first of them.

    Args:
        names: What messages call the groups.
        counts: The records that each group has in every pass.
        used: Which groups have any record at all.
        batch_size: One for all groups, or one for each.
        seed: The DataModule's seed.
        synced: Whether all ranks must take from the same group at each step.

    Attributes:
        full_batches: How many each group fills without repeating a record.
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
        self.names, self.counts, self.used = names, counts, used
        self._cut(self.batching)

    def places(self, key: BatchKey) -> range:
        """Return where in its group's sequence a batch lies."""
        size = self.batching.sizes[key.group]
        start = key.number * size + int(self.shifts(key.pass_index)[key.group])
        return range(start, start + size)

    def shifts(self, pass_index: int | Array) -> Array:
        """Return how far each group's batches lie from the multiples of their size."""
        return np.asarray(self._shifts * (self._cursor_passes == pass_index))

    @abstractmethod
    def outline(self) -> Outline:
        """Describe the plan, so that `from_outline` can make it again without the data."""

    @abstractmethod
    def draws(self, count: int, cursors: Sequence[Cursor], *, whole: bool = False) -> Array:
        """Count how often each of `count` records comes up before its group's cursor.

        With `whole`, count over the whole pass of that cursor.
        """

    @abstractmethod
    def of_draws(self, draws: Array) -> "ResizablePlan":
        """Return a plan with the same groups, in which each record comes up so many times."""

    @override
    def rebatched(self, batching: Batching) -> Self | None:
        if len(batching.sizes) != len(self.counts):
            return None
        plan = copy.copy(self)
        plan._cut(batching)
        return plan

    def cursors(self, passes: Array, taken: Array) -> tuple[Cursor, ...]:
        """Say where each group stands after `taken` batches of one of its passes."""
        records = taken * self.batching.sizes + self.shifts(passes)
        return tuple(map(Cursor, passes.tolist(), records.tolist()))

    def from_cursors(self, cursors: Sequence[Cursor], like: Batching) -> Standing:
        """Return where the plan goes on after some cursors, with the sizes of a batching."""
        passes = np.array([cursor.pass_index for cursor in cursors], np.int64)
        plan = copy.copy(self)
        plan._cut(Batching(like.sizes, like.spreads_weights, tuple(cursors), int(passes.max())))
        return Standing(plan, passes, plan.skipped)

    def warnings(self, world_size: int) -> list[str]:
        """Name the groups whose records are repeated."""
        by_need: defaultdict[int, dict[str, int]] = defaultdict(dict)
        for group in np.flatnonzero(self.lengths).tolist():
            needed = self.batching.sizes[group] * (world_size if self.synced else 1)
            by_need[needed][self.names[group]] = int(self.counts[group])
        return [text for need, sizes in by_need.items() for text in repeat_warnings(sizes, need)]

    def _cut(self, batching: Batching) -> None:
        self.batching, sizes = batching, np.array(batching.sizes)
        self.full_batches = self.counts // sizes
        self.lengths = np.maximum(self.full_batches, self.used)
        self._cursor_passes, done = np.array(batching.cursors or [Cursor(0, 0)] * len(sizes)).T
        left = np.maximum(self.counts - done, 0) // sizes
        self.skipped = np.where(done > 0, self.lengths - left, 0)
        self._shifts = done - self.skipped * sizes
