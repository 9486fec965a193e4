"""The plan for sharded data: a window moves over the shards, and batches are drawn from it.

Each pass shuffles the shards, and each segment moves the window on. A shard gives an equal share
of its records to every segment that it is in the window for. A group's batches are cut from its
segments' records, shuffled within each segment and laid end to end. So a node needs few shards at a
time and each for one stretch of the pass, and yet a batch mixes shards.

`WindowPlan` asks a `_ShardPass` for the records at a batch's places. That lays out one `_Stretch`
of one group's segments at a time, when it is first needed, so it holds a few numbers for each shard
and no table of groups and shards. `shard_groups.py` explains *parts* and *draws*.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
from typing_extensions import override

from lit_data.arrays import Array
from lit_data.plans.base import (
    DRAWS_AT_A_TIME,
    Batching,
    BatchKey,
    Cursor,
    Outline,
    Plan,
    ResizablePlan,
    Subset,
)
from lit_data.plans.seeding import Permutation, cycled_shuffle, hash_key, keyed_integers
from lit_data.plans.shard_groups import ShardGroups, count_up
from lit_data.storage.packed import starts_of

_KEPT_PASSES = 3
_MOST_SHARDS_AHEAD = 1024
_LARGEST_DEFAULT_WINDOW = 16
_MOST_SEGMENTS_PER_SHARD = 16
_VISITS_PER_STRETCH = 256
_KEPT_STRETCHES_PER_GROUP = 16


class WindowPlan(ResizablePlan):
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

    @override
    def records(self, key: BatchKey) -> list[int]:
        shard_pass, group, places = self._pass(key.pass_index), key.group, self.places(key)
        if not self.full_batches[group]:
            pool = shard_pass.pool(group)
            shuffle = (self.seed, "order", key.pass_index, group)
            return pool.records(cycled_shuffle(pool.size, places, *shuffle))
        return list(shard_pass.records(group, np.asarray(places)).tolist())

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
        if self.synced:  # Follow the largest group only: a rare one lags behind the window.
            draws = shard_pass.drawn_before(segment + 1) - shard_pass.drawn_before(segment)
            if key.group != draws.argmax():
                return ()
        shards = shard_pass.shards[segment * size : (segment + self.window.width + 1) * size]
        return list(dict.fromkeys(shards.tolist()))

    @override
    def restricted(self, subset: Subset) -> "WindowPlan":
        return self._of_parts(self.shard_groups.restricted(subset))

    @override
    def outline(self) -> Outline:
        options = {"kind": "shards", "names": self.names, "seed": self.seed, "synced": self.synced}
        return Outline(options | {"window": self._window_size}, self.shard_groups.arrays())

    @classmethod
    def from_outline(cls, outline: Outline) -> "WindowPlan":
        """Make the plan of an outline, with batches of one."""
        options, arrays = outline
        parts, window = ShardGroups.from_arrays(arrays, options["names"]), options["window"]
        if window == "all":
            return FullShufflePlan(parts, 1, options["seed"], options["synced"])
        return WindowPlan(parts, 1, options["seed"], synced=options["synced"], window=window)

    @override
    def draws(self, count: int, cursors: Sequence[Cursor], *, whole: bool = False) -> Array:
        if whole:
            return self.shard_groups.draws_by_record([index for index, _ in cursors], self.seed)
        draws = np.zeros(count, self.shard_groups.most_draws().dtype)
        for group, (pass_index, taken) in enumerate(cursors):
            for records in self._pass(pass_index).first_draws(group, taken) if taken else ():
                np.add.at(draws, records, draws.dtype.type(1))
        return draws

    @override
    def of_draws(self, draws: Array) -> "WindowPlan":
        return self._of_parts(self.shard_groups.reweighted(draws))

    def fingerprint(self) -> str:
        """Return a string that changes with the parts and the window."""
        columns = ("starts", "group", "shard", "numerator", "denominator")
        sums = [zlib.crc32(np.ascontiguousarray(self.shard_groups[c], "<i8").data) for c in columns]
        if len(set(self.batching.sizes)) > 1:  # The state's own `batch_size` is only the largest.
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

    def _of_parts(self, parts: ShardGroups) -> "WindowPlan":
        sizes = self.batching.sizes
        return WindowPlan(parts, sizes, self.seed, synced=self.synced, window=self._window_size)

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
        self.window = _MovingWindow(self.shard_groups, self._window_size, spreads_weights)
        self._passes: tuple[_ShardPass, ...] = ()

    def _pass(self, index: int) -> "_ShardPass":
        kept = self._passes  # Read once: a prefetching thread may replace it.
        shard_pass = next((each for each in kept if each.index == index), None)
        if shard_pass is None:
            shard_pass = _ShardPass(self.window, self.seed, index)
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

    @override
    def outline(self) -> Outline:
        options, arrays = super().outline()
        return Outline(options | {"window": "all"}, arrays)

    @override
    def _of_parts(self, parts: ShardGroups) -> "FullShufflePlan":
        return FullShufflePlan(parts, self.batching.sizes, self.seed, self.synced)


def default_window(shard_count: int) -> int:
    """Return an eighth of the shards, from 2 to 16. A cache twice as large then holds them."""
    return min(max(shard_count // 8, 2), _LARGEST_DEFAULT_WINDOW)


class _MovingWindow:
    """How a window moves over the visits to the shards, which is the same in every pass.

    With `spreads_weights`, a shard of `k` times the mean weight has `k` visits, rounded down.
    In one it would crowd out the others for a while, and be absent from the rest of the pass.

    Attributes:
        shards: The shards that are drawn from, in rising order.
        visits: How many each of them has.
        block_size: How many visits it moves on at a time. A wide window takes large steps.
        width: How many such blocks it holds.
        places: How many places it takes in a pass. Each makes a segment.
    """

    def __init__(self, groups: ShardGroups, size: int | None, spreads_weights: bool) -> None:
        self.groups = groups
        of_groups = (groups["shard"][parts] for parts in groups.used_parts())
        self.shards = reduce(np.union1d, of_groups, np.empty(0, np.int64))
        size = max(1, min(size or default_window(len(self.shards)), len(self.shards)))
        self.visits = np.ones(len(self.shards), np.int64)
        if spreads_weights and size < len(self.shards):
            weights = self._mean_weights()
            self.visits = (weights * len(weights) / math.fsum(weights)).astype(np.int64).clip(1)
        self.block_size = -(-size // _MOST_SEGMENTS_PER_SHARD)
        self.width = -(-size // self.block_size)
        self.places = max(1, -(-int(self.visits.sum()) // self.block_size) - self.width + 1)

    def shard_of(self, parts: Array) -> Array:
        """Return the place of each part's shard in `shards`."""
        return self.shards.searchsorted(self.groups["shard"][parts])

    def _mean_weights(self) -> Array:
        groups, (records, draws) = self.groups, np.zeros((2, len(self.shards)))
        for parts in groups.used_parts():
            shards, sizes = self.shard_of(parts), groups.sizes(parts)
            np.add.at(records, shards, sizes)
            weights = groups["numerator"][parts] / groups["denominator"][parts]
            np.add.at(draws, shards, sizes * weights)
        return np.asarray(draws / records)


