"""One pass of a window over the shards: their order, and what each part gives to each segment.

It is worked out for one group and one stretch of segments at a time, when that is first needed.
So it holds a few numbers for each shard, and not a table of groups and shards.
"""

import math
from collections.abc import Iterator
from functools import reduce
from typing import NamedTuple

import numpy as np

from lit_data.arrays import Array
from lit_data.plans.seeding import Permutation, keyed_integers
from lit_data.plans.shard_groups import ShardGroups, count_up
from lit_data.storage.packed import starts_of

_LARGEST_DEFAULT_WINDOW = 16
_MOST_SEGMENTS_PER_SHARD = 16
_VISITS_PER_STRETCH = 256
_KEPT_STRETCHES_PER_GROUP = 16


def default_window(shard_count: int) -> int:
    """Return an eighth of the shards, from 2 to 16. A cache twice as large then holds them."""
    return min(max(shard_count // 8, 2), _LARGEST_DEFAULT_WINDOW)


class Window:
    """How a window moves over the visits to the shards, which is the same in every pass.

    With `spreads_weights`, a shard of `k` times the mean weight has `k` visits, rounded down.
    In one it would crowd out the others for a while, and be absent from the rest of the pass.

    Attributes:
        shards: Those that are drawn from, in rising order.
        visits: How many each of them has.
        block_size: The visits by which the window moves. For a wide one that bounds the work.
        width: The blocks that it holds.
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
    """Visits to parts. One takes `draws` of its part's draws: each `stride`-th from `first` on."""

    part: Array
    place: Array
    first: Array
    stride: Array
    draws: Array

    def in_order(self, places: range) -> "_Visits":
        rows = np.flatnonzero((self.place >= places.start) & (self.place < places.stop))
        rows = rows[self.place[rows].argsort(kind="stable")]
        return _Visits(*(column[rows] for column in self))


class PartRecords:
    """The records of some parts, each once."""

    def __init__(self, groups: ShardGroups, parts: Array) -> None:
        self.groups, self.parts = groups, parts[np.sort(np.unique(parts, return_index=True)[1])]
        self.starts = starts_of(groups.sizes(self.parts))
        self.size = int(self.starts[-1])

    def records(self, places: Array) -> list[int]:
        """Return those at some places."""
        which = np.searchsorted(self.starts, places, side="right") - 1
        return list(self.groups.records(self.parts[which], places - self.starts[which]).tolist())


class ShardPass:
    """Finds the records at any place of a group's draws in one pass.

    Attributes:
        shards: The shards in the order in which they enter the window.
        totals: Each group's draws.
    """

    def __init__(self, window: Window, seed: int, index: int) -> None:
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

    def records(self, group: int, places: Array) -> list[int]:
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
        return list(records.tolist())

    def pool(self, group: int, segment: int | None = None) -> PartRecords:
        """Return a group's records: those in a segment's window, or all."""
        if segment is None:
            visits = self._visits_to(self.groups.used_in(group))
            return PartRecords(self.groups, visits.in_order(range(len(self.shards))).part)
        stretch = self._stretch(group, segment // self.stretch_length)
        return PartRecords(self.groups, stretch.visits.part[stretch.span(segment)])

    def _stretch_with(self, group: int, place: int) -> "_Stretch":
        number = int(self._marks[group][1].searchsorted(place, "right")) - 1
        number = min(number, (self.window.places - 1) // self.stretch_length)
        stretch = self._stretch(group, number)
        # The shards that open a stretch entered the window during the one before.
        return stretch if place >= stretch.drawn[0] else self._stretch(group, number - 1)

    def _mark_stretches(self) -> Iterator[tuple[int, tuple[Array, Array]]]:
        """Count the visits and a group's draws before each stretch. Visits go on across groups."""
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
            kept[group, number] = self._lay_out(group, number)
        return kept[group, number]

    def _lay_out(self, group: int, number: int) -> "_Stretch":
        window, size = self.window, self.window.block_size
        segments = range(window.places)[number * self.stretch_length :][: self.stretch_length]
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
        first = (visit + part + self.index) % stride  # No visit gets all parts' odd draws.
        draws = -((first - self.groups.draws(self.index, part)) // stride)
        return _Visits(part, place, first, stride, draws)


class _Stretch:
    """One group's visits that are in the window during some segments.

    Attributes:
        drawn: The group's draws before each of the segments, and after the last.
    """

    def __init__(
        self, window: Window, segments: range, visits: _Visits, keys: Array, earlier: int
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
        if latest is None or latest[0] != segment:  # Kept, as this grows with the window.
            given = self._given_before(span, segment)
            shares = self._given_before(span, segment + 1) - given
            latest = self._latest = segment, given, starts_of(shares)
        _, given, starts = latest
        which = np.searchsorted(starts, places, side="right") - 1
        turns, rows, visits = given[which] + places - starts[which], span.start + which, self.visits
        within = _scatter(turns, visits.draws[rows], self.keys[rows])
        return visits.part[rows], visits.first[rows] + visits.stride[rows] * within

    def _given_before(self, span: slice, segment: int | Array) -> Array:
        """Count the draws that some visits give to earlier segments."""
        first = np.maximum(self.block[span] - self.window.width + 1, 0)
        stay = np.minimum(self.block[span] + 1, self.window.places) - first
        elapsed = np.clip(segment - first, 0, stay)
        return np.asarray((self.visits.draws[span] * elapsed + self.keys[span] % stay) // stay)


def _scatter(turns: Array, sizes: Array, keys: Array) -> Array:
    """Map `range(size)` onto itself by a keyed stride, so that neighbours go to other segments."""
    strides = (keys >> 32) % sizes
    while (shared := np.gcd(strides, sizes) > 1).any():
        strides += shared
    return np.asarray((turns * strides + (keys >> 8)) % sizes)