class _Visits(NamedTuple):
    """Columns with a row for each visit to a part. `place` is the visit's number in the pass.

    A visit takes `draws` of its part's draws: every `stride`-th, from `first` on.
    """

    part: Array
    place: Array
    first: Array
    stride: Array
    draws: Array

    def in_order(self, places: range) -> "_Visits":
        rows = np.flatnonzero((self.place >= places.start) & (self.place < places.stop))
        rows = rows[self.place[rows].argsort(kind="stable")]
        return _Visits(*(column[rows] for column in self))


class _PartRecords:
    """The records of some parts, each once."""

    def __init__(self, groups: ShardGroups, parts: Array) -> None:
        self.groups, self.parts = groups, parts[np.sort(np.unique(parts, return_index=True)[1])]
        self.starts = starts_of(groups.sizes(self.parts))
        self.size = int(self.starts[-1])

    def records(self, places: Array) -> list[int]:
        """Return the records at some places, counted through the parts."""
        which = np.searchsorted(self.starts, places, side="right") - 1
        return list(self.groups.records(self.parts[which], places - self.starts[which]).tolist())


class _ShardPass:
    """Finds the records at any place of a group's draws in one pass.

    Attributes:
        shards: The shards in the order in which they enter the window.
        totals: Each group's draws.
    """

    def __init__(self, window: _MovingWindow, seed: int, index: int) -> None:
        self.window, self.groups, self.seed, self.index = window, window.groups, seed, index
        visits = window.visits
        ranks = Permutation(len(visits), seed, "shards", index).take(np.arange(len(visits)))
        # A shard's visits lie evenly apart, and its rank says where the first falls.
        rounds = count_up(visits) + (ranks.repeat(visits) + 0.5) / len(visits)
        order = (rounds / visits.repeat(visits)).argsort(kind="stable")
        self.shards = window.shards.repeat(visits)[order]
        self._places, self._first_visits = order.argsort(), starts_of(visits)

        self.stretch_length = max(window.width, _VISITS_PER_STRETCH // window.block_size)
        self._marks = dict(self._mark_stretches())
        self.totals = np.zeros(len(self.groups.group_names), np.int64)
        for group, (_, draws) in self._marks.items():
            self.totals[group] = draws[-1]
        self._stretches: dict[tuple[int, int], _Stretch] = {}

    def drawn_before(self, segment: int) -> Array:
        """Count each group's draws in earlier segments."""
        if segment >= self.window.places:
            return self.totals
        number, within = divmod(segment, self.stretch_length)
        drawn = np.zeros_like(self.totals)
        for group in self._marks:
            drawn[group] = self._stretch(group, number).drawn[within]
        return drawn

    def segment_of(self, group: int, place: int) -> int:
        """Return the segment of one of a group's draws, or the last if it has fewer."""
        if place >= self.totals[group]:
            return self.window.places - 1
        stretch = self._stretch_with(group, place)
        return stretch.segments[int(stretch.drawn.searchsorted(place, "right")) - 1]

    def records(self, group: int, places: Array) -> Array:
        """Return the records at some places of a group, which starts again after its end."""
        places = places % self.totals[group]
        records, pending = np.empty_like(places), np.ones(len(places), bool)
        while pending.any():
            stretch = self._stretch_with(group, place := places[pending.argmax()])
            within = int(stretch.drawn.searchsorted(place, "right")) - 1
            start, stop = stretch.drawn[within : within + 2]
            chosen = (start <= places) & (places < stop)
            segment = stretch.segments[within]
            order = Permutation(int(stop - start), self.seed, "order", self.index, group, segment)
            parts, draws = stretch.draws_at(segment, order.take(places[chosen] - start))
            records[chosen] = self.groups.drawn(parts, draws, self.index, self.seed)
            pending &= ~chosen
        return np.asarray(records)

    def first_draws(self, group: int, count: int) -> Iterator[Array]:
        """Yield the records of a group's first draws, a piece at a time and in any order."""
        if not (count := min(count, int(self.totals[group]))):
            return
        # Earlier segments are taken whole, so they need no shuffling.
        segment, segments = self.segment_of(group, count - 1), range(self.window.places)
        stretch = self._lay_out(group, 0, segments[: segment + 1])
        for parts, draws in stretch.draws_before(segment):
            yield self.groups.drawn(parts, draws, self.index, self.seed)
        for start in range(int(stretch.drawn[segment]), count, DRAWS_AT_A_TIME):
            yield self.records(group, np.arange(start, min(start + DRAWS_AT_A_TIME, count)))

    def pool(self, group: int, segment: int | None = None) -> _PartRecords:
        """Return a group's records: those in a segment's window, or all."""
        if segment is None:
            visits = self._visits_to(self.groups.used_in(group))
            return _PartRecords(self.groups, visits.in_order(range(len(self.shards))).part)
        stretch = self._stretch(group, segment // self.stretch_length)
        return _PartRecords(self.groups, stretch.visits.part[stretch.span(segment)])

    def _stretch_with(self, group: int, place: int) -> "_Stretch":
        number = int(self._marks[group][1].searchsorted(place, "right")) - 1
        number = min(number, (self.window.places - 1) // self.stretch_length)
        stretch = self._stretch(group, number)
        # The shards that open a stretch entered the window during the one before.
        return stretch if place >= stretch.drawn[0] else self._stretch(group, number - 1)

    def _mark_stretches(self) -> Iterator[tuple[int, tuple[Array, Array]]]:
        """For each group, count the visits and the draws that lie before each stretch.

        The visits are numbered on from one group to the next, as they key the shuffles.
        """
        per_stretch, earlier = self.stretch_length * self.window.block_size, 0
        count = -(-len(self.shards) // per_stretch)
        for parts in self.groups.used_parts():
            visits, draws = self._visits_to(parts), np.zeros(count, np.int64)
            np.add.at(draws, visits.place // per_stretch, visits.draws)
            before = earlier + starts_of(np.bincount(visits.place // per_stretch, minlength=count))
            earlier = int(before[-1])
            yield int(self.groups["group"][parts[0]]), (before, starts_of(draws))

    def _stretch(self, group: int, number: int) -> "_Stretch":
        kept = self._stretches  # Replaced and not emptied, as a prefetching thread may be reading.
        if (group, number) not in kept:
            if len(kept) >= _KEPT_STRETCHES_PER_GROUP * len(self._marks):
                kept = self._stretches = {}
            segments = range(self.window.places)[number * self.stretch_length :]
            kept[group, number] = self._lay_out(group, number, segments[: self.stretch_length])
        return kept[group, number]

    def _lay_out(self, group: int, number: int, segments: range) -> "_Stretch":
        """Lay out some segments, which begin with the stretch of a number."""
        window, size = self.window, self.window.block_size
        places = range(segments[0] * size, (segments[-1] + window.width) * size)
        parts = self.groups.used_in(group, np.unique(self.shards[places.start : places.stop]))
        visits = self._visits_to(parts).in_order(places)
        first, drawn = (int(marks[number]) for marks in self._marks[group])
        keys = keyed_integers(len(visits.part), self.seed, "runs", self.index, first=first)
        return _Stretch(window, segments, visits, (keys >> 1).astype(np.int64), drawn)

    def _visits_to(self, parts: Array) -> _Visits:
        shards = self.window.shard_of(parts)
        counts = self.window.visits[shards]
        part, stride, visit = parts.repeat(counts), counts.repeat(counts), count_up(counts)
        place = self._places[self._first_visits[shards].repeat(counts) + visit]
        first = (visit + part + self.index) % stride  # Spread leftover draws across visits.
        draws = -((first - self.groups.draws(self.index, part)) // stride)
        return _Visits(part, place, first, stride, draws)


class _Stretch:
    """One group's visits that are in the window during some segments.

    Attributes:
        drawn: The group's draws before each of the segments, and after the last.
    """

    def __init__(
        self, window: _MovingWindow, segments: range, visits: _Visits, keys: Array, earlier: int
    ) -> None:
        self.window, self.segments, self.visits, self.keys = window, segments, visits, keys
        self.block = visits.place // window.block_size
        counts, after = np.zeros(len(segments) + 2, np.int64), visits.draws
        for back in range(min(window.width, window.places)):
            segment = np.minimum(self.block, window.places - 1) - back
            segment = segment.clip(segments.start, segments.stop)
            before = self._given_before(slice(None), segment)
            np.add.at(counts, segment - segments.start + 1, after - before)
            after = before
        self.drawn = earlier + after.sum() + counts[:-1].cumsum()
        self._latest: tuple[int, Array, Array] | None = None

    def span(self, segment: int) -> slice:
        return slice(*self.block.searchsorted([segment, segment + self.window.width]))

    def draws_at(self, segment: int, places: Array) -> tuple[Array, Array]:
        """Return the part and its draw at some places of a segment, before that is shuffled."""
        span, latest = self.span(segment), self._latest
        if latest is None or latest[0] != segment:  # Cached, as a wide window makes it costly.
            given = self._given_before(span, segment)
            shares = self._given_before(span, segment + 1) - given
            latest = self._latest = segment, given, starts_of(shares)
        _, given, starts = latest
        which = np.searchsorted(starts, places, side="right") - 1
        return self._draws(span.start + which, given[which] + places - starts[which])

    def draws_before(self, segment: int) -> Iterator[tuple[Array, Array]]:
        """Yield the parts and draws that its visits give to earlier segments, in pieces."""
        starts = starts_of(self._given_before(slice(None), segment))
        for start in range(0, starts[-1], DRAWS_AT_A_TIME):
            places = np.arange(start, min(start + DRAWS_AT_A_TIME, starts[-1]))
            rows = np.searchsorted(starts, places, side="right") - 1
            yield self._draws(rows, places - starts[rows])

    def _draws(self, rows: Array, numbers: Array) -> tuple[Array, Array]:
        visits = self.visits
        within = _scatter(numbers, visits.draws[rows], self.keys[rows])
        return visits.part[rows], visits.first[rows] + visits.stride[rows] * within

    def _given_before(self, span: slice, segment: int | Array) -> Array:
        """Count the draws that some visits give to earlier segments."""
        first = np.maximum(self.block[span] - self.window.width + 1, 0)
        stay = np.minimum(self.block[span] + 1, self.window.places) - first
        elapsed = np.clip(segment - first, 0, stay)
        return np.asarray((self.visits.draws[span] * elapsed + self.keys[span] % stay) // stay)


def _scatter(numbers: Array, sizes: Array, keys: Array) -> Array:
    """Map `range(size)` onto itself by a keyed stride, so that neighbours go to other segments."""
    strides = (keys >> 32) % sizes
    while (shared := np.gcd(strides, sizes) > 1).any():
        strides += shared
    return np.asarray((numbers * strides + (keys >> 8)) % sizes)
